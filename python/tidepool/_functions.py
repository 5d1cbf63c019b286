"""The caller's functions that a config names. They stay in this process, and the program asks for them by name."""

import hashlib
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from tidepool_worker.protocol import MistakeError


class CallerFunctions:
    """Stands where a worker process has the user's file."""

    name = "the Python program"

    def __init__(self) -> None:
        self.by_name: dict[str, Callable[..., Any]] = {}

    def add(self, function: Callable[..., Any]) -> str:
        """Returns the name under which a config finds `function`. Metrics and tools go by what follows any dot."""
        for name, known in self.by_name.items():
            if known is function:
                return name
        name = own_name(function)
        if name in self.by_name:
            name = f"{len(self.by_name) + 1}.{name}"
        self.by_name[name] = function
        return name

    def describe(self) -> dict[str, object]:
        sources = (_source(self.by_name[name]) for name in sorted(self.by_name))
        return {"checksum": hashlib.sha256("\0".join(sources).encode(errors="replace")).hexdigest()}

    def get(self, name: str) -> Callable[..., Any]:
        if name not in self.by_name:
            raise MistakeError(f"`{name}` is a function of the Python program that began the run; pass it again")
        return self.by_name[name]

    def has(self, name: str) -> bool:
        return name in self.by_name

    def own_callables(self) -> dict[str, Any]:
        return self.by_name


def own_name(function: Callable[..., Any]) -> str:
    return re.sub(r"\W", "", _definition(function).__name__) or "function"


def _definition(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function or class in which its code is written."""
    while isinstance(function, partial):
        function = function.func
    return function if hasattr(function, "__name__") else type(function)


def _source(function: Callable[..., Any]) -> str:
    """Its text, where Python has kept that. A lambda's would be that of the whole line, with any settings on it."""
    name = own_name(function)
    try:
        return name if name == "lambda" else inspect.getsource(_definition(function))
    except (OSError, TypeError):
        return name
