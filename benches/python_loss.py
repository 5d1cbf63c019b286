"""Measures what a loss in Python adds to a step, beside the built-in loss that it is the twin of."""

from pathlib import Path

from report import describe_cpu, markdown_table
from runs import build_tidepool_with_peers, overrides, train
from workloads import GSM8K, REPOSITORY

MOST_ADDED_SHARE = 0.05
TWIN = REPOSITORY / "examples/clipped_loss.py"
# The order cancels a drift in the machine's speed.
ORDER = ("built-in", "Python", "Python", "built-in")


def check_python_loss(data: Path, num_steps: int) -> bool:
    """Returns whether the steps take little enough longer."""
    settings = {"steps": num_steps, "data.train": [str(data.resolve())], "data.eval": [], "checkpoint.at_end": False}
    command = [*build_tidepool_with_peers(), str(GSM8K.config), *overrides(settings)]
    twin = {"name": "python", "args": {"file": str(TWIN), "ignores_zero_advantages": True}}
    commands = {"built-in": command, "Python": [*command, *overrides({"algorithm.policy_loss": twin})]}

    rows = []
    seconds_per_token = dict.fromkeys(commands, 0.0)
    for name in ORDER:
        run = train(commands[name])
        tokens = run.total("sample/generated_tokens")
        seconds_per_token[name] += run.total("timing/step_s") / tokens
        times = [f"{run.total(f'timing/{phase}_s') / num_steps:.2f}" for phase in ("step", "train")]
        rows.append([name, *times, f"{tokens:.0f}"])
    added = seconds_per_token["Python"] / seconds_per_token["built-in"] - 1
    met = added < MOST_ADDED_SHARE
    print(f"gsm8k on {describe_cpu()}.\n\n{markdown_table(['Loss', 'Step (s)', 'Training (s)', 'Tokens'], rows)}\n")
    print(f"Python adds {added:.1%} for each token: {'met' if met else 'MISSED'}\n", flush=True)
    return met
