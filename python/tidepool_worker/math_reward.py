"""Has math-verify compare a completion with the right answers."""

import importlib
import re
import shlex
import sys
from decimal import Decimal
from functools import lru_cache

from tidepool_worker.hash_marker import marked_result
from tidepool_worker.protocol import MistakeError, UserValue

MARKED_MATHS = re.compile(r"\\boxed|\\fbox|(?<!\\)\\[(\[]|(?<!\\)\$.+(?<!\\)\$", re.DOTALL)
SENTENCE = re.compile(r"(?=.*[A-Za-z]{2} [A-Za-z]{2})(?=.*\d)[^\\]*", re.DOTALL)
NUMBER_WITH_UNIT = re.compile(r"-?[\d,.]+( [A-Za-z]{4,})+\.?")
SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,3}")


class Handler:
    def __init__(self) -> None:
        try:
            self.library = importlib.import_module("math_verify")
        except ImportError as error:
            raise MistakeError(
                f"the `math` reward needs math-verify ({error}); run `{shlex.quote(sys.executable)} -m pip install"
                " math-verify`, or name a Python that has it in TIDEPOOL_PYTHON"
            ) from None
        self.parse_answer = lru_cache(maxsize=1024)(lambda answer: self.library.parse(_marked(answer)))

    def unreadable(self, answers: list[str]) -> list[str]:
        """Those of the answers in which math-verify finds no expression, and which it could only compare as text."""
        return [answer for answer in answers if all(map(_is_text, self.parse_answer(answer)))]

    def score(self, answers: list[str], text: str) -> float:
        found = self.library.parse(text)
        return float(any(self.library.verify(self.parse_answer(answer), found) for answer in answers))


def _marked(answer: str) -> str:
    r"""The answer in a form that math-verify reads whole. In a bare `2\sqrt{3}` it would find only the 2."""
    if (result := marked_result(answer)) is not None:
        answer = result
    answer = answer.strip()
    if SCIENTIFIC.fullmatch(answer):
        # In LaTeX, the `e` of `1e-05` is Euler's number.
        answer = format(Decimal(answer), "f")
    # In a box, words would be read as products of their letters.
    is_prose = SENTENCE.fullmatch(answer) or NUMBER_WITH_UNIT.fullmatch(answer)
    return answer if is_prose or MARKED_MATHS.search(answer) else rf"\boxed{{{answer}}}"


def _is_text(parsed: UserValue) -> bool:
    return isinstance(parsed, str)
