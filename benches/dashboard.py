"""Times the dashboard on large runs, in a browser."""

import json
import os
import random
import shutil
import subprocess
import tempfile
from pathlib import Path
from statistics import median
from typing import Any

from report import markdown_table
from runs import X, build_tidepool, overrides, train
from workloads import REPOSITORY

NUM_RUNS = 12
NUM_STEPS = 100_000
NUM_GROUPS = 1024
GROUP_SIZE = 16
PROMPT_TOKENS = 256
COMPLETION_TOKENS = 1024
NUM_TRIES = 3
MOST_SECONDS = 2.0


def check_dashboard() -> bool:
    """Prints how long each view takes to open, and returns whether all are quick enough."""
    tidepool = build_tidepool()
    python = subprocess.check_output([X, "python-with", "playwright"], text=True).strip()
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        runs = [Path(scratch) / str(number) for number in range(NUM_RUNS)]
        settings = {"steps": 2, "data.eval": [], "eval.every_steps": 0, "checkpoint.at_end": False}
        train([*tidepool, *overrides(settings)], runs[0])
        shutil.rmtree(runs[0] / "model")
        _stretch_metrics(runs[0] / "metrics.jsonl")
        for run in runs[1:]:
            shutil.copytree(runs[0], run)
        _widen_step(runs[0] / "rollouts.jsonl")
        os.sync()

        metrics_mib = (runs[0] / "metrics.jsonl").stat().st_size >> 20
        rollouts_mib = (runs[0] / "rollouts.jsonl").stat().st_size >> 20
        compared = json.dumps([str(run) for run in runs])
        views = {
            f"Curves: {NUM_RUNS} runs of {NUM_STEPS:,} steps, {metrics_mib} MiB each": {"tab": "curves"},
            "Settings: the same runs": {"tab": "settings"},
            f"Rollouts: a step of {NUM_GROUPS * GROUP_SIZE:,} completions, {rollouts_mib} MiB": {"tab": "rollouts"},
            "Rollouts: the same, searched and sorted": {"tab": "rollouts", "search": "TOTAL 7", "sort": "longest"},
            "Memory: one of the runs": {"tab": "memory"},
        }
        seconds = {}
        for name, view in views.items():
            address = json.dumps({"run": str(runs[0]), "with": compared} | view)
            command = [python, str(REPOSITORY / "benches/dashboard_timer.py"), tidepool[0], scratch, address]
            seconds[name] = median(float(subprocess.check_output(command)) for _ in range(NUM_TRIES))
    rows = [[name, f"{value:.2f} s", f"Under {MOST_SECONDS:g} s"] for name, value in seconds.items()]
    print(f"{markdown_table(['View', 'Opens in', 'Target'], rows)}\n", flush=True)
    return all(value < MOST_SECONDS for value in seconds.values())


def _last_line(log: Path) -> dict[str, Any]:
    return dict(json.loads(log.read_text().splitlines()[-1]))


def _as_line(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"


def _stretch_metrics(log: Path) -> None:
    """Gives every step all the keys of a real one, with random values."""
    keys = _last_line(log)
    draw = random.Random(0)
    with log.open("w") as lines:
        for step in range(NUM_STEPS):
            lines.write(_as_line({key: draw.random() for key in keys} | {"step": step}))


def _widen_step(log: Path) -> None:
    """Leaves one step, whose completions have the length of a reasoning model's."""
    draw = random.Random(0)
    real = _last_line(log) | {
        "prompt_ids": [draw.randrange(150_000) for _ in range(PROMPT_TOKENS)],
        "completion_ids": [draw.randrange(150_000) for _ in range(COMPLETION_TOKENS)],
        "logprobs": [round(-draw.random(), 7) for _ in range(COMPLETION_TOKENS)],
    }
    with log.open("w") as lines:
        for index in range(NUM_GROUPS * GROUP_SIZE):
            # The sentence has about 16 tokens.
            text = f'So the "total" {index} is what remains after we subtract it again.\n' * (COMPLETION_TOKENS // 16)
            own = {"group": index // GROUP_SIZE, "text": f"{text}Total {index}", "reward": draw.random()}
            lines.write(_as_line(real | own))
