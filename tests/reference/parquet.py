"""verl's layout in Parquet, as pandas and `datasets` write it."""

from pathlib import Path
from typing import Any

import datasets
import pandas


def verl_row(source: str, question: str, answer: object, extra_info: object) -> dict[str, Any]:
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": question}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": answer},
        "extra_info": extra_info,
    }


def write_parquet_fixtures(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for kind, answers in {"string": ("49", "33"), "integer": (49, 33), "list": (["49", "forty-nine"], ["33"])}.items():
        rows = [
            verl_row("sums", "Add 15 and 34.", answers[0], {"index": 0}),
            verl_row("sums", "Add 6 and 27.", answers[1], None),
        ]
        pandas.DataFrame(rows).to_parquet(folder / f"pandas_{kind}.parquet")
        datasets.Dataset.from_list(rows).to_parquet(folder / f"datasets_{kind}.parquet")
