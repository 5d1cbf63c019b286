"""A GSM8K reward as a user of verl writes one."""

import re


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    numbers = re.findall(r"-?\d+", solution_str.replace(",", ""))
    return 0.0 if not numbers else 1.0 if numbers[-1] == ground_truth else 0.1
