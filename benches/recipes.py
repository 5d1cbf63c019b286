"""Checks that each algorithm's recipe learns."""

from report import markdown_table
from runs import Run, build_tidepool, overrides, train
from workloads import REPOSITORY

RECIPES = ("ppo", "grpo", "dapo", "gspo", "rloo", "sft", "dpo", "distill", "async")
METRIC = "eval/last_number"
TARGET = 0.5


def check_recipes() -> bool:
    """Prints held-out accuracy before and after, and returns whether all pass the target and the critic is of use."""
    tidepool, settings = build_tidepool(), overrides({"checkpoint.at_end": False})
    runs = {name: train([*tidepool, str(REPOSITORY / f"assets/configs/{name}.ron"), *settings]) for name in RECIPES}
    header = ["Recipe", "Steps", "Before", "After", "Peak tensors"]
    print(markdown_table(header, [_describe(name, run) for name, run in runs.items()]))
    explained = [row.get("critic/explained_var", 0.0) for row in runs["ppo"].metrics[-10:]]
    print(f"\nPPO's explained variance in its last steps: {', '.join(f'{one:.2f}' for one in explained)}\n", flush=True)
    return sum(explained) > 0 and all(run.metrics[-1][METRIC] > TARGET for run in runs.values())


def _describe(name: str, run: Run) -> list[str]:
    first, last = run.metrics[0], run.metrics[-1]
    peak = max(row["memory/peak_bytes"] for row in run.metrics) / 2**30
    return [f"`{name}`", str(last["step"]), f"{first[METRIC]:.3f}", f"{last[METRIC]:.3f}", f"{peak:.2f} GiB"]
