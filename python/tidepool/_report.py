"""What the program asks of its caller about the command itself, and what it reports."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tidepool._progress import NotebookProgress
from tidepool_worker.protocol import UserValue
from tidepool_worker.user_code import finish

# It gets a step's metrics, with its number under "step". If it returns True, that step is the last.
Callback: TypeAlias = Callable[[dict[str, Any]], object]


class CommandReport:
    """The handler that every rank of the program connects to."""

    def __init__(self, arguments: list[str], callbacks: Sequence[Callback] = ()) -> None:
        self.command_line = arguments
        self.callbacks = callbacks
        self.folder: Path | None = None
        self.errors: list[str] = []
        self.progress: NotebookProgress | None = None
        self.latest_step: int | None = None
        self.ends_run = False

    def arguments(self) -> list[str]:
        return self.command_line

    def started(self, folder: str, last_step: int) -> None:
        if self.folder is None:
            self.folder = Path(folder)
            self.progress = NotebookProgress(last_step)

    def step(self, number: int, metrics: dict[str, float | None]) -> dict[str, bool]:
        """The callbacks see each step once, and all ranks get their answer."""
        if number != self.latest_step:
            self.latest_step = number
            if self.progress:
                self.progress.show(number, metrics)
            results = [finish(callback({"step": number, **metrics})) for callback in self.callbacks]
            self.ends_run = any(map(_is_true, results))
        return {"ends_run": self.ends_run}

    def failed(self, message: str) -> None:
        self.errors.append(message)


def _is_true(result: UserValue) -> bool:
    """Only True counts, also NumPy's and torch's. A lambda that logs may return anything by chance."""
    is_scalar_array = getattr(result, "ndim", None) == 0
    return (result.item() if is_scalar_array else result) is True
