"""Where the inputs are, and how JSON is written."""

import json
import re
from pathlib import Path

REFERENCE = Path(__file__).resolve().parent
REPOSITORY = REFERENCE.parent.parent
FIXTURES = REPOSITORY / "tests/fixtures"
SUMS = REPOSITORY / "assets/data/sums/train.jsonl"

_LIST_OF_NUMBERS = re.compile(r"\[\n([-+\d.e,\s]+)\]")


def read_template(name: str) -> str:
    return (REFERENCE / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def write_json(path: Path, value: object) -> None:
    """Writes indented JSON with each list of numbers on one line, which keeps files and diffs short."""
    indented = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    text = _LIST_OF_NUMBERS.sub(lambda match: f"[{' '.join(match[1].split())}]", indented)
    path.write_text(text + "\n", encoding="utf-8")
