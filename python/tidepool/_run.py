"""A run folder."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tidepool._errors import InputError
from tidepool._functions import CallerFunctions


class Run:
    """The run in `folder`, whether it has ended or not. Each property reads the folder as it is now."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).absolute()
        # The functions that it was trained with, if that was in this process.
        self._functions = CallerFunctions()
        if not holds_run(self.folder):
            raise InputError(f"{self.folder} holds no run")

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each step, from step 0, which has the first evaluation."""
        return list(_read_lines(self.folder / "metrics.jsonl"))

    def rollouts(self, step: int | None = None) -> list[dict[str, Any]]:
        """The logged completions of one step, or of all. `log.rollouts` says which are logged."""
        return [line for line in _read_lines(self.folder / "rollouts.jsonl") if step in (None, line["step"])]

    @property
    def is_finished(self) -> bool:
        return (self.folder / "finished").exists()

    @property
    def model(self) -> Path | None:
        """The trained model, as transformers or PEFT loads it. It is there once the run has finished."""
        folder = self.folder / "model"
        return folder if folder.is_dir() else None


def holds_run(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("config.ron", "inputs.json"))


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    if path.exists():
        with path.open("rb") as file:
            # The last line may still be being written.
            yield from (json.loads(line) for line in file if line.endswith(b"\n"))
