"""What advantage functions and losses share: tensors that travel as bytes, and parameters that name columns."""

import base64
import inspect
import sys
from typing import Any

from tidepool_worker.protocol import MistakeError, UserValue
from tidepool_worker.user_code import Code, accepted, named_parameters, require_arguments

try:
    import torch
except ImportError as error:
    sys.exit(f"{sys.executable} cannot import torch ({error}); name a Python that can in TIDEPOOL_PYTHON")

BOOLEAN_COLUMNS = ("mask", "is_expert", "is_truncated")
INTEGER_COLUMNS = ("groups", "episodes", "turns")


class ColumnFunction:
    """The base of both handlers. `extras` are the parameters that are not columns."""

    def __init__(self, code: Code, name: str, kwargs: dict[str, Any], extras: tuple[str, ...]) -> None:
        self.code = code
        self.name = name
        self.function = code.get(name)
        self.kwargs = kwargs
        self.extras = extras

    def describe(self, offered: list[str]) -> dict[str, object]:
        if hidden := self.kwargs.keys() & {*offered, *self.extras}:
            raise MistakeError(f"the run gives `{min(hidden)}` itself; remove it from `kwargs`")
        require_arguments(self.function, dict.fromkeys([*offered, *self.extras, *self.kwargs]), self.kwargs)
        parameters = inspect.signature(self.function).parameters.values()
        if any(one.kind is one.VAR_KEYWORD for one in parameters) and not self.kwargs:
            raise MistakeError(
                f"`{self.name}` takes any keyword, but a column is computed only if a parameter names it; "
                f"list those that it needs, of {', '.join(offered)}"
            )
        columns = [name for name in offered if name in named_parameters(self.function)]
        if not columns:
            raise MistakeError(f"`{self.name}` names no column among its parameters; there are {', '.join(offered)}")
        return self.code.describe() | {"name": self.name, "columns": columns}

    def call(self, arguments: dict[str, Any]) -> UserValue:
        return self.function(**accepted(self.function, arguments), **self.kwargs)


def decode(name: str, numbers: str) -> torch.Tensor:
    """The flat tensor of the column `name`."""
    values = torch.frombuffer(bytearray(base64.b64decode(numbers)), dtype=torch.float64)
    return values.bool() if name in BOOLEAN_COLUMNS else values.long() if name in INTEGER_COLUMNS else values


def encode(values: torch.Tensor) -> str:
    # A tensor gives its bytes only through NumPy, which may not be installed.
    buffer = bytearray(values.numel() * torch.float64.itemsize)
    torch.frombuffer(buffer, dtype=torch.float64).copy_(values.detach().flatten())
    return base64.b64encode(buffer).decode()


def describe_shape(value: UserValue) -> str:
    return f"a tensor of shape {list(value.shape)}" if isinstance(value, torch.Tensor) else type(value).__name__
