"""Checks that each algorithm's recipe learns."""

from report import markdown_table
from runs import Run, build_tidepool, build_tidepool_with_peers, overrides, train
from workloads import REPOSITORY

RECIPES = ("ppo", "grpo", "dapo", "gspo", "rloo", "sft", "dpo", "distill", "async")
METRIC = "eval/last_number"
TARGET = 0.5
SEEDS = (0, 1, 2)


def check_recipes() -> bool:
    """Prints held-out accuracy before and after, and returns whether all pass the target and the critic is of use."""
    tidepool, settings = build_tidepool(), overrides({"checkpoint.at_end": False})
    runs = {name: train([*tidepool, str(REPOSITORY / f"assets/configs/{name}.ron"), *settings]) for name in RECIPES}
    header = ["Recipe", "Steps", "Before", "After", "Peak tensors"]
    print(markdown_table(header, [_describe(name, run) for name, run in runs.items()]))
    explained = [row.get("critic/explained_var", 0.0) for row in runs["ppo"].metrics[-10:]]
    print(f"\nPPO's explained variance in its last steps: {', '.join(f'{one:.2f}' for one in explained)}\n", flush=True)
    return sum(explained) > 0 and all(run.metrics[-1][METRIC] > TARGET for run in runs.values())


def check_agent() -> bool:
    """Prints the example agent's held-out reward before and after, and returns whether it has risen on each seed."""
    return _rises_on_each_seed([*build_tidepool_with_peers(), str(REPOSITORY / "assets/configs/agent.ron")])


def check_vision() -> bool:
    """The same for the recipe that counts circles in pictures."""
    return _rises_on_each_seed([*build_tidepool(), str(REPOSITORY / "assets/configs/shapes.ron")])


def _rises_on_each_seed(command: list[str]) -> bool:
    rows = []
    has_risen = True
    for seed in SEEDS:
        run = train([*command, *overrides({"seed": seed, "checkpoint.at_end": False})])
        before = run.metrics[0]["eval/reward"]
        after = run.metrics[-1]["eval/reward"]
        has_risen &= after > before
        rows.append([str(seed), f"{before:.3f}", f"{after:.3f}", f"{run.total('timing/step_s') / len(run.steps):.1f}"])
    print(f"{markdown_table(['Seed', 'Before', 'After', 'Step (s)'], rows)}\n", flush=True)
    return has_risen


def _describe(name: str, run: Run) -> list[str]:
    first, last = run.metrics[0], run.metrics[-1]
    peak = max(row["memory/peak_bytes"] for row in run.metrics) / 2**30
    return [f"`{name}`", str(last["step"]), f"{first[METRIC]:.3f}", f"{last[METRIC]:.3f}", f"{peak:.2f} GiB"]
