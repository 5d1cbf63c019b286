"""Logs a run to Weights & Biases."""

import sys
from typing import Any

from tidepool_worker.protocol import MistakeError

COLUMNS = ("prompt", "completion", "reward")


class Handler:
    def __init__(self) -> None:
        try:
            import wandb
        except ImportError as error:
            raise MistakeError(f"{sys.executable} cannot import wandb ({error}); run `pip install wandb`") from None
        self.wandb = wandb
        self.run: Any = None
        self.first_step = 0

    def open(self, offline: bool, **settings: object) -> None:
        mode = {"mode": "offline"} if offline else {"resume": "allow"}
        self.run = self.wandb.init(**settings, **mode, settings=self.wandb.Settings(console="off", quiet=True))
        self.first_step = self.run.step

    def record(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        # A resumed run repeats the steps after its checkpoint, and the server has those already.
        if step < self.first_step:
            return
        if samples:
            metrics["samples"] = self.wandb.Table(list(COLUMNS), [[one[name] for name in COLUMNS] for one in samples])
        self.run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        self.run.finish()
