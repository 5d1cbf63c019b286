"""Measures what publishing a run's state costs it, and the tick in a large world."""

import json
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import mean, median

from report import markdown_table
from runs import X, build_tidepool, overrides
from workloads import REPOSITORY

NUM_STEPS = 6
# The budget makes resources move in every step, which is the most that there is to publish.
SETTINGS: dict[str, object] = {
    "data.eval": [],
    "eval.every_steps": 0,
    "checkpoint.at_end": False,
    "devices.memory": "1.5GiB",
}
# The first does the ticks.
THREADS = ("tidepool", "inspect", "inspect-writer")


def check_inspection(num_steps: int) -> bool:
    """Prints each figure beside its target, and returns whether all are met."""
    tidepool = build_tidepool()
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        folder = Path(scratch) / "run"
        command = [*tidepool, *overrides(SETTINGS | {"steps": num_steps})]
        processor_s, step_s = _watch(command, folder, THREADS, num_steps)
        silent_processor_s, silent_step_s = _watch(
            [*command, *overrides({"log.inspect": False})], Path(scratch) / "silent", THREADS[:1], num_steps
        )
    ticks = sorted(time_ticks())
    figures = [
        (
            "Processor time that inspection adds, over step time",
            100 * (processor_s - silent_processor_s) / step_s,
            "%",
            1.0,
        ),
        ("That of all ticks without inspection", 100 * silent_processor_s / silent_step_s, "%", None),
        ("Step time with inspection, over that without", step_s / silent_step_s, "x", None),
        (f"Mean of {len(ticks)} ticks with 10,000 more shards", 1000 * mean(ticks), " ms", 1.0),
        ("Their median", 1000 * median(ticks), " ms", None),
        ("Their 99th percentile", 1000 * ticks[len(ticks) * 99 // 100], " ms", None),
    ]
    rows = [
        [name, f"{value:.2f}{unit}", f"Under {most:g}{unit}" if most else ""] for name, value, unit, most in figures
    ]
    print(f"{markdown_table(['Measure', 'Result', 'Target'], rows)}\n", flush=True)
    return all(most is None or value < most for _, value, _, most in figures)


def _watch(command: list[str], folder: Path, names: tuple[str, ...], num_steps: int) -> tuple[float, float]:
    """Returns those threads' processor time and the step time, without set-up or the last step and its exit."""
    first: dict[Path, float] = {}
    last: dict[Path, float] = {}
    with subprocess.Popen([*command, "--out", str(folder)], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            is_measured = 0 < _count_lines(folder / "metrics.jsonl") < num_steps
            for thread in Path(f"/proc/{child.pid}/task").glob("*") if is_measured else ():
                try:
                    if (thread / "comm").read_text().strip() in names:
                        last[thread] = int((thread / "schedstat").read_text().split()[0]) / 1e9
                        first.setdefault(thread, last[thread])
                except OSError:
                    continue
            time.sleep(0.5)
    if child.returncode != 0 or len(last) < len(names):
        raise SystemExit("bench: the run failed, or its threads were not found")
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return sum(last.values()) - sum(first.values()), sum(row["timing/step_s"] for row in rows[1:-1])


def _count_lines(path: Path) -> int:
    return path.read_bytes().count(b"\n") if path.exists() else 0


def time_ticks() -> list[float]:
    model = REPOSITORY / "tests/fixtures/models/llama"
    command = [X, "cargo", "bench", "--locked", "--package", "tidepool", "--bench", "tick", "--", str(model)]
    return list(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
