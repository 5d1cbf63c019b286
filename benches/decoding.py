"""Times decoding beside llama.cpp's, and against what the processor's arithmetic and memory allow."""

import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from report import Check
from runs import X, build_tidepool, ceiling_gflops, overrides, read_bandwidth, train
from workloads import MODEL, REPOSITORY

PROMPT_TOKENS = 70
"""Each is the word " the"."""
NEW_TOKENS = 128
NUM_ROUNDS = 3
BATCH = 32
LEAST_RATIOS = {1: 1.0, 2: 1.0, BATCH: 4.0}
"""By the number of sequences, of llama.cpp's rate."""
LEAST_ARITHMETIC_SHARE = 0.75
LEAST_BANDWIDTH_SHARE = 0.85
# SmolLM2-135M in f32.
WEIGHT_BYTES = 134_515_008 * 4
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4

# The tokens are nearly random and none is rewarded, so nothing ends early and nothing is trained on.
CONFIG = f"""Run(
    steps: {NUM_ROUNDS + 1},
    policy: (model: "{MODEL}"),
    data: (train: ["prompt.jsonl"], chat: false),
    rewards: [(name: "regex", args: (pattern: "^never$"))],
    rollout: (prompts_per_step: 1, max_new_tokens: {NEW_TOKENS}, temperature: 4),
    checkpoint: (at_end: false),
)"""


@dataclass(frozen=True)
class Rates:
    tokens_per_s: float
    flops_per_s: float


def check_decoding(llama: Path) -> list[Check]:
    theirs = _llama_tokens_per_s(llama)
    ours = {sequences: _tidepool_rates(sequences, "F32") for sequences in LEAST_RATIOS}
    checks = []
    for sequences, least in LEAST_RATIOS.items():
        ratio = ours[sequences].tokens_per_s / theirs[sequences]
        result = f"{ours[sequences].tokens_per_s:.0f} against {theirs[sequences]:.0f}: {ratio:.2f}x"
        checks.append(Check(f"{sequences} at once: tokens/s, beside llama.cpp", result, f"{least}x", ratio >= least))
    for sequences in LEAST_RATIOS:
        rate = _tidepool_rates(sequences, "Bf16").tokens_per_s
        checks.append(Check(f"{sequences} at once: tokens/s in bf16", f"{rate:.0f}"))
    return [*checks, _check_limits(ours[BATCH])]


def _check_limits(rates: Rates) -> Check:
    ceiling = 1e9 * ceiling_gflops()
    bandwidth = read_bandwidth()
    mean_cached_tokens = PROMPT_TOKENS + BATCH * NEW_TOKENS / 2
    bytes_per_s = rates.tokens_per_s / BATCH * (WEIGHT_BYTES + mean_cached_tokens * KV_BYTES_PER_TOKEN)
    arithmetic_share = rates.flops_per_s / ceiling
    bandwidth_share = bytes_per_s / bandwidth
    return Check(
        f"{BATCH} at once: share of the limits",
        f"{arithmetic_share:.0%} of {ceiling / 1e9:.0f} GFLOP/s, {bandwidth_share:.0%} of {bandwidth / 1e9:.0f} GB/s",
        f"{LEAST_ARITHMETIC_SHARE:.0%}, or else {LEAST_BANDWIDTH_SHARE:.0%}",
        arithmetic_share >= LEAST_ARITHMETIC_SHARE or bandwidth_share >= LEAST_BANDWIDTH_SHARE,
    )


def _tidepool_rates(sequences: int, precision: str) -> Rates:
    """They include the prefill and sampling. The first step also faults its memory in, so it is left out."""
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        folder = Path(scratch)
        (folder / "run.ron").write_text(CONFIG, encoding="utf-8")
        (folder / "prompt.jsonl").write_text(json.dumps({"prompt": " the" * PROMPT_TOKENS}), encoding="utf-8")
        settings = {"rollout.completions_per_prompt": sequences, "policy.precision": precision}
        steps = train([*build_tidepool(), str(folder / "run.ron"), *overrides(settings)]).steps[1:]
    return Rates(
        median(step["sample/generated_tokens"] / step["timing/generate_s"] for step in steps),
        median(step["timing/generate_flops"] / step["timing/generate_s"] for step in steps),
    )


def _llama_tokens_per_s(llama: Path) -> dict[int, float]:
    """By the number of sequences. It includes the prefill of their one prompt, and samples nothing."""
    python = subprocess.check_output([X, "python-with", "gguf"], text=True).strip()
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        model = Path(scratch) / "model.gguf"
        subprocess.run([python, REPOSITORY / "benches/random_gguf.py", model], check=True)
        batches = ",".join(map(str, LEAST_RATIOS))
        sizes = ["-npp", PROMPT_TOKENS, "-ntg", NEW_TOKENS, "-npl", batches, "-pps", "-c", 8192]
        options = ["-m", model, "-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl"]
        rates: dict[int, float] = {}
        # Which of its two layouts of the cache is faster depends on the batch, so the better counts.
        for layout in ("--kv-unified", "--no-kv-unified"):
            output = subprocess.check_output([llama, *map(str, [*options, *sizes]), layout], text=True)
            for row in (json.loads(line) for line in output.splitlines() if line.startswith("{")):
                sequences = row["pl"]
                rates[sequences] = max(rates.get(sequences, 0.0), sequences * NEW_TOKENS / row["t"])
    return rates
