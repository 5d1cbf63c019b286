"""Answers requests until the other end closes."""

import base64
import dataclasses
import json
import math
import os
import socket
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, TypeAlias

# Whatever the user's code or data holds.
UserValue: TypeAlias = Any
MAX_DEPTH = 32
MAX_TRACEBACK_CHARACTERS = 8000
WORKER_PID = os.getpid()


class MistakeError(Exception):
    """The user's code cannot work as it is written or configured, whatever its input."""


def serve(create: Callable[..., object], requests: BinaryIO, replies: BinaryIO) -> None:
    os.register_at_fork(after_in_child=lambda: _disconnect(requests, replies))
    handler = None
    _send(replies, 0, {"result": None})
    for call_id, line in enumerate(requests, start=1):
        try:
            request, result = json.loads(line), None
            if "row" in request["arguments"]:
                request["arguments"]["row"] = _untagged(request["arguments"]["row"])
            with forks_end_here():
                if handler is None:
                    handler = create(**request["arguments"])
                else:
                    result = getattr(handler, request["method"])(**request["arguments"])
            reply = {"result": to_json(result)}
        except MistakeError as error:
            reply = {"mistake": str(error)}
        except BaseException as error:
            reply = {"outage" if _is_outage(error) else "raised": _describe(error)}
        _send(replies, call_id, reply)


@contextmanager
def forks_end_here() -> Iterator[None]:
    """A child that the enclosed code forks exits when it leaves that code, as it would at the end of a script."""
    try:
        yield
    except BaseException as error:
        if os.getpid() != WORKER_PID:
            _exit_child(error)
        raise
    if os.getpid() != WORKER_PID:
        os._exit(0)


def _exit_child(error: BaseException) -> None:
    status = 1
    try:
        if isinstance(error, SystemExit) and isinstance(error.code, int | None):
            status = (error.code or 0) & 0xFF
        else:
            print(_describe(error), end="", file=sys.stderr)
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


def _untagged(value: UserValue) -> UserValue:
    """A row's value, with the bytes, infinities and NaNs that its JSON carries as tagged objects."""
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["tidepool:bytes"]:
        return base64.b64decode(value["tidepool:bytes"])
    if list(value) == ["tidepool:float"]:
        return float(value["tidepool:float"])
    return {key: _untagged(item) for key, item in value.items()}


def _send(replies: BinaryIO, call_id: int, reply: Mapping[str, object]) -> None:
    replies.write(json.dumps([call_id, reply], ensure_ascii=False).encode(errors="replace") + b"\n")
    replies.flush()


def _describe(error: BaseException) -> str:
    """The traceback from where the user's code starts."""
    frames = error.__traceback__
    ours = ("<tidepool", "<frozen importlib", f"{os.sep}asyncio{os.sep}", f"{os.sep}importlib{os.sep}", "contextlib.py")
    while frames is not None and any(part in frames.tb_frame.f_code.co_filename for part in ours):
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
