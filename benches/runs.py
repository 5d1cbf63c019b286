"""Runs a trainer as a child process, and reads back what it did."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from workloads import REPOSITORY

X = str(REPOSITORY / "x")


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
    target = Path(os.environ.get("CARGO_TARGET_DIR") or REPOSITORY / "target")
    return [str(target / "release/tidepool"), "run"]


def install_trl() -> list[str]:
    """Returns the command that trains. Installing comes first, or pip's memory would count as TRL's."""
    _run([X, "python", "-c", ""])
    return [X, "python", str(REPOSITORY / "benches/trl_peer.py")]


def ceiling_gflops() -> float:
    return float(subprocess.check_output([X, "python", str(REPOSITORY / "benches/ceiling.py")]))


def overrides(settings: Mapping[str, object]) -> list[str]:
    """Tidepool's `--set` arguments. Numbers, strings and lists are spelled in RON as they are in JSON."""
    pairs = [f"{path}={json.dumps(value, ensure_ascii=False)}" for path, value in settings.items()]
    return [argument for pair in pairs for argument in ("--set", pair)]


def train(command: list[str]) -> Run:
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        out = Path(scratch) / "run"
        peak_resident_bytes = _run([*command, "--out", str(out)])
        lines = (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
        model_digest = _digest(out / "model/model.safetensors")
    return Run([json.loads(line) for line in lines], peak_resident_bytes, model_digest)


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
