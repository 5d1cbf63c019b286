"""Plays many episodes at once, as tasks of one event loop. Tidepool begins and cancels them, and keeps their time."""

import asyncio
import json
import math
import os
import resource
import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from tidepool_worker.interrupts import TimeLimitError, interruptible_main_thread
from tidepool_worker.loop_watch import EPISODE, LoopWatch, StuckError
from tidepool_worker.protocol import Connection, MistakeError, UserValue, to_json, untagged
from tidepool_worker.user_code import LOOP

# One task may hold up the loop, and so every other episode, for this share of an episode's time limit.
STALL_SHARE = 0.1
WATCH_SECONDS = 0.05
# The number of replies that are about the loop itself. Episodes are numbered from 1.
ABOUT_LOOP = 0
CLOSING_SECONDS = 10
# Each episode has a connection or two, and the usual limit is 1,024.
WANTED_OPEN_FILES = 1 << 16


@dataclass
class Assignment:
    row: dict[str, Any]
    seed: int
    base_url: str
    api_key: str
    timeout_s: float


class EpisodeHost(ABC):
    """The base of each agent's handler."""

    def __init__(self) -> None:
        self.tasks: dict[int, asyncio.Task[None]] = {}
        self.stall_limit = math.inf
        self.has_ended = threading.Event()
        _allow_more_open_files()
        _keep_loopback_from_proxies()

    @abstractmethod
    async def play(self, assignment: Assignment) -> UserValue:
        """Gives the episode's reward, or a dict with its `reward` and anything else to log."""

    async def close(self) -> None:  # noqa: B027
        """Is called once no episode is left."""

    def stream_in_worker(self, connection: Connection) -> None:
        """Takes messages, with the loop on the main thread, until Tidepool closes the socket."""
        threading.Thread(target=self.stream, args=[connection], daemon=True).start()
        with interruptible_main_thread():
            run_loop(until=self.has_ended)

    def stream(self, connection: Connection) -> None:
        """Takes messages until Tidepool closes the socket. Another thread runs the loop."""
        threading.Thread(target=self._watch_loop, args=[LoopWatch(), connection], daemon=True).start()
        try:
            with suppress(OSError):
                for line in connection.requests:
                    message = json.loads(line)
                    if "begin" in message:
                        self.stall_limit = STALL_SHARE * message["begin"]["timeout_s"]
                    LOOP.call_soon_threadsafe(self._take, message, connection)
            with suppress(Exception):
                asyncio.run_coroutine_threadsafe(self._end_all(), LOOP).result(CLOSING_SECONDS)
        finally:
            self.has_ended.set()

    def _take(self, message: dict[str, Any], connection: Connection) -> None:
        if "begin" in message:
            fields = untagged(message["begin"])
            number = fields.pop("number")
            context = copy_context()
            context.run(EPISODE.set, number)
            playing = self._play_and_report(number, Assignment(**fields), connection)
            self.tasks[number] = context.run(LOOP.create_task, playing)
        elif task := self.tasks.pop(message["cancel"], None):
            task.cancel()

    async def _play_and_report(self, number: int, assignment: Assignment, connection: Connection) -> None:
        outcome: dict[str, Any] | BaseException
        try:
            outcome = _as_outcome(await self.play(assignment))
        except TimeLimitError as error:
            message = (
                f"it held up the event loop for {self.stall_limit:g} s, which is a tenth of `agent.timeout_s`; "
                "await what is slow, or make the agent a plain function"
            )
            outcome = RuntimeError(message).with_traceback(error.__traceback__)
        except BaseException as error:
            outcome = error
        is_cancelled = self.tasks.pop(number, None) is None
        if is_cancelled:
            return
        with suppress(OSError, ValueError):
            if isinstance(outcome, BaseException):
                connection.send_error(number, outcome)
            else:
                connection.send_result(number, outcome)

    async def _end_all(self) -> None:
        tasks = list(self.tasks.values())
        self.tasks.clear()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.close()

    def _watch_loop(self, watch: LoopWatch, connection: Connection) -> None:
        """Tells Tidepool which episode has the loop, so that no other is charged for that time."""
        with suppress(OSError, ValueError):
            try:
                while not self.has_ended.wait(WATCH_SECONDS):
                    connection.send_result(ABOUT_LOOP, watch.look(self.stall_limit))
            except StuckError:
                message = (
                    "it has blocked the event loop, and cannot be interrupted; "
                    "await what is slow, or make the agent a plain function"
                )
                connection.send_error(ABOUT_LOOP, MistakeError(message))


def run_loop(until: threading.Event) -> None:
    """Runs the loop in this thread. It goes on after a task that calls `sys.exit`, which asyncio would not."""

    async def wait() -> None:
        while not until.is_set():
            await asyncio.sleep(WATCH_SECONDS)

    asyncio.set_event_loop(LOOP)
    waiting = LOOP.create_task(wait())
    while not waiting.done():
        with suppress(SystemExit, TimeLimitError):
            LOOP.run_until_complete(waiting)


def _as_outcome(result: UserValue) -> dict[str, Any]:
    attributes = {}
    if isinstance(result, Mapping):
        if "reward" not in result:
            raise TypeError(f"it returned a dict with no `reward`, only: {', '.join(map(str, result))}")
        attributes = {key: value for key, value in result.items() if key != "reward"}
        result = result["reward"]
    if result is not None and not hasattr(result, "__float__"):
        raise TypeError(f"it returned {result!r:.80}; it must return its reward, as a number")
    if result is not None and not math.isfinite(result):
        raise ValueError(f"its reward is {result}, which is not a finite number")
    return {"reward": None if result is None else float(result), "attributes": to_json(attributes)}


def _allow_more_open_files() -> None:
    current, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(current, min(WANTED_OPEN_FILES, most)), most))


def _keep_loopback_from_proxies() -> None:
    """An HTTP client would otherwise send its calls, and their key, to any proxy that the environment names."""
    if not any(name.lower() in ("http_proxy", "all_proxy") for name in os.environ):
        return
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if exempt != "*" and "127.0.0.1" not in exempt.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},127.0.0.1"
