"""The arguments that TRL and verl give a reward function."""

import re
from collections.abc import Collection
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from tidepool_worker.hash_marker import marked_result
from tidepool_worker.images import image_columns
from tidepool_worker.lenient import KeyTree, TextWithMessages, padded
from tidepool_worker.protocol import UserValue
from tidepool_worker.user_code import with_folded_names

ANSWER_NAMES = ("answer", "solution", "ground_truth")


def for_verl(row: dict[str, Any], keys: KeyTree, completion: dict[str, Any]) -> dict[str, Any]:
    columns = with_folded_names(row["columns"])
    episode = completion["episode"]
    extra_info = columns.get("extra_info")
    if isinstance(extra_info, dict | None):
        of_rollout = {"num_turns": _num_turns(episode), "rollout_reward_scores": {}}
        keys = with_folded_names(keys)
        known_keys = _other_columns(keys) | keys.get("extra_info", {})
        extra_info = padded(of_rollout | _other_columns(columns) | (extra_info or {}), known_keys)
        extra_info.update(image_columns(row))
    return {
        "data_source": columns.get("data_source") or row["source"],
        "solution_str": episode["text"] if episode else completion["text"],
        "ground_truth": _ground_truth(row, columns),
        "extra_info": extra_info,
    }


def for_verl_batch(row: dict[str, Any], keys: KeyTree, completions: list[dict[str, Any]]) -> dict[str, Any]:
    """The same four arguments, as lists and under their plurals."""
    singles = [for_verl(row, keys, completion) for completion in completions]
    return {f"{name}s": [single[name] for single in singles] for name in singles[0]}


def columns_for_trl(row: dict[str, Any], keys: KeyTree, parameters: Collection[str]) -> dict[str, Any]:
    """One value for each column of the data set. It is None where this row has none."""
    columns = with_folded_names({name: padded(value, keys.get(name, {})) for name, value in row["columns"].items()})
    for name in ANSWER_NAMES:
        if name in parameters:
            columns.setdefault(name, _ground_truth(row, columns))
    # A column of integers with a gap in it is saved as floats.
    columns |= {name: row["answer"] for name in ANSWER_NAMES if name in columns and columns[name] == row["answer"]}
    columns = dict.fromkeys(with_folded_names(keys)) | columns | image_columns(row)
    return {name: value for name, value in columns.items() if name.lower() != "prompt"}


def rollouts_for_trl(row: dict[str, Any], completions: list[dict[str, Any]], as_messages: bool) -> dict[str, Any]:
    episodes = [one["episode"] for one in completions if one["episode"]]
    texts = [one["text"] for one in completions]
    replies = [one["messages"] for one in episodes] or [[{"role": "assistant", "content": text}] for text in texts]
    has_system_prompt = len(row["messages"]) > 1
    if as_messages or row["is_conversation"] or episodes:
        prompt, shown = row["messages"], replies
    elif has_system_prompt:
        prompt = TextWithMessages(row["prompt"], row["messages"])
        shown = [TextWithMessages(text, reply) for text, reply in zip(texts, replies, strict=True)]
    else:
        prompt, shown = row["prompt"], texts
    arguments = {
        "prompts": [prompt] * len(completions),
        "completions": shown,
        "completion_ids": [one["ids"] for one in completions],
    }
    if episodes:
        arguments["environments"] = [SimpleNamespace(**one["attributes"]) for one in episodes]
    return arguments


def _other_columns(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if name.lower() not in ("prompt", "extra_info")}


def _num_turns(episode: dict[str, Any] | None) -> int:
    """As verl counts: the prompt, each turn of the policy's, and each answer to one, however many messages it has."""
    roles = [message.get("role") for message in episode["messages"]] if episode else ["assistant"]
    answers = sum(before == "assistant" and after != "assistant" for before, after in pairwise(roles))
    return 1 + roles.count("assistant") + answers


def _ground_truth(row: dict[str, Any], columns: dict[str, Any]) -> UserValue:
    """As stored, but of a worked answer in GSM8K's style only the result."""
    answer = row["answer"]
    result = marked_result(answer) if isinstance(answer, str) and "reward_model" not in columns else None
    return answer if result is None else re.sub(r"(?<=\d),(?=\d{3}\b)", "", result.strip())
