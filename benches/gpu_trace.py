"""Traces whole steps on the null H100, and models the time of each operator in each phase."""

import json
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from gpu_counts import modelled_seconds
from null_gpu import logged_run
from random_runs import RandomRun

PHASE_AFTER_MARK = {
    "tidepool::prefill_step": "prefill",
    "tidepool::decode_step": "decode",
    "tidepool::micro_batch_start": "train",
    "tidepool::micro_batch_end": "update",
}
GENERATION_PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Trace:
    steps: list[dict[str, float]]
    seconds: dict[str, dict[str, float]]
    """By phase and then by operator, the modelled time of all the steps."""
    passes: Counter[str]
    """By phase, how many passes or micro-batches the steps had."""

    def phase_seconds(self, *phases: str) -> float:
        return sum(sum(self.seconds[phase].values()) for phase in phases)

    @property
    def total_seconds(self) -> float:
        return self.phase_seconds(*self.seconds)

    def mean(self, metric: str) -> float:
        return sum(step.get(metric, 0.0) for step in self.steps) / len(self.steps)


def trace_steps(
    tidepool: str, files: RandomRun, settings: Mapping[str, object], num_steps: int, vocabulary: int
) -> Trace:
    """Tokens are drawn below `vocabulary`."""
    machine = {"CARD": "h100", "COUNT": 1, "TRACE": 1, "VOCABULARY": vocabulary}
    arguments = files.arguments({"policy.precision": "Bf16", **settings})
    with logged_run(tidepool, arguments, num_steps, machine) as (steps, log_files):
        if len(steps) < num_steps:
            sys.exit("bench: the run on the null GPU failed, as its output above says")
        lines, passes = _count_lines(log_files[0], num_steps)
    seconds: dict[str, dict[str, float]] = {phase: defaultdict(float) for phase in PHASE_AFTER_MARK.values()}
    for phase, counts in lines.items():
        for line, count in counts.items():
            event = json.loads(line)
            if event["event"] == "fault":
                sys.exit(f"bench: the null GPU found a fault: {event['description']}")
            if "bytes" in event and phase in seconds:
                seconds[phase][event["name"]] += count * modelled_seconds(event)
    return Trace(steps, seconds, passes)


def _count_lines(log: Path, num_steps: int) -> tuple[dict[str, Counter[str]], Counter[str]]:
    """A log has millions of lines, but few different ones. So each phase's lines are counted, and parsed later."""
    lines: dict[str, Counter[str]] = defaultdict(Counter)
    passes: Counter[str] = Counter()
    phase = "load"
    step = 0
    with log.open(encoding="utf-8") as file:
        for line in file:
            if not line.endswith("\n"):
                break
            if '"mark"' not in line:
                lines[phase][line] += 1
                continue
            next_phase = PHASE_AFTER_MARK[json.loads(line)["name"]]
            step += next_phase in GENERATION_PHASES and phase not in GENERATION_PHASES
            if step > num_steps:
                break
            phase = next_phase
            passes[phase] += 1
    return lines, passes
