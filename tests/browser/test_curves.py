"""The Curves and Settings tabs, which compare runs."""

import json
import re

from playwright.sync_api import expect

from runs import copy_run, train, write_log

REWARD = "train/reward"


def colours(view):
    labels = view.find("#compared-runs label:has(:checked)").all()
    return {
        label.inner_text().strip(): label.locator(".swatch").evaluate("it => it.style.background") for label in labels
    }


def test_on_a_live_run_the_charts_the_tooltip_the_scroll_and_the_focus_survive(view, live):
    view.page.set_viewport_size({"width": 700, "height": 500})
    view.open(run="runs/live", tab="curves")
    chart = view.chart("train/loss")
    canvases = view.find("#charts canvas").element_handles()
    view.button("Remove train/loss").focus()
    newest = view.tooltip_at(chart, 0.999)
    scrolled = view.page.evaluate("scrollY")
    assert scrolled > 0

    view.refresh_twice()
    expect(view.find("#tooltip")).to_be_visible()
    assert view.find("#tooltip").inner_text() != newest
    assert all(canvas.evaluate("canvas => canvas.isConnected") for canvas in canvases)
    assert view.page.evaluate("scrollY") == scrolled
    expect(view.button("Remove train/loss")).to_be_focused()

    view.drag_over(chart, 0.2, 0.6)
    expect(view.find("#curves-note")).to_contain_text("Zoomed to steps")
    first, last = json.loads(view.address()["steps"])
    view.refresh_twice()
    assert view.tooltip_at(chart, 0.999).startswith(f"step {last}\n")
    assert view.tooltip_at(chart, 0.001).startswith(f"step {max(first, 1)}\n")
    chart.dblclick()
    expect(view.button("Reset zoom")).to_be_hidden()


def test_a_finished_run_is_not_drawn_again(view):
    view.open(tab="curves")
    view.page.evaluate("""() => {
        window.changes = 0;
        const clear = CanvasRenderingContext2D.prototype.clearRect;
        CanvasRenderingContext2D.prototype.clearRect = function (...area) { changes++; clear.apply(this, area); };
        const observer = new MutationObserver(() => changes++);
        observer.observe(document.getElementById("curves"), { childList: true, subtree: true });
    }""")
    view.refresh_twice()
    assert view.page.evaluate("changes") == 0


def test_compared_runs_have_their_own_lasting_colours(view, runs):
    for number in range(2, 15):
        copy_run(runs, str(number))
    view.open(run="runs/1", tab="curves")
    for number in range(2, 15):
        view.page.get_by_label(f"runs/{number}", exact=True).check()
        expect(view.find("#compared-runs label:has(:checked) .swatch:not([style*=transparent])")).to_have_count(number)
    before = colours(view)
    assert len(set(before.values())) == 14

    view.page.get_by_label("runs/2", exact=True).uncheck()
    copy_run(runs, "0")
    view.find("#run").select_option("runs/9")
    view.refresh_twice()
    del before["runs/2"]
    assert colours(view) == before
    view.open_link(view.page.evaluate("location.href"))
    assert colours(view) == before


def test_long_runs_of_different_lengths_are_read_at_the_same_steps(view, runs):
    for name, num_steps, sign in [("long", 30_000, 1), ("short", 17_777, -1)]:
        lines = ({"step": step, REWARD: sign * step} for step in range(num_steps))
        write_log(copy_run(runs, name) / "metrics.jsonl", lines)
    view.open(run="runs/long", tab="curves", **{"with": '["runs/long","runs/short"]'})
    for share in (0.1, 0.23, 0.5):
        described = view.tooltip_at(view.chart(REWARD), share)
        first, last = re.match(r"steps (\d+)\u2013(\d+)", described).groups()
        assert f"({first} to {last})" in described
        assert f"(-{last} to -{first})" in described
    view.open(run="runs/long", tab="curves", steps="[20000,20100]")
    assert view.tooltip_at(view.chart(REWARD), 0.5) == "step 20050\nruns/long: 20050"


def test_typing_a_metric_adds_one_chart_when_it_is_done(view):
    view.open(tab="curves", keys=json.dumps([REWARD]))
    titles = view.find("#charts h2")
    view.find("#metric").press_sequentially("timing/step_s", delay=20)
    view.refresh_twice()
    expect(titles).to_have_text([REWARD])
    view.find("#metric").press("Enter")
    expect(titles).to_have_text(["timing/step_s", REWARD])
    view.find("#metric").fill("timing")
    view.find("#metric").press("Enter")
    view.button(f"Remove {REWARD}").click()
    expect(titles).to_have_text(["timing/step_s"])
    view.open_link(view.page.evaluate("location.href"))
    expect(titles).to_have_text(["timing/step_s"])


def test_two_runs_settings_stand_side_by_side(view, runs):
    train(runs / "2", "steps=3", "policy.optimizer.lr=0.02")
    view.open(run="runs/1", tab="settings")
    rows = view.find("#setting-table tbody tr")
    assert rows.count() > 50
    view.page.get_by_label("runs/2", exact=True).check()
    expect(rows.filter(has_text="policy.optimizer.lr").locator("td")).to_have_text(["0.001", "0.02"])
    expect(rows.filter(has_text="policy.model")).to_have_count(0)
    expect(view.find("#result-table")).to_contain_text("train/reward, recent")
    view.find("#all-settings").check()
    expect(rows.filter(has_text="policy.model")).to_have_count(1)


def test_a_run_that_has_diverged_does_not_show_its_last_finite_value(view, runs):
    write_log(runs / "1/metrics.jsonl", ({"step": step, "train/loss": 1 if step < 5 else None} for step in range(11)))
    view.open(tab="curves")
    assert view.tooltip_at(view.chart("train/loss"), 0.8) == "step 8\nruns/1: not finite"
    view.button("Settings").click()
    expect(view.find("#result-table tr").filter(has_text="train/loss").locator("td")).to_have_text("not finite")
