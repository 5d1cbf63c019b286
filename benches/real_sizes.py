"""Measures what planning and scheduling cost at the sizes of real recipes, and how near a plan's step time is."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from model_shapes import QWEN_8B, QWEN_72B, write_zero_weights
from null_gpu import DEVICES
from random_runs import random_run
from report import GIB, Check
from runs import X, finished_steps, overrides, train
from workloads import GSM8K

PROMPT_TOKENS = 512
MOST_PLAN_SECONDS = 10
MOST_GROWTH = 2.0
MOST_TICK_SHARE = 0.01
MOST_ESTIMATE_ERROR = 0.30
LARGE_RECIPE: dict[str, object] = {
    "algorithm.kl_loss.name": "k3",
    "policy.config_overrides.max_position_embeddings": 131_072,
    "rollout.prompts_per_step": 1024,
    "rollout.completions_per_prompt": 16,
    "rollout.max_new_tokens": 8192,
    "train.updates_per_step": 16,
    "devices.tensor_parallel": 8,
    "devices.host_memory": "200GiB",
}


@dataclass(frozen=True)
class Planned:
    plan: dict[str, Any]
    seconds: float
    resident_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.resident_bytes / GIB:.2f} GiB"


def _plan(tidepool: str, arguments: list[str]) -> Planned:
    started = time.perf_counter()
    with subprocess.Popen([tidepool, "plan", "--json", *arguments], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        sys.exit("bench: the plan failed, as its output above says")
    return Planned(json.loads(output), time.perf_counter() - started, usage.ru_maxrss * 1024)


def check_planning(tidepool: str) -> list[Check]:
    """Each figure is from the median of three runs."""
    with random_run(QWEN_72B, [PROMPT_TOKENS] * 1024) as files:

        def plan(changes: Mapping[str, object]) -> Planned:
            arguments = ["--devices", "64xH100", *files.arguments({**LARGE_RECIPE, **changes})]
            runs = sorted((_plan(tidepool, arguments) for _ in range(3)), key=lambda planned: planned.seconds)
            return runs[1]

        usual = plan({})
        # It does not fit, so the plan also searches for a layout that does.
        unsplit = plan({"devices.tensor_parallel": 1})
        larger = {
            "prompts": plan({"rollout.prompts_per_step": 10_240}),
            "length": plan({"rollout.max_new_tokens": 81_920}),
        }

    def within_limits(measure: str, planned: Planned, has_answer: bool) -> Check:
        is_met = has_answer and planned.seconds < MOST_PLAN_SECONDS and planned.resident_bytes < GIB
        return Check(measure, str(planned), f"under {MOST_PLAN_SECONDS} s and 1 GiB", is_met)

    checks = [
        within_limits(f"Planning {QWEN_72B.name} on 64 H100s, at 1,024 x 16 x 8,192", usual, usual.plan["fits"]),
        within_limits("The same with no layout given", unsplit, unsplit.plan["advised_settings"] is not None),
    ]
    for what, planned in larger.items():
        ratios = [planned.seconds / usual.seconds, planned.resident_bytes / usual.resident_bytes]
        result = f"{planned}: {ratios[0]:.2f}x and {ratios[1]:.2f}x"
        checks.append(Check(f"Ten times the {what}", result, f"at most {MOST_GROWTH:g}x", max(ratios) <= MOST_GROWTH))
    return checks


def check_ticks(tidepool: str) -> list[Check]:
    """The main thread does the ticks and nothing else, so its processor time during a step is theirs."""
    settings = {
        "steps": 2,
        "checkpoint.every_minutes": 0,
        "rollout.prompts_per_step": 256,
        "rollout.completions_per_prompt": 16,
        "rollout.max_new_tokens": 2048,
        **DEVICES,
    }
    with random_run(QWEN_8B, [256] * 512) as files, tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        write_zero_weights(QWEN_8B.tensors(), files.model)
        estimate = _plan(tidepool, ["--devices", "H100", *files.arguments(settings)]).plan["estimate"]
        out = Path(scratch) / "run"
        command = [X, "null-gpu", "env", "--unset=CUDA_VISIBLE_DEVICES", tidepool, "run", *files.arguments(settings)]
        with subprocess.Popen([*command, "--out", str(out)], stdout=sys.stderr) as child:
            try:
                _wait_for_lines(child, out / "metrics.jsonl", 1)
                before_s = _main_thread_seconds(child.pid)
                _wait_for_lines(child, out / "metrics.jsonl", 2)
                tick_s = _main_thread_seconds(child.pid) - before_s
                resident_bytes = _peak_resident_bytes(child.pid)
            finally:
                child.kill()
        step = finished_steps(out)[0]

    share = tick_s / estimate["step_s"]
    is_whole = step["sample/generated_tokens"] == 256 * 16 * 2048 and "train/grad_norm" in step
    return [
        Check(
            f"Ticks in a step of {QWEN_8B.name} at 256 x 16 x 2,048, on the null GPU",
            f"{tick_s:.1f} s, {share:.2%} of a modelled {estimate['step_s']:.0f} s",
            f"under {MOST_TICK_SHARE:.0%}",
            is_whole and share < MOST_TICK_SHARE,
        ),
        Check(
            "Its peak resident memory, and its samples' part",
            f"{resident_bytes / GIB:.2f} GiB, {step['memory/sample_bytes'] / GIB:.2f} GiB",
        ),
    ]


def _wait_for_lines(child: subprocess.Popen[bytes], path: Path, count: int) -> None:
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        if child.poll() is not None:
            sys.exit("bench: the run on the null GPU failed, as its output above says")
        time.sleep(0.05)


def _main_thread_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def _peak_resident_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM:"))


def check_estimate(tidepool: str, gsm8k: Path) -> list[Check]:
    """At a temperature of 4, no completion ends early. The first step also faults memory in, and is left out."""
    settings = {"data.train": [str(gsm8k.resolve())], "rollout.temperature": 4.0, "checkpoint.at_end": False}
    arguments = [str(GSM8K.config), *overrides(settings)]
    estimate = _plan(tidepool, arguments).plan["estimate"]
    steps = train([tidepool, "run", *arguments]).steps[1:]

    checks = []
    for phase, planned_s in {"step": estimate["step_s"], **estimate["phase_s"]}.items():
        measured_s = sum(step[f"timing/{phase}_s"] for step in steps) / len(steps)
        error = planned_s / measured_s - 1
        result = f"{planned_s:.1f} s planned, {measured_s:.1f} s measured: {error:+.0%}"
        if phase == "step":
            checks.append(Check("`gsm8k` at full length", result, "within 30%", abs(error) <= MOST_ESTIMATE_ERROR))
        else:
            checks.append(Check(f"Its `{phase}`", result))
    truncated = sum(step["train/truncated_fraction"] for step in steps) / len(steps)
    return [*checks, Check("Its completions that have the full length", f"{truncated:.0%}")]
