"""Sets Tidepool's figures beside TRL's and the targets, as Markdown."""

import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

from speed import Figures, Trial

GIB = 2**30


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
        # A tie is no win, even where the target is only to need less.
        return self.ratio >= self.target_ratio and self.tidepool < self.trl


def compare(trial: Trial, tidepool: Figures, trl: Figures) -> list[Comparison]:
    name, speedup = trial.workload.name, trial.workload.target_speedup
    if trial.workload.compared_per_token:
        measure = f"Time per completion token over {trial.num_steps} steps (ms)"
        time = Comparison(name, measure, tidepool.ms_per_token, trl.ms_per_token, speedup)
    else:
        time = Comparison(name, f"Time for {trial.num_steps} steps (s)", tidepool.total_s, trl.total_s, speedup)
    peaks_gib = tidepool.peak_resident_bytes / GIB, trl.peak_resident_bytes / GIB
    return [time, Comparison(name, "Peak resident memory (GiB)", *peaks_gib, target_ratio=1.0)]


def comparison_table(comparisons: list[Comparison]) -> str:
    header = ["Workload", "Measure", "Tidepool", "TRL", "TRL / Tidepool", "Target", "Result"]
    rows = [
        [
            f"`{row.workload}`",
            row.measure,
            f"{row.tidepool:.2f}",
            f"{row.trl:.2f}",
            f"{row.ratio:.2f}x",
            f"{row.target_ratio:g}x",
            "met" if row.met else "MISSED",
        ]
        for row in comparisons
    ]
    return markdown_table(header, rows)


def markdown_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def describe_cpu() -> str:
    # Arm kernels list no model name.
    name = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} logical cores of {name[1] if name else platform.machine()}"
