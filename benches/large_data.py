"""Trains a tiny model on a file of 1 GB and 2M rows, so that nearly all the time and memory go to the data."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from report import GIB, Check
from runs import X, build_tidepool, train
from workloads import REPOSITORY

MOST_RESIDENT_GIB = 1.0
MOST_S_WITH_TAKE = 2.0

# The tiny model has about one token for each byte, so a prompt is cut to fit its context.
CONFIG = """Run(
    steps: 2,
    policy: (model: {model}),
    data: (train: [{source}], eval_fraction: {eval_fraction}, max_prompt_tokens: 64, overlong: Truncate),
    eval: (max_prompt_tokens: 64),
    rewards: [(name: "last_number")],
    rollout: (prompts_per_step: 4, completions_per_prompt: 4, max_new_tokens: 8),
)"""


def check_large_data() -> list[Check]:
    command = build_tidepool()
    checks = []
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        subprocess.run([X, "python", str(REPOSITORY / "benches/large_data_files.py"), scratch], check=True)
        for name, file in [("JSON Lines", Path(scratch) / "rows.jsonl"), ("Parquet", Path(scratch) / "rows.parquet")]:
            subject = f"{name}, {file.stat().st_size / 1e9:.2f} GB"
            for variant, eval_fraction in [("all rows", 0.0), ("100 rows held out", 0.00005)]:
                seconds, resident_gib = measure(command, file, "None", eval_fraction)
                checks.append(
                    Check(
                        f"{subject}, {variant}: peak resident memory",
                        f"{resident_gib:.2f} GiB, in a run of {seconds:.0f} s",
                        f"under {MOST_RESIDENT_GIB:g} GiB",
                        resident_gib < MOST_RESIDENT_GIB,
                    )
                )
            seconds, resident_gib = measure(command, file, "100", 0.0)
            checks.append(
                Check(
                    f"{subject}, `take: 100`: from launch to the end of two steps",
                    f"{seconds:.2f} s, in {resident_gib:.2f} GiB",
                    f"under {MOST_S_WITH_TAKE:g} s",
                    seconds < MOST_S_WITH_TAKE,
                )
            )
    return checks


def measure(command: list[str], file: Path, take: str, eval_fraction: float) -> tuple[float, float]:
    """Returns the seconds of a whole run, and its peak resident GiB."""
    config = file.with_name("run.ron")
    model = json.dumps(str(REPOSITORY / "tests/fixtures/models/qwen3"))
    source = f"(path: {json.dumps(file.name)}, take: {take})"
    config.write_text(CONFIG.format(model=model, source=source, eval_fraction=eval_fraction), encoding="utf-8")
    started = time.perf_counter()
    run = train([*command, str(config)])
    return time.perf_counter() - started, run.peak_resident_bytes / GIB
