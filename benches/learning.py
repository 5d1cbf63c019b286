"""Checks that the quick start learns whatever the seed, and that the default settings do too."""

from report import markdown_table
from runs import build_tidepool, overrides, train
from workloads import REPOSITORY

SEEDS = (0, 1, 2)
NUM_STEPS = 20
EVAL_EVERY_STEPS = 5
METRIC = "eval/last_number"
TARGET = 0.6
CONFIGS = {
    "the quick start": REPOSITORY / "assets/configs/sums.ron",
    "the default settings": REPOSITORY / "benches/defaults.ron",
}


def check_learning(num_steps: int) -> bool:
    """Prints held-out accuracy by step, and returns whether every run ended at the target or above."""
    tidepool = build_tidepool()
    results = [_check_config(name, [*tidepool, str(config)], num_steps) for name, config in CONFIGS.items()]
    return all(results)


def _check_config(name: str, command: list[str], num_steps: int) -> bool:
    curves = {seed: _accuracy_by_step(command, seed, num_steps) for seed in SEEDS}
    reached = {seed: curve[num_steps] >= TARGET for seed, curve in curves.items()}
    steps = list(curves[SEEDS[0]])
    header = ["Seed", *(f"Step {step}" for step in steps), f"Ends at {TARGET} or above"]
    rows = [
        [str(seed), *(f"{curve[step]:.3f}" for step in steps), "met" if reached[seed] else "MISSED"]
        for seed, curve in curves.items()
    ]
    print(f"Held-out accuracy (`{METRIC}`) with {name}.\n\n{markdown_table(header, rows)}\n", flush=True)
    return all(reached.values())


def _accuracy_by_step(command: list[str], seed: int, num_steps: int) -> dict[int, float]:
    run = train([*command, *overrides({"seed": seed, "steps": num_steps, "eval.every_steps": EVAL_EVERY_STEPS})])
    return {int(row["step"]): row[METRIC] for row in run.metrics if METRIC in row}
