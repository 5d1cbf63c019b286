"""Checks that the `math` reward has math-verify read each way of storing an answer whole."""

import importlib
import sys
from pathlib import Path

# The stored answer, a right completion and a wrong one.
CASES = [
    (r"2\sqrt{3}", r"So \boxed{\sqrt{12}}.", "It is 2."),
    ("2 * 35000\n#### 70,000", r"\boxed{70{,}000}", "35000"),
    (r"Halve it: $\boxed{\frac12}$.", "The answer is 0.5", "The answer is 2"),
    ("$x^2 + 2x + 1$", r"\boxed{(x+1)^2}", r"\boxed{x^2}"),
    ("$18", "18 dollars", "19 dollars"),
    ("18 dollars", r"\boxed{18}", r"\boxed{81}"),
    ("The answer is 5.", r"\boxed{5}", r"\boxed{6}"),
    ("1e-03", r"\boxed{0.001}", r"\boxed{1}"),
    ("(1, 2]", r"\boxed{(1,2]}", r"\boxed{[1,2]}"),
]


def main() -> None:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(Path(__file__).parents[2] / "crates/python"))
    handler = importlib.import_module("tidepool_worker.math_reward").Handler()
    for answer, right, wrong in CASES:
        assert not handler.unreadable([answer]), answer
        assert (handler.score([answer], right), handler.score([answer], wrong)) == (1, 0), answer
    assert handler.unreadable([r"\frac{1}{", "7", "???"]) == [r"\frac{1}{", "???"]


if __name__ == "__main__":
    main()
