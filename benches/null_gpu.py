"""Runs Tidepool on the null GPU, and reads its log. tests/gpu/null/README.md describes the events."""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from runs import X, overrides, read_lines, train_steps

Event = dict[str, Any]
DEVICES = {
    "devices.kind": "Cuda",
    # The null GPU's pinned memory takes no room, so a small machine can play one that has enough for offloading.
    "devices.host_memory": "512GiB",
    # The host computes next to nothing, and idle threads of libtorch spin.
    "devices.threads": 1,
}


@dataclass(frozen=True)
class NullRun:
    steps: list[dict[str, float]]
    """The metrics of each step that finished."""
    logs: list[list[Event]]
    """The events of each process that opened a context."""

    def events(self, kind: str) -> list[Event]:
        return [event for log in self.logs for event in log if event["event"] == kind]

    def require_success(self) -> None:
        if not self.steps or self.events("fault"):
            sys.exit("bench: the run on the null GPU failed, as its output above says")


def run_on_null_gpu(tidepool: str, arguments: list[str], num_steps: int, machine: Mapping[str, object]) -> NullRun:
    """`machine` has the null GPU's variables without their prefix, as in {"CARD": "4090"}."""
    with logged_run(tidepool, arguments, num_steps, machine) as (steps, log_files):
        return NullRun(steps, [list(read_lines(path)) for path in log_files])


@contextmanager
def logged_run(
    tidepool: str, arguments: list[str], num_steps: int, machine: Mapping[str, object]
) -> Iterator[tuple[list[dict[str, float]], list[Path]]]:
    """Like `run_on_null_gpu`, for logs that are too large to hold. It gives the steps' metrics and the logs' files."""
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as log_folder:
        variables = {f"NULL_GPU_{name}": str(value) for name, value in {**machine, "LOG": log_folder}.items()}
        # The caller's own list could hide the null GPUs.
        command = [X, "null-gpu", "env", "--unset=CUDA_VISIBLE_DEVICES", tidepool, "run", *arguments]
        steps = train_steps([*command, *overrides(DEVICES)], num_steps, variables)
        yield steps, list(Path(log_folder).iterdir())


def split_at_marks(log: list[Event], name: str) -> list[list[Event]]:
    """The events from each mark called `name` up to the next, so that nothing between two goes uncounted."""
    starts = [index for index, event in enumerate(log) if event["event"] == "mark" and event["name"] == name]
    return [log[start:end] for start, end in pairwise(starts)]
