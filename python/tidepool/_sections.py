"""The keywords that stand for a config's sections."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

Section: TypeAlias = Mapping[str, Any]
# A function, the name of a built-in part, or the part as a config has it.
Part: TypeAlias = Callable[..., Any] | str | Section


class Sections(TypedDict, total=False):
    """The sections of a config, and `tools`. A dict changes only the settings that it names."""

    seed: int
    steps: int
    epochs: float | None
    time_limit_minutes: float | None
    policy: Section
    critic: Section | None
    teacher: Section | None
    reward_model: Section | None
    algorithm: Section | str
    data: Section
    rewards: Sequence[Part] | Part
    environment: Part | None
    tools: Sequence[Callable[..., Any]] | Callable[..., Any]
    agent: Part | None
    rollout: Section
    train: Section
    devices: Section
    vllm: Section | None
    sync: Section
    checkpoint: Section
    eval: Section
    log: Section
    plugins: Section
