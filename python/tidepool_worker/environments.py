"""Runs one episode at a time of the user's environment, or calls the user's tools."""

import inspect
import json
import math
from collections.abc import Mapping
from typing import Any

from tidepool_worker.images import content_with_images, image_columns
from tidepool_worker.protocol import MistakeError, UserValue, forks_end_here, to_json
from tidepool_worker.tool_schema import tool_schema
from tidepool_worker.user_code import Code, accepted, finish, require_arguments, with_folded_names

NOT_TOOLS = ("reset", "step", "close", "get_reward")


class Handler:
    def __init__(self, code: Code, class_name: str | None, tools: list[str], kwargs: dict[str, Any]) -> None:
        self.code = code
        self.tools = {name.rpartition(".")[2]: self.code.get(name) for name in tools}
        self.instance: Any = None
        if class_name is not None:
            factory = self.code.get(class_name)
            require_arguments(factory, kwargs, kwargs)
            self.instance = factory(**kwargs)
            if not hasattr(self.instance, "reset"):
                raise MistakeError(f"`{class_name}` has no `reset` method; add `def reset(self, **row)`")
        self.has_step = hasattr(self.instance, "step")
        if self.instance is not None and not self.has_step:
            names = (name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction))
            self.tools |= {
                name: getattr(self.instance, name) for name in names if name[0] != "_" and name not in NOT_TOOLS
            }
        if not self.has_step and not self.tools:
            raise MistakeError(f"`{class_name}` has no `step` method, and no other public method to serve as a tool")

    def describe(self, row: dict[str, Any]) -> dict[str, object]:
        if self.instance is not None:
            require_arguments(self.instance.reset, _reset_arguments(row, 0), {})
        tools = [tool_schema(name, function) for name, function in self.tools.items()]
        gives_rewards = self.has_step or hasattr(self.instance, "get_reward")
        return self.code.describe() | {"tools": tools, "gives_rewards": gives_rewards}

    def reset(self, row: dict[str, Any], seed: int) -> str | list[Any] | None:
        opening = finish(self.instance.reset(**accepted(self.instance.reset, _reset_arguments(row, seed))))
        # Gymnasium's returns a pair.
        opening = opening[0] if isinstance(opening, tuple) else opening
        if _are_messages(opening):
            return _as_messages(opening)
        if content_with_images(opening) is not None:
            return _with_opening(row["messages"], _as_content(opening))
        return None if opening is None else _as_text(opening)

    def step(self, text: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
        if self.tools and calls:
            results = [self._call_tool(**call) for call in calls]
            messages = [
                {"role": "tool", "name": call["name"], "content": result}
                for call, (result, _) in zip(calls, results, strict=True)
            ]
            return {"messages": messages, "failed_calls": sum(not worked for _, worked in results)}
        if not self.has_step:
            return {"is_done": True}
        info: object
        match finish(self.instance.step(text)):
            case (observation, reward, is_done):
                info = {}
            case (observation, reward, is_done, info):
                pass
            case (observation, reward, is_terminated, is_truncated, info):
                is_done = is_terminated or is_truncated
            case other:
                raise MistakeError(f"`step` returned {other!r:.80}; it must return (observation, reward, done)")
        state = info.get("state") if isinstance(info, Mapping) else None
        return {
            "messages": _as_messages(observation),
            "reward": _as_reward(reward),
            "is_done": bool(is_done),
            "state": None if state is None else _as_text(state),
        }

    def close(self) -> dict[str, Any]:
        reward = finish(self.instance.get_reward()) if hasattr(self.instance, "get_reward") else None
        public = {name: getattr(self.instance, name, None) for name in dir(self.instance) if name[0] != "_"}
        attributes = {name: to_json(value) for name, value in public.items() if _is_data(value)}
        if hasattr(self.instance, "close"):
            finish(self.instance.close())
        return {"reward": _as_reward(reward), "attributes": attributes}

    def _call_tool(self, name: str, arguments: UserValue, fault: str | None) -> tuple[str | list[Any], bool]:
        """A bad call is the policy's doing, so the policy is told of it, and the episode goes on."""
        if fault is None and name not in self.tools:
            fault = f"there is no tool `{name}`; the tools are: {', '.join(self.tools)}"
        if fault is None:
            try:
                with forks_end_here():
                    result = finish(self.tools[name](**arguments))
                return _as_content(result), True
            except Exception as error:
                fault = f"{type(error).__name__}: {error}"
        return json.dumps({"error": fault}, ensure_ascii=False), False


def _reset_arguments(row: dict[str, Any], seed: int) -> dict[str, Any]:
    own = {"prompt": row["prompt"], "answer": row["answer"], "seed": seed}
    return own | with_folded_names(row["columns"]) | image_columns(row)


def _with_opening(messages: list[Any], parts: UserValue) -> list[Any]:
    """The row's prompt, with the `parts` that `reset` has returned after its last words."""
    *earlier, last = messages
    said = last["content"] if isinstance(last["content"], list) else [{"type": "text", "text": last["content"]}]
    return [*earlier, last | {"content": [*said, *parts]}]


def _is_data(value: object) -> bool:
    return isinstance(value, str) or not isinstance(to_json(value), str)


def _as_text(value: UserValue) -> str:
    return value if isinstance(value, str) else json.dumps(to_json(value), ensure_ascii=False)


def _as_content(value: UserValue) -> str | list[Any]:
    return content_with_images(value) or _as_text(value)


def _with_sendable_images(message: UserValue) -> UserValue:
    parts = content_with_images(message.get("content"))
    return message if parts is None else {**message, "content": parts}


def _are_messages(value: UserValue) -> bool:
    """Whether it is one message, or a list of at least one."""
    listed = value if isinstance(value, list) else [value]
    is_message = (
        isinstance(one, Mapping) and "role" in one and ("content" in one or "tool_calls" in one) for one in listed
    )
    return bool(listed) and all(is_message)


def _as_messages(observation: UserValue) -> list[Any]:
    if _are_messages(observation):
        return [_with_sendable_images(one) for one in (observation if isinstance(observation, list) else [observation])]
    if isinstance(observation, list) and not observation:
        return []
    return [] if observation is None else [{"role": "user", "content": _as_content(observation)}]


def _as_reward(reward: UserValue) -> float | None:
    if reward is not None and not (hasattr(reward, "__float__") and math.isfinite(reward)):
        raise ValueError(f"the reward {reward!r:.80} is not a finite number")
    return None if reward is None else float(reward)
