"""Measures the time and memory that Tidepool or TRL takes for a workload."""

from dataclasses import dataclass
from pathlib import Path

from runs import Run, build_tidepool, install_trl, overrides, train
from workloads import COMPLETIONS_PER_PROMPT, Workload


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
    mean_reward: float
    peak_resident_bytes: int
    timing: dict[str, float]
    """Each `timing/` metric, summed over the steps."""


def measure_tidepool(trial: Trial, changes: dict[str, object] | None = None) -> Figures:
    return _figures(train(tidepool_command(trial, changes or {})), trial.workload)


def tidepool_command(trial: Trial, changes: dict[str, object]) -> list[str]:
    settings: dict[str, object] = {
        "steps": trial.num_steps,
        "policy.model": trial.model,
        "data.train": [str(trial.data)],
        "data.eval": [],
    }
    if trial.workload.is_nf4:
        settings |= {"policy.quantization": "Nf4", "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT}
    return [*build_tidepool(), str(trial.workload.config), *overrides(settings | changes)]


def measure_trl(trial: Trial) -> Figures:
    options = ["--model", trial.model, "--data", str(trial.data), "--steps", str(trial.num_steps)]
    return _figures(train([*install_trl(), trial.workload.name, *options]), trial.workload)


def _figures(run: Run, workload: Workload) -> Figures:
    step_s = [row["timing/step_s"] for row in run.steps]
    num_tokens = round(run.total("train/mean_gen_tokens_per_sample") * workload.completions_per_step)
    keys = {key for row in run.steps for key in row if key.startswith("timing/")}
    timing = {key.removeprefix("timing/"): run.total(key) for key in sorted(keys)}
    ms_per_token, mean_reward = 1000 * sum(step_s) / num_tokens, run.total("train/reward") / len(step_s)
    return Figures(step_s, sum(step_s), num_tokens, ms_per_token, mean_reward, run.peak_resident_bytes, timing)
