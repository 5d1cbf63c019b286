"""A progress bar in a notebook. In a terminal the program draws its own."""

import html
import sys
from collections.abc import Mapping
from typing import Any

SHOWN_METRICS = {"train/reward": "reward", "train/loss": "loss", "eval/reward": "held-out reward"}


class NotebookProgress:
    """Shows nothing outside a notebook."""

    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        self.latest: dict[str, float] = {}
        self.handle: Any = None
        shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
        if hasattr(shell, "kernel"):
            from IPython.display import display

            self.handle = display(self._bundle(0), raw=True, display_id=True)

    def show(self, step: int, metrics: Mapping[str, float | None]) -> None:
        self.latest |= {name: value for key, name in SHOWN_METRICS.items() if (value := metrics.get(key)) is not None}
        if self.handle is not None:
            self.handle.update(self._bundle(step), raw=True)

    def _bundle(self, step: int) -> dict[str, str]:
        figures = (f"{name} {value:.3f}" for name, value in self.latest.items())
        text = ", ".join([f"step {step} of {self.last_step}", *figures])
        bar = f'<progress value="{step}" max="{max(self.last_step, 1)}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}
