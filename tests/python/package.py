"""Uses `import tidepool` as a program would. The arguments are a scenario's name and a tiny model's folder."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tidepool

MODEL = sys.argv[2]
ROWS = [{"prompt": f"Add {a} and 1.", "answer": a + 1} for a in range(8)]
SMALL = {
    "policy": {"model": MODEL, "precision": "F32", "optimizer": {"lr": 1e-3}},
    "data": {"train": ROWS},
    "rollout": {"prompts_per_step": 2, "completions_per_prompt": 4, "max_new_tokens": 6},
    "devices": {"kind": "Cpu", "threads": 1},
    "steps": 2,
}


def length(completions):
    return [len(text) for text in completions]


def train(**keywords):
    return tidepool.train(**SMALL | {"rewards": [length]} | keywords)


@contextmanager
def raising(error_type, *words):
    caught = []
    try:
        yield caught
    except error_type as error:
        caught.append(error)
    assert caught, f"no {error_type.__name__}"
    assert all(word in str(caught[0]) for word in words), caught[0]


def closures_see_and_change_the_callers_state():
    seen, steps, weight = [], [], [1.0]

    def counted(completions, answer):
        assert threading.current_thread() is threading.main_thread()
        seen.extend(answer)
        return [weight[0]] * len(completions)

    async def later(solution_str, ground_truth):
        await asyncio.sleep(0)
        return ground_truth

    def after_step(metrics):
        steps.append(metrics["step"])
        weight[0] += 1
        return metrics["step"] == 3

    rewards = [counted, {"function": later, "weight": 0.5}, lambda completions: length(completions), "last_number"]
    run = train(rewards=rewards, callbacks=[after_step], steps=9, out="a b")
    assert steps == [0, 1, 2, 3]
    assert [step["rewards/counted"] for step in run.metrics[1:]] == [2.0, 3.0, 4.0]
    assert len(seen) == 24
    assert set(seen) <= set(range(1, 9))
    assert set(run.rollouts(step=1)[0]["rewards"]) == {"counted", "later", "lambda", "last_number"}
    assert run.is_finished
    assert (run.model / "model.safetensors").exists()
    assert tidepool.Run("a b").metrics == run.metrics


def keywords_are_laid_over_a_config_and_checked_by_the_program():
    Path("base.ron").write_text(
        f'(policy: (model: "{MODEL}", lora: (rank: 2), optimizer: (lr: 1e-3)), rollout: (max_new_tokens: 3, top_k: 9),'
        'data: (train: ["builtin:sums/train.jsonl"]), rewards: [(name: "last_number")], steps: 5)'
    )
    odd = 'a "b" \\ \n\x1b é'
    changes = {"policy": {"lora": {}}, "rollout": {"top_k": None}, "data": {"system_prompt": odd}, "steps": 0}
    stored = (tidepool.train("base.ron", **changes).folder / "config.ron").read_text()
    for setting in ["rank: 2", "lr: 0.001", "max_new_tokens: 3", "top_k: None", r'"a \"b\" \\ \n\u{1b} é"']:
        assert setting in stored, setting

    with raising(tidepool.InputError) as caught:
        train(rollout={"temperature": -1})
    assert str(caught[0]).startswith("rollout.temperature: must be above 0"), caught[0]
    with raising(tidepool.InputError, "rolout", "rollout"):
        train(rolout={"top_k": 1})
    with raising(tidepool.InputError, "policy.model"):
        tidepool.train(data={"train": ROWS}, rewards=[length])
    with raising(tidepool.InputError, "data.train: row 2 cannot be stored"):
        train(data={"train": [ROWS[0], {"prompt": object()}]})
    with raising(tidepool.InputError, "for `reward_funcs`, write `rewards=[...]`"):
        train(reward_funcs=[length])
    with raising(tidepool.InputError, "reward", "rewards"):
        train(reward=[length])
    with raising(tidepool.InputError, "'float16'", "bf16"):
        tidepool.export("runs/1", "exported", dtype="float16")
    Path("clipped.ron").write_text('(algorithm: (policy_loss: (name: "gspo", args: (clip_range: 0.123))))')
    stored = (train(config="clipped.ron", algorithm={"policy_loss": "ppo"}, tools=[]).folder / "config.ron").read_text()
    assert "0.123" not in stored
    with raising(tidepool.InputError, "holds no run"):
        tidepool.Run(".")


def plan_evaluate_and_export_take_the_same_keywords():
    assert tidepool.plan(**SMALL, rewards=[length])["fits"]
    assert not tidepool.plan(**SMALL | {"devices": {"memory": "1KiB"}}, rewards=[length])["fits"]
    sources = [{"path": ROWS[:4], "name": "low"}, ROWS[4:]]
    run = train(data={"train": ROWS, "eval": sources}, out="run")
    scores = tidepool.evaluate(run)
    assert scores["low"]["reward"] == run.metrics[-1]["eval/source/low/reward"]
    assert scores["eval_2"]["rows"] == 4
    with raising(tidepool.InputError, "`length` is a function of the Python program"):
        tidepool.evaluate("run")
    folder = tidepool.export(run, "exported")
    settings = {"data": {"eval": sources}, "rewards": [length], "eval": {"max_new_tokens": 6}}
    assert tidepool.evaluate(model=folder, **settings) == scores
    command = subprocess.run([os.environ["TIDEPOOL_ENGINE"], "run", "--out", "run"], capture_output=True, text=True)
    assert "run that program again" in command.stderr, command.stderr


def an_exception_comes_back_and_the_mended_function_resumes():
    def fragile(completions, trainer_state):
        if trainer_state.global_step == 1:
            raise KeyError("no such level")
        return length(completions)

    with raising(tidepool.RunError, "no such level", "in fragile") as caught:
        train(rewards=[fragile], out="run")
    assert isinstance(caught[0].__cause__, KeyError)
    assert traceback.extract_tb(caught[0].__cause__.__traceback__)[-1].name == "fragile"
    mended = {"function": lambda completions: length(completions)}
    mended["function"].__name__ = "fragile"
    assert len(train(rewards=[mended], out="run").metrics) == 3

    with raising(tidepool.RunError, "a callback failed") as caught:
        train(callbacks=[lambda metrics: 1 / (1 - metrics["step"])], out="other")
    assert isinstance(caught[0].__cause__, ZeroDivisionError)
    assert Path("other/checkpoints/step_1").exists()


def a_change_to_a_lambda_or_to_a_bound_number_is_refused_on_resume():
    def scaled(completions, factor):
        return [factor * len(text) for text in completions]

    for out, first, same, changed in [
        ("partial", partial(scaled, factor=1), partial(scaled, factor=1), partial(scaled, factor=-1)),
        (
            "lambda",
            lambda solution_str: len(solution_str) + 1,
            lambda solution_str: len(solution_str) + 1,
            lambda solution_str: len(solution_str) - 1,
        ),
    ]:
        train(rewards=[first], out=out, steps=1)
        with raising(tidepool.InputError, "holds a different run"):
            train(rewards=[changed], out=out)
        assert len(train(rewards=[same], out=out).metrics) == 3


def a_closure_can_end_the_processes_that_it_forks():
    def forking(solution_str):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(30)
        return child.exitcode

    assert train(rewards=[forking], steps=1).metrics[1]["rewards/forking"] == -signal.SIGTERM


def rows_may_hold_numbers_that_json_cannot():
    seen = set()

    def noting(completions, limit, missing):
        seen.update(zip(limit, missing, strict=True))
        return length(completions)

    rows = [row | {"limit": float("inf"), "missing": float("nan")} for row in ROWS]
    train(data={"train": rows, "eval": None}, rewards=[noting], algorithm="rloo", steps=1)
    assert seen == {(float("inf"), None)}


def an_agent_that_blocks_the_callers_loop_ends_the_run_with_the_cause():
    async def blocking(row, base_url, api_key):
        time.sleep(1e6)

    with raising(tidepool.RunError, "has blocked the event loop"):
        train(agent={"function": blocking, "timeout_s": 10}, rewards=[])


def a_closure_that_hangs_is_interrupted():
    calls = []

    def hanging(solution_str):
        calls.append(solution_str)
        if len(calls) == 1:
            time.sleep(1e6)
        return 1.0

    run = train(rewards=[{"function": hanging, "args": {"timeout_s": 0.5}}], steps=1)
    assert run.metrics[1]["rewards/hanging/failures"] == 1
    assert len(calls) == 8


def ctrl_c_saves_and_the_same_call_resumes_to_the_bit():
    def press_ctrl_c(metrics):
        if metrics["step"] == 2:
            signal.raise_signal(signal.SIGINT)

    # A shell has its background jobs ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with raising(KeyboardInterrupt):
        train(callbacks=[press_ctrl_c], steps=50, out="run")
    stopped = tidepool.Run("run")
    assert not stopped.is_finished
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    last = len(stopped.metrics) + 1
    resumed, unbroken = (train(steps=last, out=out).model / "model.safetensors" for out in ("run", "unbroken"))
    assert resumed.read_bytes() == unbroken.read_bytes()


def environments_tools_and_agents_may_be_closures():
    log = []

    class Game:
        def reset(self, answer):
            self.answer = answer

        def step(self, text):
            log.append(self.answer)
            return "Again.", len(text), False

    def add(a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    rollout = SMALL["rollout"] | {"max_new_tokens": 64}
    run = train(environment={"class": Game, "max_turns": 2, "max_turn_tokens": 2}, rewards=[], rollout=rollout, steps=1)
    assert len(log) == 2 * 8
    assert run.metrics[1]["episode/turns"] == 2
    prompt_tokens = [len(train(**tools, steps=1).rollouts()[0]["prompt_ids"]) for tools in ({}, {"tools": [add]})]
    assert prompt_tokens[1] > prompt_tokens[0] + 50

    import agents

    async def agent(row, base_url, api_key):
        log.append(row)
        return await agents.planner(row, base_url, api_key)

    for function in (agent, lambda *arguments: asyncio.run(agent(*arguments))):
        log.clear()
        run = train(agent={"function": function, "max_context": 256}, rewards=[], steps=1)
        assert len(log) == 8
        assert log[0] in ROWS
        assert run.metrics[1]["episode/sequences"] >= 5


def a_loss_and_callbacks_serve_every_rank():
    sizes, steps = [], []

    def loss(logprobs, advantages, mask, log_metric):
        sizes.append(len(logprobs))
        log_metric("padded", logprobs)
        log_metric("selected", logprobs[mask])
        return -advantages * logprobs

    def advantage(rewards):
        return rewards - rewards.mean()

    def stop_at_two(metrics):
        steps.append(metrics["step"])
        return metrics["step"] == 2

    algorithm = {"policy_loss": loss, "advantage": advantage}
    run = train(algorithm=algorithm, devices=SMALL["devices"] | {"ranks": 2}, callbacks=[stop_at_two], steps=5)
    assert steps == [0, 1, 2]
    assert sum(sizes) == 16
    assert run.is_finished
    assert run.metrics[2]["train/grad_norm"] > 0
    assert abs(run.metrics[2]["actor/padded"] - run.metrics[2]["actor/selected"]) < 1e-9


def is_killed_in_the_middle_of_a_run():
    Path("reward.py").write_text("def compute_score(solution_str):\n    return len(solution_str)\n")

    def die(metrics):
        if metrics["step"] == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    train(rewards=[{"name": "python", "args": {"file": "reward.py"}}], callbacks=[die], steps=100_000)


def tables_give_what_a_list_does():
    import datasets
    import pandas as pd
    import pyarrow as pa

    rows = [row | {"note": None if row["answer"] % 2 else "even"} for row in ROWS]

    def rollouts(table):
        def noted(completions, note):
            return [{None: 0, "even": 1}[one] + len(text) for text, one in zip(completions, note, strict=True)]

        return train(data={"train": table}, rewards=[noted], log={"rollouts": "All"}).rollouts()

    expected = rollouts(rows)
    dataset = datasets.Dataset.from_list(rows)
    backwards = datasets.Dataset.from_list(rows[::-1]).select(range(7, -1, -1))
    unprompted = dataset.rename_column("prompt", "text")
    transformed = unprompted.with_transform(lambda batch: {"prompt": batch.pop("text"), **batch})
    for table in (
        dataset,
        backwards,
        dataset.with_format("torch"),
        transformed,
        pd.DataFrame(rows),
        pa.Table.from_pylist(rows),
    ):
        assert rollouts(table) == expected, type(table)
    with raising(tidepool.InputError, "has the splits train, test"):
        rollouts(dataset.train_test_split(0.5))
    with raising(tidepool.InputError, "is streamed"):
        rollouts(dataset.to_iterable_dataset())


def the_example_notebook_runs():
    import nbclient
    import nbformat

    notebook = nbformat.read(Path(__file__).parents[2] / "examples/sums.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=1800).execute()
    outputs = str([cell.get("outputs") for cell in notebook.cells])
    for shown in ['<progress value="10" max="10">', "held out, step 10", "some wrong answers: ['", "pass@4"]:
        assert shown in outputs, (shown, outputs)


globals()[sys.argv[1]]()
