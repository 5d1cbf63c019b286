"""Measures the time and memory that Tidepool or TRL takes for a workload."""

from dataclasses import dataclass
from pathlib import Path

from runs import Run, build_tidepool, install_trl, overrides, train
from workloads import Workload


@dataclass(frozen=True)
class Trial:
    workload: Workload
    model: str
    data: Path
    num_steps: int


@dataclass(frozen=True)
class Figures:
    step_s: list[float]
    total_s: float
    num_completion_tokens: int
    ms_per_token: float
    peak_resident_bytes: int


def measure_tidepool(trial: Trial) -> Figures:
    settings: dict[str, object] = {
        "steps": trial.num_steps,
        "policy.model": trial.model,
        "data.train": [str(trial.data)],
        "data.eval": [],
    }
    return _figures(train([*build_tidepool(), str(trial.workload.config), *overrides(settings)]), trial.workload)


def measure_trl(trial: Trial) -> Figures:
    options = ["--model", trial.model, "--data", str(trial.data), "--steps", str(trial.num_steps)]
    return _figures(train([*install_trl(), trial.workload.name, *options]), trial.workload)


def _figures(run: Run, workload: Workload) -> Figures:
    # Step 0 is set-up, and has no step time.
    steps = [row for row in run.metrics if "timing/step_s" in row]
    step_s = [row["timing/step_s"] for row in steps]
    num_tokens = round(sum(row["train/mean_gen_tokens_per_sample"] for row in steps) * workload.completions_per_step)
    return Figures(step_s, sum(step_s), num_tokens, 1000 * sum(step_s) / num_tokens, run.peak_resident_bytes)
