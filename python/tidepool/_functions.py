"""The caller's functions that a config names. They stay in this process, and the program asks for them by name."""

import hashlib
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import CodeType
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
        sources = (_source(function) + _bound_numbers(function) for _, function in sorted(self.by_name.items()))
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
    """Its text, or else its compiled code. A lambda's text would be the whole line, with any settings on it."""
    definition = _definition(function)
    if own_name(function) != "lambda":
        with suppress(OSError, TypeError):
            return inspect.getsource(definition)
    members = vars(definition).values() if isinstance(definition, type) else [definition]
    return "".join(_compiled(member.__code__) for member in members if hasattr(member, "__code__"))


def _compiled(code: CodeType) -> str:
    """What `code` does, without its line numbers."""
    nested = [_compiled(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    plain = [constant for constant in code.co_consts if isinstance(constant, str | int | float)]
    return repr((code.co_code, code.co_names, plain, nested))


def _bound_numbers(function: Callable[..., Any]) -> str:
    """The numbers that `partial` has given it. Text is left out, since it may be a key, which is allowed to change."""
    if not isinstance(function, partial):
        return ""
    bound = [*enumerate(function.args), *sorted(function.keywords.items())]
    return repr([(name, value) for name, value in bound if isinstance(value, int | float)])
