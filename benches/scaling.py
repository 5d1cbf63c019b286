"""Checks how a workload's time grows with its prompts, and shrinks with ranks."""

from dataclasses import replace

from report import GIB, Check
from runs import Run, train
from speed import Trial, measure_tidepool, tidepool_command

FACTOR = 10
BUDGET_GIB = 4
LEAST_RANK_SPEEDUP = 1.4
UNSAVED: dict[str, object] = {"checkpoint.at_end": False}


def check_prompts(trial: Trial) -> list[Check]:
    """Compares one step of ten times the prompts with the ten steps that cover the same prompts."""
    # Without learning, both runs sample from the same model. Their draws differ, so their arithmetic is shown too.
    settings = UNSAVED | {"devices.memory": f"{BUDGET_GIB}GiB", "policy.optimizer.lr": 1e-12}
    usual = train(tidepool_command(replace(trial, num_steps=FACTOR), settings))
    more = settings | {"rollout.prompts_per_step": FACTOR * trial.workload.prompts_per_step}
    large = train(tidepool_command(replace(trial, num_steps=1), more))
    usual_s, large_s = usual.total("timing/step_s") / FACTOR, large.total("timing/step_s")
    name, peak_gib = f"`{trial.workload.name}`, {FACTOR} times the prompts", large.steps[0]["memory/peak_bytes"] / GIB
    held = f"{peak_gib:.2f} GiB ({large.peak_resident_bytes / GIB:.2f} resident)"
    growth = f"{large_s / usual_s:.2f}x ({large_s:.1f} against {usual_s:.2f} s)"
    return [
        Check(f"{name}: step time", growth, f"at most {FACTOR}x", large_s <= FACTOR * usual_s),
        Check(f"{name}: arithmetic", f"{FACTOR * _flops(large) / _flops(usual):.2f}x"),
        Check(f"{name}: peak tensors", held, f"within {BUDGET_GIB} GiB", peak_gib <= BUDGET_GIB),
    ]


def _flops(run: Run) -> float:
    return sum(run.total(f"timing/{phase}_flops") for phase in ("generate", "score", "train"))


def check_ranks(trial: Trial) -> list[Check]:
    one, two = (
        measure_tidepool(trial, UNSAVED | {"devices.threads": 1, "devices.ranks": ranks}).ms_per_token
        for ranks in (1, 2)
    )
    measure = f"`{trial.workload.name}`: 2 ranks of one thread, against 1"
    result = f"{one / two:.2f}x ({two:.2f} against {one:.2f} ms a token)"
    return [Check(measure, result, f"{LEAST_RANK_SPEEDUP}x", one / two >= LEAST_RANK_SPEEDUP)]
