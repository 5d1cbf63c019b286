"""Measures what saving costs a run, and what LoRA saves."""

import json
import os
import subprocess
from statistics import mean

from report import markdown_table
from runs import Run, build_tidepool, overrides, train
from workloads import REPOSITORY

NUM_STEPS = 9
MOST_STALL_SHARE = 0.25
LORA_RECIPE = str(REPOSITORY / "assets/configs/lora.ron")
LORA_TARGET = 0.5
MOST_LORA_STATE_SHARE = 0.5


def check_checkpoint(num_steps: int) -> bool:
    """Runs the same steps with and without a save after each. Returns whether the stall is small enough."""
    tidepool, cores = build_tidepool(), len(os.sched_getaffinity(0))
    rows, results = [], []
    for threads in sorted({max(cores - 1, 1), cores}):
        settings = {"steps": num_steps, "data.eval": [], "eval.every_steps": 0, "devices.threads": threads}
        plain, saving = (
            train([*tidepool, *overrides(settings | {"checkpoint.every_steps": every, "checkpoint.at_end": False})])
            for every in (0, 1)
        )
        # Each step after the first overlaps the save of the one before.
        write_s = sum(row.get("timing/checkpoint_write_s", 0) for row in saving.metrics) / num_steps
        waited_s = _per_step(saving, "timing/transfer_wait_s")
        slower_s = _per_step(saving, "timing/step_s") - _per_step(plain, "timing/step_s")
        results.append(max(waited_s, slower_s) <= MOST_STALL_SHARE * write_s)
        figures = [f"{seconds:.3f}" for seconds in (write_s, waited_s, slower_s)]
        rows.append(
            [f"{threads} of {cores}", *figures, f"{slower_s / write_s:.2f}", "met" if results[-1] else "MISSED"]
        )
    header = ["Compute threads", "Write (s)", "Waited (s)", "Step slower by (s)", "Share of the write", "Result"]
    print(f"A save of the quick start, over {num_steps} steps.\n\n{markdown_table(header, rows)}\n", flush=True)
    return all(results)


def check_lora() -> bool:
    """Returns whether the LoRA recipe learns, in a small enough part of full training's model state."""
    tidepool = build_tidepool()
    run = train([*tidepool, LORA_RECIPE])
    before, after = (run.metrics[index]["eval/last_number"] for index in (0, -1))
    share = _model_state_bytes(tidepool[0], [LORA_RECIPE]) / _model_state_bytes(tidepool[0], [])
    met = after > LORA_TARGET and share < MOST_LORA_STATE_SHARE
    peak_gib = max(row["memory/peak_bytes"] for row in run.metrics) / 2**30
    header = ["Before", "After", "Model state over full training's", "Measured peak (GiB)", "Result"]
    row = [f"{before:.3f}", f"{after:.3f}", f"{share:.2f}", f"{peak_gib:.2f}", "met" if met else "MISSED"]
    print(f"Held-out accuracy of the LoRA recipe.\n\n{markdown_table(header, [row])}\n", flush=True)
    return met


def _per_step(run: Run, key: str) -> float:
    return mean(row[key] for row in run.metrics[2:])


def _model_state_bytes(binary: str, arguments: list[str]) -> int:
    plan = subprocess.run([binary, "plan", "--json", *arguments], check=True, capture_output=True).stdout
    return int(sum(json.loads(plan)["model_state_bytes"].values()))
