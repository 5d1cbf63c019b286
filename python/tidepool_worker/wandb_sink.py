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

    def is_offline(self, offline: bool) -> bool:
        """Whether no server is asked, by the config's `offline` or by the package's own settings."""
        return offline or self.wandb.setup().settings.mode in ("offline", "dryrun", "disabled")

    def open(self, offline: bool, **settings: object) -> int:
        """Returns the first step that the server lacks."""
        mode = {"mode": "offline"} if offline else {"resume": "allow"}
        self.run = self.wandb.init(**settings, **mode, settings=self.wandb.Settings(console="off", quiet=True))
        return int(self.run.step)

    def record(self, step: int, metrics: dict[str, Any], samples: list[dict[str, Any]]) -> None:
        if samples:
            metrics["samples"] = self.wandb.Table(list(COLUMNS), [[one[name] for name in COLUMNS] for one in samples])
        self.run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        self.run.finish()
