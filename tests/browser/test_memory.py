"""The Memory tab."""

import re
import shutil

from playwright.sync_api import expect

from runs import change_snapshot, copy_run

CHART = "#resident .u-over"


def test_it_draws_memory_jobs_and_moves(view):
    view.open()
    expect(view.find("#memory canvas")).to_have_count(3)
    expect(view.find("#legend")).to_contain_text("kv cache")
    expect(view.find("#moves")).to_contain_text("policy optimizer state")
    assert re.match(r"step 3, on device.*weights: ", view.tooltip_at(view.find(CHART), 0.99), re.DOTALL)


def test_a_zoom_on_a_live_run_keeps_its_steps_until_it_is_reset(view, live):
    view.open(run="runs/live")
    canvas = view.find("#resident canvas").element_handle()
    view.drag_over(view.find(CHART), 0.1, 0.4)
    expect(view.find("#timeline-note")).to_contain_text("Zoomed within")
    last = view.address()["last"]
    described = view.tooltip_at(view.find(CHART), 0.5)
    assert int(last) - 2 <= int(re.match(r"step (\d+)", described)[1]) <= int(last)

    headline = view.find("#headline").inner_text()
    view.refresh_twice()
    assert view.find("#headline").inner_text() != headline
    assert view.find("#tooltip").inner_text() == described
    assert canvas.evaluate("canvas => canvas.isConnected")
    expect(view.find("#last")).to_have_value(last)

    view.open_link(view.page.evaluate("location.href"))
    assert view.tooltip_at(view.find(CHART), 0.5) == described
    view.button("Reset zoom").click()
    expect(view.find("#timeline-note")).to_have_text("Drag over a chart to zoom.")
    view.button("Latest").click()
    expect(view.find("#last")).not_to_have_value(last)


def test_eight_devices_are_told_apart_and_the_choice_of_one_stays_with_its_run(view, runs):
    node = copy_run(runs, "node")
    change_snapshot(node, lambda snapshot: (snapshot.update(ranks=8), snapshot["devices"][0].update(name="H100")))
    for rank in range(1, 8):
        shutil.copytree(node / "inspect", node / f"inspect/rank_{rank}", ignore=shutil.ignore_patterns("rank_*"))
    view.open(run="runs/node")
    names = [f"H100 {index}" for index in range(8)]
    assert view.find(".place > :first-child").all_inner_texts()[:8] == names
    view.find("#device").select_option(label="H100 5")
    assert view.address()["device"] == "5"

    view.find("#run").select_option("runs/1")
    expect(view.find(".place").first).to_contain_text("CPU")
    expect(view.find(CHART)).to_be_visible()
    view.open(run="runs/1", device=5)
    expect(view.find(CHART)).to_be_visible()
