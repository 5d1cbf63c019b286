"""Watches the event loop that all episodes share, so that one which blocks it costs the others nothing."""

import asyncio
import threading
import time
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

from tidepool_worker.interrupts import interrupt
from tidepool_worker.protocol import UserValue
from tidepool_worker.user_code import LOOP

# How long a task may take to act on an interruption.
GRACE_SECONDS = 5

# The number of the episode whose code is running. The tasks that it starts inherit it.
EPISODE: ContextVar[int | None] = ContextVar("episode", default=None)

_episodes_of_tasks: WeakKeyDictionary[asyncio.Task[Any], int | None] = WeakKeyDictionary()


class StuckError(Exception):
    """A task holds the loop, and cannot be interrupted."""


class LoopWatch:
    """Is asked many times a second, from another thread than the loop's."""

    def __init__(self) -> None:
        LOOP.set_task_factory(_create_task)
        self.loop_thread: threading.Thread | None = None
        self.has_turned = threading.Event()
        LOOP.call_soon_threadsafe(self._note_turn)
        # The task that had the loop at the last look, and since when it has not given way.
        self.holder: asyncio.Task[Any] | None = None
        self.held_since = 0.0
        self.has_interrupted = False

    def look(self, stall_limit: float) -> dict[str, object]:
        """Says what the loop is doing. A task that has held it for `stall_limit` seconds is interrupted."""
        task = asyncio.current_task(LOOP)
        if self.has_turned.is_set() or task is None or task is not self.holder:
            self.holder = task
            self.held_since = time.monotonic()
            self.has_interrupted = False
        elif time.monotonic() - self.held_since > (GRACE_SECONDS if self.has_interrupted else stall_limit):
            self._interrupt()
        if self.has_turned.is_set():
            self.has_turned.clear()
            LOOP.call_soon_threadsafe(self._note_turn)
        return {"is_busy": task is not None, "episode": None if task is None else _episodes_of_tasks.get(task)}

    def _note_turn(self) -> None:
        self.loop_thread = threading.current_thread()
        self.has_turned.set()

    def _interrupt(self) -> None:
        if self.has_interrupted:
            raise StuckError
        if self.loop_thread:
            interrupt(self.loop_thread)
        self.has_interrupted = True
        self.held_since = time.monotonic()


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: UserValue, /, **options: UserValue) -> asyncio.Task[Any]:
    """Before Python 3.12, another thread cannot ask a task for its context."""
    task = asyncio.Task(coroutine, loop=loop, **options)
    _episodes_of_tasks[task] = EPISODE.get()
    return task
