"""What holds on every tab: the address, the run's standing, and text that stays text."""

import shutil

import pytest
from playwright.sync_api import expect

from runs import change_snapshot, copy_run, rollout, write_log

TABS = ["memory", "curves", "rollouts", "settings"]


def test_the_default_run_goes_into_the_address(view, runs):
    view.open()
    link = view.page.evaluate("location.href")
    copy_run(runs, "2")
    view.open_link(link)
    expect(view.find("#run")).to_have_value("runs/1")
    view.open()
    assert view.address()["run"] == "runs/2"
    (runs / "1/metrics.jsonl").touch()
    view.open()
    assert view.address()["run"] == "runs/1"


@pytest.mark.parametrize("tab", TABS)
def test_a_run_that_is_gone_or_unreadable_shows_no_figures(view, runs, tab):
    broken = copy_run(runs, "broken")
    (broken / "inspect/snapshot.json").write_text("{")
    copy_run(runs, "gone")
    view.open(run="runs/1", tab=tab)
    shown = view.find(".result:visible")
    assert shown.count() > 0

    view.find("#run").select_option("runs/broken")
    expect(view.find("#error")).to_contain_text("cannot read")
    expect(shown).to_have_count(0)
    view.find("#run").select_option("runs/gone")
    expect(view.find("#status")).to_have_text("finished")
    shutil.rmtree(runs / "gone")
    expect(view.find("#error")).to_contain_text("there is no run runs/gone")
    expect(view.find("#status")).to_have_text("unavailable")
    expect(shown).to_have_count(0)


def test_a_crash_and_a_lost_connection_do_not_look_live(view, live, runs):
    view.open(run="runs/live")
    expect(view.find("#status")).to_have_text("running")
    live.kill()
    live.wait()
    job = {"phase": "generate", "stage": "Generate", "stages": 2}
    change_snapshot(runs / "live", lambda snapshot: snapshot.update(jobs=[job]))
    expect(view.find("#status")).to_have_text("crashed")
    expect(view.find("#jobs")).to_contain_text("was running Generate")
    expect(view.find("#now-title")).to_have_text("When it was last seen")

    view.server.kill()
    expect(view.find("#status")).to_have_text("offline")
    expect(view.find("#error")).to_contain_text("does not answer. What you see is from")
    expect(view.find("#figures")).to_have_css("opacity", "0.45")


@pytest.mark.parametrize(("tab", "field"), [("memory", "#last"), ("rollouts", "#rollout-step")])
def test_a_bad_step_gets_a_plain_message_and_can_be_corrected(view, tab, field):
    view.open(tab=tab)
    for text in ["-1", "1.5", "two", "9" * 30]:
        view.find(field).fill(text)
        view.find(field).press("Enter")
        expect(view.find("#error")).to_have_text(f"A step is a whole number, such as 12, and “{text}” is not.")
    view.find(field).fill("2")
    view.find(field).press("Enter")
    expect(view.find("#error")).to_be_hidden()
    view.find(field).fill("1")
    view.find(field).press("Enter")
    view.page.go_back()
    expect(view.find(field)).to_have_value("2")


@pytest.mark.parametrize("tab", TABS)
def test_a_damaged_address_shows_the_usual_view(view, tab):
    damaged = {"keys": "[1", "with": "7", "steps": "[5,2]", "seconds": "x", "sort": "up", "span": "0", "device": "-1"}
    view.open(tab=tab, **damaged)
    expect(view.find("#error")).to_be_hidden()
    expect(view.find(f"#{tab}")).to_be_visible()


@pytest.mark.parametrize("tab", TABS)
def test_each_tab_has_the_health_messages_fits_a_phone_and_keeps_markup_as_text(view, runs, tab):
    markup = "<img id=ran src=x><script>document.body.id='ran'</script>"
    run = copy_run(runs, "<i id=ran>")
    change_snapshot(run, lambda snapshot: snapshot.update(health=[f"entropy has collapsed {markup}"]))
    line = rollout(1, 0, f"{markup}\x1b[0m{'w' * 300}", 1, prompt=markup, answer=markup, extras={markup: markup})
    write_log(run / "rollouts.jsonl", [line])
    view.page.set_viewport_size({"width": 380, "height": 700})
    view.open(run="runs/<i id=ran>", tab=tab, **{"with": '["runs/1"]'})

    expect(view.find("#health")).to_contain_text(f"entropy has collapsed {markup}")
    expect(view.find("#error")).to_be_hidden()
    if tab == "rollouts":
        expect(view.find(".completion")).to_contain_text(f"{markup}\\u{{1b}}[0m")
    assert view.find("#ran").count() == 0
    assert view.page.evaluate("document.documentElement.scrollWidth") <= 380


def test_a_tab_never_holds_the_last_runs_figures_while_it_waits(view, runs):
    copy_run(runs, "2")
    view.open(run="runs/1", tab="rollouts")
    view.button("Memory").click()
    view.find("#run").select_option("runs/2")
    expect(view.find("#figures")).to_be_visible()
    view.settle()
    view.page.route("**/api/rollouts*", lambda _request: None)
    with view.page.expect_request("**/api/rollouts*"):
        view.button("Rollouts").click()
    assert not view.find("#groups").is_visible()


def test_one_tabs_failure_leaves_the_status_and_the_health_messages(view, runs):
    change_snapshot(runs / "1", lambda snapshot: snapshot.update(health=["the reward is flat"]))
    (runs / "1/config.ron").write_text("Run(")
    view.open(tab="settings")
    expect(view.find("#error")).to_contain_text("config.ron")
    expect(view.find("#status")).to_have_text("finished")
    expect(view.find("#health")).to_contain_text("the reward is flat")
    (runs / "1/config.ron").unlink()
    expect(view.find("#result-table")).to_be_visible()
