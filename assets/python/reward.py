"""A reward with verl's signature. One with TRL's, `f(prompts, completions, **columns)`, works as well."""

import re


def compute_score(
    data_source: str, solution_str: str, ground_truth: object, extra_info: object = None
) -> dict[str, float]:
    numbers = re.findall(r"-?\d+", solution_str)
    # Keys other than `score` are logged.
    return {"score": float(numbers[-1:] == [str(ground_truth)]), "has_number": bool(numbers)}
