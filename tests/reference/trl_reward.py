"""A GSM8K reward as a user of TRL writes one. math-verify's time limit needs the main thread."""

from typing import Any

from math_verify import parse, verify


def accuracy_reward(completions: list[Any], solution: list[str], **kwargs: object) -> list[float]:
    parsed = [parse(one if isinstance(one, str) else one[0]["content"]) for one in completions]
    return [
        1.0 if verify(parse(gold), one) else 0.1 if one else 0.0 for one, gold in zip(parsed, solution, strict=True)
    ]
