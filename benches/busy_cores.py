"""Measures a step on two cores that four other processes keep busy."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from report import Check
from runs import overrides, train

NUM_CORES = 2
NUM_BUSY = 4
MOST_OVER_FAIR_SHARE = 1.5
SETTINGS: dict[str, object] = {"steps": 5, "data.eval": [], "eval.every_steps": 0, "checkpoint.at_end": False}


@contextmanager
def _on_two_cores() -> Iterator[None]:
    """Child processes inherit the cores."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:NUM_CORES])
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


@contextmanager
def _busy_processes() -> Iterator[None]:
    with ExitStack() as stack:
        for _ in range(NUM_BUSY):
            child = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(child.kill)
        yield


def _step_seconds(tidepool: str) -> float:
    """The mean for the quick start. Its first step also faults memory in, and is left out."""
    steps = train([tidepool, "run", *overrides(SETTINGS)]).steps[1:]
    return sum(step["timing/step_s"] for step in steps) / len(steps)


def check_busy_cores(tidepool: str) -> list[Check]:
    with _on_two_cores():
        alone_s = _step_seconds(tidepool)
        with _busy_processes():
            busy_s = _step_seconds(tidepool)

    # Each of the run's threads gets as much as each other process.
    fair_s = alone_s * (NUM_CORES + NUM_BUSY) / NUM_CORES
    result = f"{busy_s:.1f} s, {busy_s / fair_s:.2f}x its fair share of {fair_s:.1f} s"
    return [
        Check("A step of the quick start, alone on two cores", f"{alone_s:.2f} s"),
        Check(
            f"Beside {NUM_BUSY} busy processes",
            result,
            f"at most {MOST_OVER_FAIR_SHARE}x",
            busy_s <= MOST_OVER_FAIR_SHARE * fair_s,
        ),
    ]
