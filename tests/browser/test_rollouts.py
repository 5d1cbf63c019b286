"""The Rollouts tab."""

import base64
import json

from playwright.sync_api import expect

from runs import TESTS, rollout, train, write_log

VISION_MODEL = f"policy.model={TESTS / 'fixtures/models/qwen3_vl'}"
PICTURES = TESTS / "python/pictures.py"


def rows_with_pictures(folder, **columns):
    files = [TESTS / "fixtures/images" / name for name in ("first.png", "second.png")]
    urls = ["data:image/png;base64," + base64.b64encode(file.read_bytes()).decode() for file in files]
    (folder / "rows.jsonl").write_text(json.dumps({"urls": urls} | columns))
    return [f"data.train={folder / 'rows.jsonl'}", "rewards=[]", "steps=1", "rollout.prompts_per_step=1"]


def test_a_whole_step_is_searched_and_sorted_and_a_link_restores_the_view(view, runs):
    lines = [rollout(1, index // 8, f"reply {index}", index) for index in range(3000)]
    lines[2900]["text"] = 'It is "49",\nsurely'
    write_log(runs / "1/rollouts.jsonl", lines)
    view.open(tab="rollouts")
    expect(view.find("#rollout-count")).to_have_text(
        "3,000 logged in step 1. Those that are logged have a mean reward of 1499.5."
    )
    first = view.find(".completion").first
    expect(view.find(".task").first).to_contain_text("answer 49")
    expect(first).to_contain_text("correct 7")

    view.find("#search").press_sequentially('is "49"')
    expect(view.find("#rollout-count")).to_contain_text("1 of 3,000")
    expect(first).to_contain_text("surely")
    view.find("#search").fill("\\n")
    expect(view.find("#rollout-count")).to_contain_text("0 of 3,000")

    view.find("#search").fill("reply 2")
    view.find("#sort").select_option(label="Highest reward")
    expect(first).to_contain_text("reply 2999")
    view.button("Next").click()
    expect(first).to_contain_text("reply 2935")
    view.open_link(view.page.evaluate("location.href"))
    expect(first).to_contain_text("reply 2935")
    expect(view.find("#search")).to_have_value("reply 2")


def test_on_a_live_run_the_step_the_scroll_and_the_focus_stay(view, live):
    view.page.set_viewport_size({"width": 1000, "height": 400})
    view.open(run="runs/live", tab="rollouts")
    step = view.address()["step"]
    button = view.button("Follow this prompt").last
    button.focus()
    scrolled = view.page.evaluate("scrollY")
    assert scrolled > 0

    view.refresh_twice()
    expect(view.find("#latest-rollouts")).not_to_have_text(f"Latest ({step})")
    expect(button).to_be_focused()
    assert view.page.evaluate("scrollY") == scrolled
    expect(view.find("#rollout-step")).to_have_value(step)
    view.find("#latest-rollouts").click()
    expect(view.find("#rollout-step")).not_to_have_value(step)


def test_one_prompt_is_followed_across_steps(view, runs):
    places = [(1, 0), (1, 1), (2, 0), (4, 1), (4, 2)]
    write_log(runs / "1/rollouts.jsonl", [rollout(step, group, f"said in {step}", step) for step, group in places])
    view.open(tab="rollouts", step=3)
    expect(view.find("#rollout-count")).to_contain_text("Step 3 has none. 1 logged in step 2")
    view.button("Earlier step").click()
    view.find(".group").filter(has_text="Question 1").get_by_role("button").click()
    expect(view.find(".completion .text")).to_have_text(["said in 1", "said in 4"])
    assert view.tooltip_at(view.find("#trend .u-over"), 0.9) == "step 4\nmean reward: 4"
    link = view.page.evaluate("location.href")
    view.button("Back to the whole step").click()
    expect(view.find(".task h2")).to_have_text(["Question 0", "Question 1"])
    write_log(runs / "1/rollouts.jsonl", [rollout(2, group, "said again", 0) for group in range(2)])
    view.open_link(link)
    expect(view.find("#error")).to_contain_text("no longer logged")


def test_an_episode_shows_what_reset_added_its_turns_and_its_images(view, runs):
    environment = f'environment=(name: "python", args: (file: "{PICTURES}", class: "Slides"), max_turn_tokens: 5)'
    rows = rows_with_pictures(runs.parent, prompt="What is it?")
    train(runs / "episodes", VISION_MODEL, environment, "rollout.max_new_tokens=250", *rows)
    view.open(run="runs/episodes", tab="rollouts")
    expect(view.find(".task h2")).to_have_text("What is it?Look.")
    turns = view.find(".completion").first.locator(".turn")
    expect(turns).to_contain_text(["assistantreward 0", "user[image] And now?", "assistantreward"])
    images = view.find(".task img")
    expect(images).to_have_count(2)
    expect(images.first).to_have_js_property("naturalWidth", 32)


def test_an_agents_episode_shows_its_branches(view, runs):
    agent = f'agent=(args: (file: "{PICTURES}", function: "agent"), max_context: 256)'
    train(runs / "agent", VISION_MODEL, agent, "rollout.max_new_tokens=5", *rows_with_pictures(runs.parent, task=1))
    view.open(run="runs/agent", tab="rollouts")
    expect(view.find(".completion")).to_have_count(4)
    branches = view.find(".completion").first.locator(".branch")
    expect(branches).to_contain_text(["Branch 1 of 2promptWhat is it?", "Branch 2 of 2"])
    expect(branches.first.locator(".turn.own")).to_have_count(2)
