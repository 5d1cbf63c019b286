"""Stands in for the `wandb` package and its server, which keeps each run in `server/<id>.jsonl`."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Settings = dict


def Table(columns: list[str], rows: list[list[Any]]) -> list[list[Any]]:  # noqa: N802
    return [columns, *rows]


def setup() -> SimpleNamespace:
    return SimpleNamespace(settings=SimpleNamespace(mode="online"))


class Run:
    """As on the real server, a step that is not past the last one is dropped."""

    def __init__(self, id: str, config: object, **_: object) -> None:
        self.history = Path("server", f"{id}.jsonl")
        self.history.parent.mkdir(exist_ok=True)
        self.history.touch()
        self.history.with_suffix(".config").write_text(json.dumps(config))
        lines = self.history.read_text().splitlines()
        self.step: int = json.loads(lines[-1])["step"] + 1 if lines else 0

    def log(self, metrics: dict[str, Any], step: int, commit: bool) -> None:
        if commit and step >= self.step:
            self.step = step + 1
            with self.history.open("a") as file:
                file.write(json.dumps({"step": step} | metrics) + "\n")

    def finish(self) -> None:
        pass


init = Run
