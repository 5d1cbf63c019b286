"""Turns keywords into the program's `--set` arguments. The program checks them, as it does any others."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from tidepool._errors import InputError
from tidepool._functions import CallerFunctions, own_name
from tidepool._ron import to_ron
from tidepool._rows import store_rows
from tidepool._sections import Sections
from tidepool_worker.protocol import UserValue

# What a config has as the `module` of the caller's functions.
CALLER_MODULE = "<caller>"
# The arguments of a part that may also stand beside its `args`.
BESIDE_ARGS = ("function", "class", "tools", "kwargs")
DATA_LISTS = ("train", "eval", "expert")
# A dict with a `path` and none but these is a source. Any other is a row.
SOURCE_FIELDS = {
    *("path", "name", "weight", "skip", "take", "split", "subset", "revision", "encoding"),
    *("prompt_column", "answer_column", "system_prompt", "prompt_template"),
}
# Where TRL's keywords go.
TRL_KEYWORDS = {
    "model": 'policy={"model": ...}',
    "reward_funcs": "rewards=[...]",
    "train_dataset": 'data={"train": ...}',
    "eval_dataset": 'data={"eval": ...}',
}
PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


class Whole(dict[str, Any]):
    """A dict that replaces the config's, and is not laid over it."""


class Settings:
    """The keywords of one command, with their rows in files and their functions under names."""

    def __init__(self, keywords: Mapping[str, Any], functions: CallerFunctions) -> None:
        self.functions = functions
        self.sections = dict(keywords)
        self._refuse_trl_keywords()
        if isinstance(preset := self.sections.get("algorithm"), str):
            self.sections["algorithm"] = {"name": preset}
        self._move_tools()
        self._store_data()
        self._name_functions()

    def assignments(self) -> list[str]:
        # The program names the keyword that was meant, whatever an unknown one holds.
        sections = {name: value if name in Sections.__annotations__ else 0 for name, value in self.sections.items()}
        return [one for name, value in sections.items() for one in _assignments(name, value)]

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.sections.get(name)
        return value if isinstance(value, Mapping) else {}

    def _refuse_trl_keywords(self) -> None:
        if advice := [f"for `{name}`, write `{ours}`" for name, ours in TRL_KEYWORDS.items() if name in self.sections]:
            raise InputError(f"the keywords are a config's sections; {'; '.join(advice)}")

    def _move_tools(self) -> None:
        if tools := self.sections.pop("tools", None):
            environment = _as_part(self.sections.get("environment") or {}, "class")
            self.sections["environment"] = {**environment, "tools": [tools] if callable(tools) else tools}

    def _store_data(self) -> None:
        if "data" in self.sections and not isinstance(self.sections["data"], Mapping):
            raise InputError('`data` is a section, as in `data={"train": dataset}`')
        for name in self.section("data").keys() & DATA_LISTS:
            self.sections["data"] = {**self.section("data"), name: _sources(self.section("data")[name], name)}

    def _name_functions(self) -> None:
        if (rewards := self.sections.get("rewards")) is not None:
            listed = rewards if isinstance(rewards, list | tuple) else [rewards]
            self.sections["rewards"] = [self._part(one, "function", "rewards") for one in listed]
        for name, argument in [("environment", "class"), ("agent", "function")]:
            if name in self.sections:
                self.sections[name] = self._part(self.sections[name], argument, name)
        for name in self.section("algorithm").keys() & {"advantage", "policy_loss"}:
            part = self._part(self.section("algorithm")[name], "function", f"algorithm.{name}")
            self.sections["algorithm"] = {**self.section("algorithm"), name: part}

    def _part(self, value: UserValue, argument: str, setting: str) -> UserValue:
        """A part as a config has it. A function alone stands for its `argument`, and a string for its name."""
        if isinstance(value, str):
            return Whole(name=value)
        part = _as_part(value, argument)
        if not isinstance(part, dict) or not isinstance(part.get("args", {}), Mapping):
            return part
        args = {**part.get("args", {}), **{name: part[name] for name in BESIDE_ARGS if name in part}}
        others = {name: item for name, item in part.items() if name not in BESIDE_ARGS}
        if _has_functions(args):
            return {"name": "python", **others, "args": self._caller_args(args, setting)}
        return others | {"args": args} if args else others

    def _caller_args(self, args: dict[str, Any], setting: str) -> Whole:
        """The `args` of a part whose code is the caller's, with a name in place of each function."""
        if setting == "rewards" and "workers" in args:
            raise InputError("rewards: this program's functions run one at a time; for `workers`, name a `file`")
        named = Whole(args, module=CALLER_MODULE)
        for name in args.keys() & {"function", "class"}:
            named[name] = self._name_of(args[name], setting)
        if tools := _tools_of(args):
            named["tools"] = [self._name_of(tool, setting) for tool in tools]
            if len(set(map(own_name, tools))) < len(tools):
                raise InputError("two tools have one name, and the model calls them by name; rename one")
        return named

    def _name_of(self, function: UserValue, setting: str) -> str:
        if not callable(function):
            raise InputError(f"{setting} has both functions and the name {function!r}; give only one kind")
        return self.functions.add(function)


def _as_part(value: UserValue, argument: str) -> UserValue:
    if callable(value):
        return {argument: value}
    if isinstance(value, str):
        return {"name": value}
    return dict(value) if isinstance(value, Mapping) else value


def _tools_of(args: Mapping[str, Any]) -> list[UserValue]:
    return list(args["tools"]) if isinstance(args.get("tools"), list | tuple) else []


def _has_functions(args: Mapping[str, Any]) -> bool:
    return any(map(callable, [args.get("function"), args.get("class"), *_tools_of(args)]))


def _sources(value: UserValue, name: str) -> list[Any]:
    """The list of sources that `value` stands for: a path, rows, a source with options, or a list of those."""
    if value is None:
        return []
    if name == "train" and isinstance(value, list | tuple) and not value:
        raise InputError("data.train has no rows")
    is_list_of_sources = isinstance(value, list | tuple) and not any(map(_is_row, value))
    sources: list[Any] = []
    for index, source in enumerate(value if is_list_of_sources else [value]):
        options = dict(source) if _is_source_with_options(source) else {"path": source}
        if not isinstance(options["path"], str | os.PathLike):
            file_name = f"{name}_{index + 1}" if index else name
            options["path"] = store_rows(options["path"], file_name, f"data.{name}")
        sources.append(options)
    return sources


def _is_source_with_options(value: UserValue) -> bool:
    return isinstance(value, Mapping) and "path" in value and value.keys() <= SOURCE_FIELDS


def _is_row(value: UserValue) -> bool:
    return isinstance(value, Mapping) and not _is_source_with_options(value)


def _assignments(path: str, value: UserValue) -> Iterator[str]:
    """One for each innermost value, so that the config keeps whatever the keywords do not name."""
    is_section = isinstance(value, Mapping) and not isinstance(value, Whole)
    if is_section and not value:
        yield f"{path}?={{}}"
    elif is_section and all(isinstance(key, str) and PLAIN_KEY.fullmatch(key) for key in value):
        for key, item in value.items():
            yield from _assignments(f"{path}.{key}", item)
    else:
        yield f"{path}={to_ron(value, path)}"
