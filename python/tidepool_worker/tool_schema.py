"""Describes a function to the model, from its type hints and a docstring in Google's style.

The schema equals that of transformers' `get_json_schema`, key order included, because models are trained on that text.
Where transformers refuses a function, for a missing description or an unknown type, that detail is left out.
"""

import enum
import inspect
import json
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from tidepool_worker.protocol import UserValue
from tidepool_worker.user_code import named_parameters

Schema = dict[str, Any]

SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", types.NoneType: "null"}
CONTAINERS: dict[type, str] = {list: "array", tuple: "array", dict: "object"}
# By name, so that these libraries need not be installed.
MEDIA = {"PIL.Image.Image": "image", "torch.Tensor": "audio"}
ARGUMENT_START = re.compile(r"(?P<indent>[ \t]*)(?P<name>\w+)(?:[ \t]*\(.*?\))?:(?P<text>.*)")
CHOICES = re.compile(r"\(choices:(?P<list>.*)\)$", re.IGNORECASE)


def tool_schema(name: str, function: Callable[..., object]) -> Schema:
    docstring = inspect.getdoc(function) or ""
    hints = typing.get_type_hints(function)
    summary = re.split("Args:|Returns:|Raises:", docstring)[0].strip()
    described = {"name": name, "description": summary, "parameters": _parameters(function, hints, docstring)}
    if "return" in hints:
        converter = HintConverter()
        returned = converter.convert(hints["return"])
        if (text := _section(docstring, "Returns", until="Raises:")) is not None:
            returned["description"] = text.strip()
        if not converter.met_unknown_type:
            described["return"] = returned
    return {"type": "function", "function": described}


def _parameters(function: Callable[..., object], hints: dict[str, Any], docstring: str) -> Schema:
    parameters = named_parameters(function)
    descriptions = _argument_descriptions(docstring)
    properties = {name: HintConverter().convert(hints.get(name, Any)) for name in parameters}
    for name in properties.keys() & descriptions.keys():
        properties[name] |= _description_and_choices(descriptions[name])
    schema = {"type": "object", "properties": properties}
    required = [name for name, parameter in parameters.items() if parameter.default is parameter.empty]
    return schema | {"required": required} if required else schema


def _section(docstring: str, heading: str, until: str) -> str | None:
    """The text from the line after a heading up to the pattern `until`."""
    start = re.search(rf"^\s*{heading}:[ \t]*\n", docstring, re.MULTILINE)
    return re.split(until, docstring[start.end() :])[0] if start else None


def _argument_descriptions(docstring: str) -> dict[str, str]:
    """The text of each `name: text` under `Args:`, on one line."""
    lines_by_name: dict[str, list[str]] = {}
    current = None
    for line in (_section(docstring, "Args", until="Returns:|Raises:") or "").split("\n"):
        is_indented_further = current and line.startswith((current["indent"] + " ", current["indent"] + "\t"))
        if not is_indented_further and (start := ARGUMENT_START.match(line)):
            current = start
            lines_by_name[current["name"]] = [current["text"]]
        elif current:
            lines_by_name[current["name"]].append(line)
    return {name: " ".join(filter(None, map(str.strip, lines))) for name, lines in lines_by_name.items()}


def _description_and_choices(text: str) -> Schema:
    """A description may end in the values that are allowed, as in `(choices: ["tea", "coffee"])`."""
    found = CHOICES.search(text)
    try:
        choices = found and json.loads(found["list"])
    except ValueError:
        choices = None
    if not found or not isinstance(choices, list):
        return {"description": text}
    values = [choice.strip() if isinstance(choice, str) else choice for choice in choices]
    return {"enum": values, "description": text[: found.start()].strip()}


class HintConverter:
    """Turns type hints into JSON Schema. A type that has no schema gets the empty one, which allows any value."""

    def __init__(self) -> None:
        self.met_unknown_type = False

    def convert(self, hint: UserValue) -> Schema:
        origin: UserValue = typing.get_origin(hint) or hint
        arguments = typing.get_args(hint)
        if hint is Any:
            return {}
        if origin is typing.Literal:
            return self._one_of(list(arguments))
        if isinstance(hint, enum.EnumMeta):
            members: list[enum.Enum] = list(hint)
            return self._one_of([member.value for member in members])
        if origin in (typing.Union, types.UnionType):
            return self._union(arguments)
        if origin in CONTAINERS:
            return self._container(origin, arguments)
        class_name = f"{getattr(hint, '__module__', '')}.{getattr(hint, '__name__', '')}"
        name = SCALARS.get(hint) or MEDIA.get(class_name)
        return {"type": name} if name else self._unknown()

    def _container(self, origin: type, arguments: tuple[Any, ...]) -> Schema:
        schema: Schema = {"type": CONTAINERS[origin]}
        if origin is list and arguments:
            schema["items"] = self.convert(arguments[0])
        elif origin is dict and len(arguments) == 2:
            schema["additionalProperties"] = self.convert(arguments[1])
        elif origin is tuple and (len(arguments) == 1 or ... in arguments):
            return self._unknown()
        elif origin is tuple and arguments:
            schema["prefixItems"] = [self.convert(item) for item in arguments]
        return schema

    def _union(self, members: tuple[Any, ...]) -> Schema:
        options = [self.convert(member) for member in members if member is not types.NoneType]
        if len(options) == 1:
            schema = options[0]
        elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
            schema = _of_types(sorted(option["type"] for option in options))
        else:
            schema = {"anyOf": options}
        return schema | {"nullable": True} if types.NoneType in members else schema

    def _one_of(self, values: list[Any]) -> Schema:
        if not values or any(type(value) not in SCALARS for value in values):
            return self._unknown()
        return _of_types([SCALARS[type(value)] for value in values]) | {"enum": values}

    def _unknown(self) -> Schema:
        self.met_unknown_type = True
        return {}


def _of_types(names: list[str]) -> Schema:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct[0] if len(distinct) == 1 else distinct}
