"""Calls the reward functions of one file or module, as TRL or verl would."""

import asyncio
import inspect
import json
import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, Literal

from tidepool_worker.lenient import KeyTree
from tidepool_worker.protocol import MistakeError, UserValue, forks_end_here
from tidepool_worker.reward_arguments import ANSWER_NAMES, columns_for_trl, for_verl, for_verl_batch, rollouts_for_trl
from tidepool_worker.user_code import Code, accepted, awaited, finish, named_parameters, require_arguments

SIGNATURES = (
    "TRL's `f(prompts, completions, **kwargs)` or verl's `f(data_source, solution_str, ground_truth, extra_info)`"
)
Mark = dict[str, Any]
Style = Literal["trl", "verl", "verl_batch"]


class Handler:
    """`select` says which reward the calls that follow it are for."""

    selected: "Reward"

    def __init__(self, code: Code) -> None:
        self.code = code
        self.rewards: dict[str, Reward] = {}

    def describe(self, row: dict[str, Any]) -> dict[str, object]:
        return self.code.describe()

    def select(self, function: str | None, kwargs: dict[str, Any], as_messages: bool) -> None:
        key = json.dumps([function, kwargs, as_messages])
        if key not in self.rewards:
            name = function or _only_reward(self.code)
            self.rewards[key] = Reward(name, self.code.get(name), kwargs, as_messages)
        self.selected = self.rewards[key]

    def check(self, row: dict[str, Any], keys: KeyTree) -> dict[str, bool]:
        return self.selected.check(row, keys)

    def score(
        self, row: dict[str, Any], keys: KeyTree, completions: list[dict[str, Any]], progress: dict[str, float]
    ) -> list[Mark]:
        return self.selected.score(row, keys, completions, progress)


class Reward:
    """One entry of the config's `rewards`."""

    def __init__(self, name: str, function: UserValue, kwargs: dict[str, Any], as_messages: bool) -> None:
        self.name = name
        self.function = function
        self.kwargs = kwargs
        self.as_messages = as_messages
        if inspect.isclass(function) or _style_of(function) is None:
            self._call_factory()
        self.style = _style_of(self.function)
        if as_messages and self.style != "trl":
            raise MistakeError("`as_messages` applies only to a function with TRL's signature; remove it")

    def check(self, row: dict[str, Any], keys: KeyTree) -> dict[str, bool]:
        """Checks that rows like this one have all that the function needs."""
        completion: dict[str, Any] = {"text": "", "ids": [], "episode": None}
        if self.style == "verl":
            offered = for_verl(row, keys, completion)
        elif self.style == "verl_batch":
            offered = for_verl_batch(row, keys, [completion])
        else:
            offered = self._for_trl(row, keys, [completion], {}, [{}]) | {"environments": None}
        require_arguments(self.function, offered | self.kwargs, self.kwargs)
        wanted = {*ANSWER_NAMES, "ground_truths"} & named_parameters(self.function).keys()
        if row["answer"] is None and wanted:
            print(f"`{min(wanted)}` will be None, since the data has no answer; see `data.answer_column`")
        sees_groups = self.style != "verl"
        return {"takes_groups": sees_groups or inspect.iscoroutinefunction(self.function), "sees_groups": sees_groups}

    def score(
        self, row: dict[str, Any], keys: KeyTree, completions: list[dict[str, Any]], progress: dict[str, float]
    ) -> list[Mark]:
        if self.style == "verl":
            results = [self._call(for_verl(row, keys, one)) for one in completions]
            if inspect.isawaitable(results[0]):
                results = finish(_all_results(results))
            return [_verl_mark(result) for result in results]
        if self.style == "verl_batch":
            scores = finish(self._call(for_verl_batch(row, keys, completions)))
            return [_verl_mark(score) for score in _one_for_each(scores, len(completions))]
        extras: list[dict[str, Any]] = [{} for _ in completions]
        scores = finish(self._call(self._for_trl(row, keys, completions, progress, extras)))
        if callable(scores) and _named_style(self.function) is None and _named_style(scores) is not None:
            # Until it has been called, a factory that takes `**kwargs` looks like a TRL function.
            self._call_factory()
            self.style = _style_of(self.function)
            return self.score(row, keys, completions, progress)
        return list(map(_trl_mark, _one_for_each(scores, len(completions)), extras))

    def _call(self, offered: dict[str, Any]) -> UserValue:
        with forks_end_here():
            return self.function(**accepted(self.function, offered | self.kwargs))

    def _call_factory(self) -> None:
        """Puts what the function returns for `kwargs` in its place."""
        try:
            require_arguments(self.function, self.kwargs, self.kwargs)
        except MistakeError:
            raise MistakeError(
                f"`{self.name}` has the parameters {inspect.signature(self.function)}; it needs those of {SIGNATURES},"
                f" or, if it makes such a function, those in `kwargs`: ({', '.join(self.kwargs)})"
            ) from None
        made = finish(self.function(**self.kwargs))
        if not callable(made) or _style_of(made) is None:
            raise MistakeError(f"`{self.name}` neither is nor returns a function like {SIGNATURES}")
        self.function = made
        self.kwargs = {}

    def _for_trl(
        self,
        row: dict[str, Any],
        keys: KeyTree,
        completions: list[dict[str, Any]],
        progress: dict[str, float],
        extras: list[dict[str, Any]],
    ) -> dict[str, Any]:
        def log_extra(column: str, values: list[Any]) -> None:
            for extra, value in zip(extras, values, strict=True):
                extra[column] = value

        columns = columns_for_trl(row, keys, named_parameters(self.function))
        return {
            **{name: [value] * len(completions) for name, value in columns.items()},
            **rollouts_for_trl(row, completions, self.as_messages),
            "trainer_state": SimpleNamespace(**progress),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(completions)),
        }


async def _all_results(calls: list[Any]) -> list[Any]:
    """What each call returns or raises."""
    return await asyncio.gather(*map(awaited, calls), return_exceptions=True)


def _only_reward(code: Code) -> str:
    if code.has("compute_score"):
        return "compute_score"
    names = [name for name, one in code.own_callables().items() if _named_style(one)]
    if not names:
        raise MistakeError(f"{code.name} defines no function like {SIGNATURES}; name a factory of one in `function`")
    if len(names) > 1:
        raise MistakeError(f"{code.name} has several rewards; set `function` to one of: {', '.join(names)}")
    return names[0]


def _named_style(function: UserValue) -> Style | None:
    """The style that the names of the function's parameters show."""
    try:
        names = named_parameters(function).keys()
    except ValueError:
        return None
    if "solution_str" in names:
        return "verl"
    if "solution_strs" in names:
        return "verl_batch"
    return "trl" if names & {"completions", "completion_ids", "prompts", "environments"} else None


def _style_of(function: UserValue) -> Style | None:
    """As `_named_style`, but a function with `**kwargs` may take TRL's arguments without naming any."""
    return _named_style(function) or ("trl" if accepted(function, {"completions": None}) else None)


def _one_for_each(scores: UserValue, count: int) -> Sequence[UserValue]:
    scores = scores.tolist() if hasattr(scores, "tolist") else scores
    if not isinstance(scores, list | tuple):
        raise MistakeError(
            f"it returned {type(scores).__name__}; it must return a list with a score for each completion"
        )
    if len(scores) != count:
        raise MistakeError(f"it gave {len(scores)} scores for {count} completions; it must give one for each")
    return scores


def _trl_mark(score: UserValue, extras: dict[str, Any]) -> Mark:
    """To TRL, NaN is another way to write None."""
    return _mark(None if hasattr(score, "__float__") and math.isnan(score) else score, extras)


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
