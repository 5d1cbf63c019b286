"""An agent that is a function of the user's: `agent(row, base_url, api_key)`, plain or async."""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from tidepool_worker.episode_host import Assignment, EpisodeHost
from tidepool_worker.interrupts import TimeLimitError, interrupt
from tidepool_worker.protocol import MistakeError, UserValue, forks_end_here
from tidepool_worker.user_code import Code, awaited, named_parameters

# An async episode costs little while it waits. A plain one holds a thread.
ASYNC_CONCURRENCY = 4096
THREAD_CONCURRENCY = 256


class Handler(EpisodeHost):
    def __init__(self, code: Code, function: str, kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.code = code
        self.function = code.get(function)
        self.kwargs = kwargs
        self.takes_seed = "seed" in named_parameters(self.function) and "seed" not in kwargs
        self.is_async = any(map(inspect.iscoroutinefunction, (self.function, type(self.function).__call__)))
        try:
            inspect.signature(self.function).bind({}, "", "", **self._keywords(seed=0))
        except TypeError as error:
            raise MistakeError(
                f"`{function}` cannot be called as `{function}(row, base_url, api_key)` with its `kwargs`: {error}"
            ) from None

    def describe(self) -> dict[str, object]:
        return self.code.describe() | {"concurrency": ASYNC_CONCURRENCY if self.is_async else THREAD_CONCURRENCY}

    async def play(self, assignment: Assignment) -> UserValue:
        arguments = (assignment.row, assignment.base_url, assignment.api_key)
        call = partial(self.function, *arguments, **self._keywords(assignment.seed))
        result = call() if self.is_async else await _in_own_thread(call)
        return await awaited(result) if inspect.isawaitable(result) else result

    def _keywords(self, seed: int) -> dict[str, Any]:
        return self.kwargs | ({"seed": seed} if self.takes_seed else {})


async def _in_own_thread(call: Callable[[], UserValue]) -> UserValue:
    """A thread from a pool would be lost to other episodes if this one hung."""
    future: Future[UserValue] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        with suppress(TimeLimitError):
            try:
                with forks_end_here():
                    result = call()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    thread = threading.Thread(target=run, name="episode", daemon=True)
    thread.start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        interrupt(thread)
        raise
