"""Sets Tidepool's figures beside TRL's and the targets, as Markdown."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from speed import Figures, Trial
from workloads import OTHER_MODEL_ALLOWANCE

GIB = 2**30
# Each phase's time, and its arithmetic if that is counted.
PHASES = {"generate": "generate", "reference": "score", "train": "train", "update": None}


@dataclass(frozen=True)
class Check:
    measure: str
    result: str
    target: str = ""
    met: bool = True


def print_checks(checks: list[Check]) -> bool:
    """Returns whether every target was met."""
    rows = [[one.measure, one.result, one.target, _verdict(one.met) if one.target else ""] for one in checks]
    print(f"{markdown_table(['Measure', 'Result', 'Target', ''], rows)}\n", flush=True)
    return all(one.met for one in checks)


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


@dataclass(frozen=True)
class Comparison:
    workload: str
    measure: str
    tidepool: float
    trl: float
    target_ratio: float

    @property
    def ratio(self) -> float:
        return self.trl / self.tidepool

    @property
    def met(self) -> bool:
        return self.ratio >= self.target_ratio


def compare(trial: Trial, tidepool: Figures, trl: Figures) -> list[Comparison]:
    allowance = 1.0 if trial.workload.model in (trial.model, None) else OTHER_MODEL_ALLOWANCE
    name, speedup = trial.workload.name, allowance * trial.workload.target_speedup
    if trial.workload.compared_per_token:
        measure = f"Time per completion token over {trial.num_steps} steps (ms)"
        time = Comparison(name, measure, tidepool.ms_per_token, trl.ms_per_token, speedup)
    else:
        time = Comparison(name, f"Time for {trial.num_steps} steps (s)", tidepool.total_s, trl.total_s, speedup)
    peaks_gib = tidepool.peak_resident_bytes / GIB, trl.peak_resident_bytes / GIB
    most_share = trial.workload.most_memory_share * (2 - allowance)
    return [time, Comparison(name, "Peak resident memory (GiB)", *peaks_gib, 1 / most_share)]


def describe_work(trial: Trial, tidepool: Figures, trl: Figures) -> str:
    """A side that samples less, or fails to learn, would look fast."""
    return (
        f"`{trial.workload.name}`, Tidepool and TRL: {tidepool.num_completion_tokens} and {trl.num_completion_tokens} "
        f"completion tokens, with a mean reward of {tidepool.mean_reward:.2f} and {trl.mean_reward:.2f}."
    )


def comparison_table(comparisons: list[Comparison]) -> str:
    header = ["Workload", "Measure", "Tidepool", "TRL", "TRL / Tidepool", "Target", "Result"]
    rows = [
        [
            f"`{row.workload}`",
            row.measure,
            f"{row.tidepool:.2f}",
            f"{row.trl:.2f}",
            f"{row.ratio:.2f}x",
            f"{row.target_ratio:.3g}x",
            _verdict(row.met),
        ]
        for row in comparisons
    ]
    return markdown_table(header, rows)


def phase_table(results: list[tuple[Trial, Figures]], ceiling_gflops: float) -> str:
    """Where Tidepool's mean step goes, and the share of the ceiling that each phase reaches."""
    rows = []
    for trial, figures in results:
        cells = [f"{figures.total_s / trial.num_steps:.2f} s"]
        for phase, arithmetic in PHASES.items():
            seconds, flops = figures.timing.get(f"{phase}_s"), figures.timing.get(f"{arithmetic}_flops")
            share = f" ({flops / seconds / 1e9 / ceiling_gflops:.0%})" if seconds and flops else ""
            cells.append(f"{seconds / trial.num_steps:.2f} s{share}" if seconds else "")
        rows.append([f"`{trial.workload.name}`", *cells, f"{1000 / figures.ms_per_token:.0f}"])
    return markdown_table(["Workload", "Step", *(phase.capitalize() for phase in PHASES), "Tokens/s"], rows)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def describe_cpu() -> str:
    # Arm kernels list no model name.
    name = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} logical cores of {name[1] if name else platform.machine()}"
