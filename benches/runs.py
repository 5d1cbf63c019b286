"""Runs a trainer as a child process, and reads back what it did."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workloads import REPOSITORY

X = str(REPOSITORY / "x")
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target")


@dataclass(frozen=True)
class Run:
    metrics: list[dict[str, float]]
    peak_resident_bytes: int
    model_digest: str | None

    @property
    def steps(self) -> list[dict[str, float]]:
        """Step 0 is set-up, and has no step time."""
        return [row for row in self.metrics if "timing/step_s" in row]

    def total(self, key: str) -> float:
        return sum(row.get(key, 0.0) for row in self.steps)


def build_tidepool() -> list[str]:
    """Returns the command that trains. Building comes first, or the compiler's memory would count as Tidepool's."""
    _run([X, "build"])
    return [str(TARGET / "release/tidepool"), "run"]


def build_tidepool_with_peers() -> list[str]:
    """The same, with Python workers that can import torch and openai."""
    launcher = "import os, sys; os.execve(sys.argv[1], sys.argv[1:], os.environ | {'TIDEPOOL_PYTHON': sys.executable})"
    return [X, "python", "-c", launcher, *build_tidepool()]


def install_trl(script: str = "trl_peer.py") -> list[str]:
    """Returns the command that trains. Installing comes first, or pip's memory would count as TRL's."""
    _run([X, "python", "-c", ""])
    return [X, "python", str(REPOSITORY / "benches" / script)]


def write_random_hybrid() -> str:
    """Returns the model's folder, which lies among the build's outputs."""
    folder = str(TARGET / "bench/random-qwen3_5")
    _run([X, "python", str(REPOSITORY / "benches/random_hybrid.py"), folder])
    return folder


def ceiling_gflops() -> float:
    return float(subprocess.check_output([X, "python", str(REPOSITORY / "benches/ceiling.py")]))


def read_bandwidth() -> float:
    """In bytes a second."""
    return float(subprocess.check_output([X, "python", str(REPOSITORY / "benches/bandwidth.py")]))


def overrides(settings: Mapping[str, object]) -> list[str]:
    """Tidepool's `--set` arguments. Numbers, strings and lists are spelled in RON as they are in JSON."""
    pairs = [f"{path}={json.dumps(value, ensure_ascii=False)}" for path, value in settings.items()]
    return [argument for pair in pairs for argument in ("--set", pair)]


def train(command: list[str], folder: Path | None = None) -> Run:
    """The run is kept only if it is given a `folder`."""
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        out = folder or Path(scratch) / "run"
        peak_resident_bytes = _run([*command, "--out", str(out)])
        lines = (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        model_digest = _digest(out / "model/model.safetensors")
    return Run([json.loads(line) for line in lines], peak_resident_bytes, model_digest)


def train_steps(command: list[str], num_steps: int, variables: Mapping[str, str]) -> list[dict[str, float]]:
    """Returns the metrics of the first `num_steps` steps, or of fewer if the run fails.

    The run is then killed. Ending in any other way, it would write its model, which takes gigabytes.
    """
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        out = Path(scratch) / "run"
        settings = overrides({"steps": num_steps + 2, "checkpoint.every_minutes": 0})
        command = [*command, *settings, "--out", str(out)]
        with subprocess.Popen(command, stdout=sys.stderr, env={**os.environ, **variables}) as child:
            try:
                while child.poll() is None and len(finished_steps(out)) < num_steps:
                    time.sleep(0.1)
            finally:
                child.kill()
        return finished_steps(out)[:num_steps]


def read_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Reads JSON Lines, but for a last line that is still being written."""
    with path.open(encoding="utf-8") as lines:
        yield from (json.loads(line) for line in lines if line.endswith("\n"))


def finished_steps(out: Path) -> list[dict[str, float]]:
    metrics = out / "metrics.jsonl"
    return [row for row in read_lines(metrics) if "timing/step_s" in row] if metrics.exists() else []


def _digest(path: Path) -> str | None:
    if not path.exists():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


def _run(command: list[str]) -> int:
    """Returns the child's peak resident bytes as the kernel counted them, the same way for any program."""
    # Standard output is kept for the results.
    with subprocess.Popen(command, stdout=sys.stderr) as child:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode != 0:
        sys.exit(f"bench: this command failed with status {child.returncode}: {shlex.join(command)}")
    return usage.ru_maxrss * 1024
