"""Checks on a CPU that quantised weights decode as fast as f32, and that they and 8-bit AdamW learn."""

import tempfile
from pathlib import Path

from report import Check
from runs import Run, build_tidepool, overrides, train
from workloads import REPOSITORY

LORA = str(REPOSITORY / "assets/configs/lora.ron")
QUICK_START = str(REPOSITORY / "assets/configs/sums.ron")
ACCURACY = "eval/last_number"
BUDGET_MIB = 300
NUM_DECODED = 8


def check() -> list[Check]:
    tidepool = build_tidepool()
    return [*_check_decoding(tidepool), *_check_nf4_learns(tidepool), *_check_eight_bit_state(tidepool)]


def _check_decoding(tidepool: list[str]) -> list[Check]:
    settings = {
        "steps": 4,
        "data.eval": [],
        "eval": {},
        "rollout.prompts_per_step": 1,
        "rollout.completions_per_prompt": NUM_DECODED,
        "rollout.max_new_tokens": 64,
        # At this temperature no completion is likely to end early, so every pass has all the sequences.
        "rollout.temperature": 100.0,
    }

    def tokens_per_s(quantization: dict[str, str]) -> float:
        run = train([*tidepool, LORA, *overrides(settings | quantization)])
        return NUM_DECODED * run.total("train/mean_gen_tokens_per_sample") / run.total("timing/generate_s")

    in_f32 = tokens_per_s({})
    checks = [Check(f"f32, decoding {NUM_DECODED} sequences", f"{in_f32:.0f} tokens/s")]
    for name in ("Nf4", "Int8"):
        rate = tokens_per_s({"policy.quantization": name})
        checks.append(Check(f"{name}, likewise", f"{rate:.0f} tokens/s, {rate / in_f32:.2f}x", "1x", rate >= in_f32))
    return checks


def _check_nf4_learns(tidepool: list[str]) -> list[Check]:
    run = train([*tidepool, LORA, *overrides({"policy.quantization": "Nf4", "devices.memory": f"{BUDGET_MIB}MiB"})])
    first, last = _accuracies(run)
    peak_mib = max(row["memory/peak_bytes"] for row in run.steps) / 2**20
    return [
        Check("lora.ron in Nf4: held-out accuracy", f"{first:.3f} to {last:.3f}", "+0.3", last - first >= 0.3),
        Check("lora.ron in Nf4: peak of tensors", f"{peak_mib:.0f} MiB", f"{BUDGET_MIB} MiB", peak_mib <= BUDGET_MIB),
    ]


def _check_eight_bit_state(tidepool: list[str]) -> list[Check]:
    command = [*tidepool, QUICK_START, *overrides({"policy.optimizer.kind": "AdamW8bit"})]
    unbroken = train(command)
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        out = Path(scratch) / "run"
        train([*command, *overrides({"steps": len(unbroken.steps) // 2})], out)
        resumed = train(command, out)
    first, last = _accuracies(unbroken)
    is_same = resumed.model_digest == unbroken.model_digest
    return [
        Check("The quick start with AdamW8bit: held-out accuracy", f"{first:.3f} to {last:.3f}", "0.6", last > 0.6),
        Check("Its weights when it is resumed half way", "the same" if is_same else "others", "the same", is_same),
    ]


def _accuracies(run: Run) -> tuple[float, float]:
    """The first and the last."""
    accuracies = [row[ACCURACY] for row in run.metrics if ACCURACY in row]
    return accuracies[0], accuracies[-1]
