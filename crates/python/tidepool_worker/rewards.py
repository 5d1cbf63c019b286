"""Calls a reward function as TRL or verl would."""

import asyncio
import inspect
import math
import re
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tidepool_worker.protocol import MistakeError, UserValue
from tidepool_worker.user_code import UserCode, accepted, finish, named_parameters, require_arguments, with_folded_names

SIGNATURES = (
    "TRL's `f(prompts, completions, **kwargs)` or verl's `f(data_source, solution_str, ground_truth, extra_info)`"
)
ANSWER_NAMES = ("answer", "solution", "ground_truth")
Mark = dict[str, Any]


class Handler:
    def __init__(self, code: dict[str, Any], function: str | None, kwargs: dict[str, Any], as_messages: bool) -> None:
        self.code, self.kwargs, self.as_messages = UserCode(**code), kwargs, as_messages
        self.function = self.code.get(function or self._only_reward())
        self.style = _style_of(self.function)
        if self.style is None and accepted(self.function, {"completions": None}):
            self.style = "trl"
        if self.style is None:
            raise MistakeError(
                f"`{function}` has the parameters {inspect.signature(self.function)}; it needs those of {SIGNATURES}"
            )
        if as_messages and self.style == "verl":
            raise MistakeError("`as_messages` applies only to a function with TRL's signature; remove it")

    def describe(self, row: dict[str, Any]) -> dict[str, object]:
        """Checks that rows like this one have all that the function needs."""
        completion: dict[str, Any] = {"text": "", "ids": [], "episode": None}
        offered = (
            self._for_verl(row, completion) if self.style == "verl" else self._for_trl(row, [completion], {}, [{}])
        )
        require_arguments(self.function, offered | {"environments": None}, self.kwargs)
        if row["answer"] is None and (wanted := set(ANSWER_NAMES) & named_parameters(self.function).keys()):
            print(f"`{min(wanted)}` will be None, since the data has no answer; see `data.answer_column`")
        takes_groups = self.style == "trl" or inspect.iscoroutinefunction(self.function)
        return self.code.describe() | {"takes_groups": takes_groups, "sees_groups": self.style == "trl"}

    def score(self, row: dict[str, Any], completions: list[dict[str, Any]], progress: dict[str, int]) -> list[Mark]:
        if self.style == "verl":
            results = [self.function(**accepted(self.function, self._for_verl(row, one))) for one in completions]
            if inspect.isawaitable(results[0]):
                results = finish(asyncio.gather(*results, return_exceptions=True))
            return [_verl_mark(result) for result in results]
        extras: list[dict[str, Any]] = [{} for _ in completions]
        results = finish(self.function(**accepted(self.function, self._for_trl(row, completions, progress, extras))))
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple):
            raise MistakeError(
                f"it returned {type(results).__name__}; it must return a list with a score for each completion"
            )
        if len(results) != len(completions):
            raise MistakeError(
                f"it gave {len(results)} scores for {len(completions)} completions; it must give one for each"
            )
        return [_mark(result, extra) for result, extra in zip(results, extras, strict=True)]

    def _only_reward(self) -> str:
        names = [name for name, one in self.code.own_callables().items() if _style_of(one)]
        if "compute_score" in vars(self.code.module):
            return "compute_score"
        if not names:
            raise MistakeError(f"{self.code.name} defines no function like {SIGNATURES}")
        if len(names) > 1:
            raise MistakeError(f"{self.code.name} has several rewards; set `function` to one of: {', '.join(names)}")
        return names[0]

    def _for_verl(self, row: dict[str, Any], completion: dict[str, Any]) -> dict[str, Any]:
        columns, episode = with_folded_names(row["columns"]), completion["episode"]
        stored = columns.get("extra_info")
        others = {name: value for name, value in columns.items() if name.lower() not in ("prompt", "extra_info")}
        return {name: columns[name] for name in named_parameters(self.function) if name in columns} | {
            "data_source": columns.get("data_source") or row["source"],
            "solution_str": episode["text"] if episode else completion["text"],
            "ground_truth": _ground_truth(row, columns),
            "extra_info": others | (stored or {}) if isinstance(stored, dict | None) else stored,
            **self.kwargs,
        }

    def _for_trl(
        self,
        row: dict[str, Any],
        completions: list[dict[str, Any]],
        progress: dict[str, int],
        extras: list[dict[str, Any]],
    ) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra[column] = value

        columns, episodes = with_folded_names(row["columns"]), [one["episode"] for one in completions if one["episode"]]
        for name in set(ANSWER_NAMES) & named_parameters(self.function).keys():
            columns.setdefault(name, _ground_truth(row, columns))
        # A column of integers with a gap in it is saved as floats.
        columns |= {name: row["answer"] for name in ANSWER_NAMES if name in columns and columns[name] == row["answer"]}
        offered = {name: [value] * len(completions) for name, value in columns.items() if name.lower() != "prompt"}
        prompt, texts = row["prompt"], [one["text"] for one in completions]
        if self.as_messages or row["is_conversation"] or episodes:
            prompt = row["messages"]
            texts = [one["messages"] for one in episodes] or [
                [{"role": "assistant", "content": text}] for text in texts
            ]
        if episodes:
            offered["environments"] = [SimpleNamespace(**one["attributes"]) for one in episodes]
        return {
            **offered,
            "prompts": [prompt] * len(completions),
            "completions": texts,
            "completion_ids": [one["ids"] for one in completions],
            "trainer_state": SimpleNamespace(**progress),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(completions)),
            **self.kwargs,
        }


def _style_of(function: UserValue) -> str | None:
    try:
        names = named_parameters(function).keys()
    except ValueError:
        return None
    if "solution_str" in names:
        return "verl"
    return "trl" if names & {"completions", "completion_ids", "prompts", "environments"} else None


def _ground_truth(row: dict[str, Any], columns: dict[str, Any]) -> UserValue:
    """As stored, but of a worked answer in GSM8K's style only the result."""
    answer = row["answer"]
    result = isinstance(answer, str) and "reward_model" not in columns and re.search(r"####(.*)\s*\Z", answer)
    return re.sub(r"(?<=\d),(?=\d{3}\b)", "", result[1].strip()) if result else answer


def _verl_mark(result: UserValue) -> Mark:
    if isinstance(result, BaseException):
        raise result
    if not isinstance(result, Mapping):
        return _mark(result, {})
    if "score" not in result:
        raise MistakeError(f"it returned a dict with no `score`, only: {', '.join(map(str, result))}")
    return _mark(result["score"], {key: value for key, value in result.items() if key != "score"})


def _mark(score: UserValue, extras: dict[str, Any]) -> Mark:
    if score is None:
        return {"extras": extras}
    if not hasattr(score, "__float__") or not math.isfinite(score):
        return {"failure": f"it returned {score!r:.80}, which is not a finite number", "extras": extras}
    return {"value": float(score), "extras": extras}
