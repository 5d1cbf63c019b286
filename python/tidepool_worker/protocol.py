"""Answers requests until the other end closes."""

import base64
import dataclasses
import json
import math
import os
import socket
import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, BinaryIO, TypeAlias

# Whatever the user's code or data holds.
UserValue: TypeAlias = Any
MAX_DEPTH = 32
MAX_TRACEBACK_CHARACTERS = 8000
# Frames in these files come before the user's code starts.
OWN_FILES = (
    "<tidepool",
    "<frozen importlib",
    "contextlib.py",
    f"{os.sep}tidepool{os.sep}_",
    *(f"{os.sep}{package}{os.sep}" for package in ("asyncio", "concurrent", "importlib", "tidepool_worker")),
)


class MistakeError(Exception):
    """The user's code cannot work as it is written or configured, whatever its input."""


class Connection:
    """The socket that Tidepool calls one handler through.

    The first request makes the handler. Its `code`, if it has any, is what `open_code` makes of that argument.
    """

    def __init__(
        self, create: Callable[..., Any], open_code: Callable[..., object], requests: BinaryIO, replies: BinaryIO
    ) -> None:
        self.create = create
        self.open_code = open_code
        self.requests = requests
        self.replies = replies
        self.reply_lock = threading.Lock()
        self.handler: Any = None
        self.num_answered = 0
        # From the request `stream` on, the handler reads the socket itself.
        self.is_streaming = False
        self.send_result(0, None)

    def answer(self, line: bytes) -> None:
        self.num_answered += 1
        try:
            request = json.loads(line)
            with self.time_limit(request["timeout_s"]), forks_end_here():
                result = to_json(self._call(request["method"], request["arguments"]))
        except BaseException as error:
            self.send_error(self.num_answered, error)
        else:
            self.send_result(self.num_answered, result)

    def time_limit(self, seconds: float) -> AbstractContextManager[None]:
        """A worker process needs none, since Tidepool kills it."""
        return nullcontext()

    def send_result(self, number: int, result: object) -> None:
        self._send(number, {"result": result})

    def send_error(self, number: int, error: BaseException) -> None:
        if isinstance(error, MistakeError):
            self._send(number, {"mistake": str(error)})
        else:
            self._send(number, {"outage" if _is_outage(error) else "raised": describe(error)})

    def _call(self, method: str, arguments: dict[str, Any]) -> UserValue:
        if "row" in arguments:
            arguments["row"] = untagged(arguments["row"])
        if self.handler is None:
            if (location := arguments.pop("code", None)) is not None:
                arguments["code"] = self.open_code(**location)
            self.handler = self.create(**arguments)
        elif method == "stream":
            self.is_streaming = True
        else:
            return getattr(self.handler, method)(**arguments)
        return None

    def _send(self, number: int, reply: Mapping[str, object]) -> None:
        line = json.dumps([number, reply], ensure_ascii=False).encode(errors="replace") + b"\n"
        with self.reply_lock:
            self.replies.write(line)
            self.replies.flush()


def serve(create: Callable[..., Any], open_code: Callable[..., object], requests: BinaryIO, replies: BinaryIO) -> None:
    """All that a worker process does."""
    os.register_at_fork(after_in_child=lambda: _disconnect(requests, replies))
    connection = Connection(create, open_code, requests, replies)
    for line in requests:
        connection.answer(line)
        if connection.is_streaming:
            connection.handler.stream_in_worker(connection)
            return


@contextmanager
def forks_end_here() -> Iterator[None]:
    """A child that the enclosed code forks exits when it leaves that code, as it would at the end of a script."""
    parent = os.getpid()
    try:
        yield
    except BaseException as error:
        if os.getpid() != parent:
            _exit_child(error)
        raise
    if os.getpid() != parent:
        os._exit(0)


def _exit_child(error: BaseException) -> None:
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            print(describe(error), end="", file=sys.stderr)
    finally:
        os._exit(status)


def to_json(value: UserValue, depth: int = 0) -> object:
    """The value in JSON's types. Anything else, and a number that is not finite, becomes text."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if depth < MAX_DEPTH and isinstance(value, Mapping):
        return {str(key): to_json(item, depth + 1) for key, item in value.items()}
    if depth < MAX_DEPTH and isinstance(value, list | tuple | set | frozenset | deque):
        return [to_json(item, depth + 1) for item in value]
    return str(value)


def untagged(value: UserValue) -> UserValue:
    """A row's value, with the bytes, infinities and NaNs that its JSON carries as tagged objects."""
    if isinstance(value, list):
        return [untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["tidepool:bytes"]:
        return base64.b64decode(value["tidepool:bytes"])
    if list(value) == ["tidepool:float"]:
        return float(value["tidepool:float"])
    return {key: untagged(item) for key, item in value.items()}


def describe(error: BaseException) -> str:
    """The traceback from where the user's code starts."""
    frames = error.__traceback__
    while frames is not None and any(part in frames.tb_frame.f_code.co_filename for part in OWN_FILES):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))[-MAX_TRACEBACK_CHARACTERS:]


def _is_outage(error: BaseException) -> bool:
    """Whether the error, or one that led to it, says that a server could not be reached."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and len(chain) < MAX_DEPTH:
        chain.append(link)
        link = link.__cause__ or link.__context__
    # Other kinds of `ConnectionError`, such as a broken pipe, also come from a process that a completion has crashed.
    return any(
        type(one) is ConnectionError or isinstance(one, ConnectionRefusedError | socket.gaierror) for one in chain
    )


def _disconnect(*socket_files: BinaryIO) -> None:
    """Points the files at nothing, so that a forked child can neither use the socket nor hold it open."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for file in socket_files:
        os.dup2(nothing, file.fileno(), inheritable=False)
    os.close(nothing)
