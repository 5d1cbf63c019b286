"""Checks that the quick start learns, whatever the seed."""

from report import markdown_table
from runs import build_tidepool, overrides, train

SEEDS = (0, 1, 2)
NUM_STEPS = 25
EVAL_EVERY_STEPS = 5
METRIC = "eval/last_number"
TARGET = 0.6


def check_learning(num_steps: int) -> bool:
    """Prints held-out accuracy by step, and returns whether every seed reached the target at some evaluation."""
    tidepool = build_tidepool()
    curves = {seed: _accuracy_by_step(tidepool, seed, num_steps) for seed in SEEDS}
    reached = {seed: any(accuracy >= TARGET for accuracy in curve.values()) for seed, curve in curves.items()}
    steps = list(curves[SEEDS[0]])
    header = ["Seed", *(f"Step {step}" for step in steps), f"Reaches {TARGET}"]
    rows = [
        [str(seed), *(f"{curve[step]:.3f}" for step in steps), "met" if reached[seed] else "MISSED"]
        for seed, curve in curves.items()
    ]
    print(f"Held-out accuracy (`{METRIC}`) of the quick start.\n\n{markdown_table(header, rows)}\n", flush=True)
    return all(reached.values())


def _accuracy_by_step(tidepool: list[str], seed: int, num_steps: int) -> dict[int, float]:
    run = train([*tidepool, *overrides({"seed": seed, "steps": num_steps, "eval.every_steps": EVAL_EVERY_STEPS})])
    return {int(row["step"]): row[METRIC] for row in run.metrics if METRIC in row}
