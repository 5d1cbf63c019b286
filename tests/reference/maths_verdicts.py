"""Makes pairs of an answer and a completion, and asks math-verify about each.

Usage: maths_verdicts.py OUT.json RECORDED.tsv [GSM8K.jsonl]
It fails if a verdict in RECORDED.tsv is not math-verify's.
"""

import json
import random
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

from math_verify import parse, verify

SEED = 0
PAIRS_PER_KIND = 160
MINUS = "\N{MINUS SIGN}"
EN_DASH = "\N{EN DASH}"
BOXED = [r"So \boxed{@}", r"The result is $\boxed{@}$.", "Thus\n\\[\n\\boxed{@}\n\\]"]
HASHED = ["So\n#### @", "So\n#### **@**", "<answer>#### @</answer>", "So\n#### @ ####", "So\n#### $@$"]
UNMARKED = ["So it is @", "So it is @.", "So it is $@$.", r"So it is $\boxed{@}$.", "So it is **@**"]


@dataclass
class Spellings:
    """One value: as a data set may write it, as only a model would, and near misses."""

    usual: list[str]
    other: list[str]
    wrong: list[str]


def integers(rng: random.Random) -> Spellings:
    return spell_integer(rng.choice([1, 1, -1]) * rng.randint(2, 10 ** rng.randint(1, 7)))


def spell_integer(n: int) -> Spellings:
    grouped = f"{n:,}"
    usual = [str(n), grouped, grouped.replace(",", "{,}"), grouped.replace(",", r",\!"), rf"\${grouped}"]
    other = [f"{n}.0", f"{n}.00", f"x = {n}", rf"\frac{{{2 * n}}}{{2}}", f"{n} dollars", f"{n} eggs", f"€{n}"]
    other += [rf"{grouped} \text{{ dollars}}", rf"\textbf{{{n}}}", grouped.replace(",", " "), f"{n}e0"]
    other += [str(n).replace("-", dash) for dash in (MINUS, EN_DASH)]
    wrong = [str(n + 1), str(-n), f"{n}0", f"{n}.5", f"{n} xy", f"{n}x", f"{n} or more", f"{n + 1} or {n}"]
    wrong += [f"{n} million", rf"{n}\text{{ or more}}", rf"\sqrt{{{n}}}", rf"{n}\pi", rf"\frac{{1}}{{{n}}}"]
    wrong += [f"x^{{{n}}}", f"1 + {n}", f"x > {n}", f"(1, {n})", f"{n + 1}, {n}"]
    wrong.append(f"{EN_DASH}{n}" if n > 0 else str(-n))
    if "," in grouped:
        wrong.append(grouped.replace(",", ", "))
    return Spellings(usual, other, wrong)


def proper_fraction(rng: random.Random) -> tuple[int, int]:
    denominator = rng.choice([2, 3, 4, 5, 7, 8, 9, 12, 25])
    return Fraction(rng.randint(1, denominator - 1), denominator).as_integer_ratio()


def fractions(rng: random.Random) -> Spellings:
    a, b = proper_fraction(rng)
    sign = rng.choice(["", "-"])
    usual = [rf"{sign}\frac{{{a}}}{{{b}}}", rf"{sign}\dfrac{{{a}}}{{{b}}}", f"{sign}{a}/{b}"]
    if b < 10:
        usual += [rf"{sign}\frac{a}{b}", rf"{sign}\frac {a}{{{b}}}"]
    other = [rf"\frac{{{sign}{a}}}{{{b}}}", rf"{sign}\tfrac{{{3 * a}}}{{{3 * b}}}"]
    other += [f"{sign}{a / b:.6f}", f"{sign}{a / b}"]
    wrong = [rf"{sign}\frac{{{b}}}{{{a}}}", f"{sign}{a / b + 0.001:.3f}", f"{sign}{a / b + 2e-6:.6f}", str(b)]
    return Spellings(usual, other, [*wrong, f"{sign}{a}/{b}x", f"{'' if sign else '-'}{a}/{b}"])


def decimals(rng: random.Random) -> Spellings:
    hundredths = rng.randint(0, 30) * 10 + rng.randint(1, 9)
    text = f"{hundredths / 100:.2f}"
    other = [text + "0", rf"\frac{{{hundredths}}}{{100}}", rf"{hundredths}\times 10^{{-2}}", f"{hundredths}e-2"]
    wrong = [text + "1", text[:-1], str(hundredths), f"-{text}", text + "00001"]
    return Spellings([text, text.lstrip("0"), rf"\${text}"], other, wrong)


def mixed_numbers(rng: random.Random) -> Spellings:
    a, b = proper_fraction(rng)
    n = rng.randint(2, 20)
    usual = [rf"{n}\frac{{{a}}}{{{b}}}", rf"{n} \dfrac{{{a}}}{{{b}}}", rf"\frac{{{n * b + a}}}{{{b}}}"]
    wrong = [f"{n}{a}/{b}", rf"\frac{{{n * a}}}{{{b}}}", rf"{n}\cdot\frac{{{a}}}{{{b}}}", str(n), f"{a}/{b}"]
    return Spellings(usual, [f"{n} {a}/{b}", f"{n + a / b}"], wrong)


def percents(rng: random.Random) -> Spellings:
    share = rng.choice([rng.randint(2, 99), rng.randint(2, 99) + 0.5, 100, 200])
    other = [f"{share}%", f"{share} percent", f"{share:.1f}"]
    return Spellings([rf"{share}\%", f"{share}"], other, [rf"{share + 1}\%", rf"{share / 100:g}\%"])


def shares(rng: random.Random) -> Spellings:
    tenths = rng.choice([rng.randint(2, 99) * 10, rng.randint(20, 999), 1000, 2000])
    usual = [rf"{tenths / 10:g}\%", f"{tenths / 1000:g}", rf"\frac{{{tenths}}}{{1000}}"]
    return Spellings(usual, [f"{tenths / 10:.2f}%"], [rf"{tenths}\%", f"{tenths / 100:g}"])


def degrees(rng: random.Random) -> Spellings:
    n = rng.randint(2, 359)
    other = [f"{n}°", f"{n} degrees", rf"{n}\text{{ degrees}}", rf"x = {n}^\circ", rf"{n}.0^\circ"]
    return Spellings([rf"{n}^\circ", rf"{n}^{{\circ}}", str(n)], other, [rf"{n + 1}^\circ", f"{n}^2", rf"-{n}^\circ"])


def units(rng: random.Random) -> Spellings:
    n = rng.randint(2, 500)
    unit = rng.choice(["cm", "m", "inches", "feet", "hours", "square units", "kg", "mph", "minutes", "cents"])
    usual = [rf"{n}\text{{ {unit}}}", rf"{n} \mbox{{ {unit}}}", rf"{n}\text{{ {unit}}}^2", str(n)]
    other = [f"{n} {unit}", rf"{n}\,\mathrm{{{unit}}}", rf"{n}~\text{{{unit}}}", f"{n} {unit}^2"]
    return Spellings(usual, other, [rf"{n + 1}\text{{ {unit}}}^2", f"{n}t", f"{n} ab", f"{n} thousand {unit}", "2.5"])


def radicals(rng: random.Random) -> Spellings:
    n = rng.randint(2, 9)
    root = rng.choice([2, 3, 5, 7])
    usual = [rf"{n}\sqrt{{{root}}}", rf"{n}\sqrt{root}", rf"{n} \sqrt {root}", rf"{n}\sqrt{root}\text{{ cm}}"]
    other = [rf"\sqrt{{{n * n * root}}}", rf"{n}\cdot\sqrt{{{root}}}", f"{n}√{root}"]
    return Spellings(usual, other, [rf"{n}\sqrt{{{root}1}}", rf"{n}\sqrt[3]{{{root}}}", rf"{n}+\sqrt{root}", str(n)])


def expressions(rng: random.Random) -> Spellings:
    a, b = rng.sample(range(2, 10), 2)
    return rng.choice(
        [
            Spellings([rf"{a}\pi", rf"{a} \pi"], [f"{a}π", rf"{a}\times\pi"], [str(a), rf"{a}\pi^2", rf"{b}\pi"]),
            Spellings([f"x^{a}+{b}x", f"x^{{{a}}} + {b} x"], [f"{b}x+x^{a}"], [f"x^{a}-{b}x", f"x^{{{a}+{b}x}}"]),
            Spellings([f"{a}+{b}i", f"{a} + {b} i"], [f"{b}i+{a}"], [f"{a}-{b}i", f"{a}+{b}"]),
            Spellings([rf"\frac{{\sqrt{a}}}{b}", rf"\dfrac{{\sqrt{{{a}}}}}{{{b}}}"], [rf"\sqrt{a}/{b}"], [f"{a}/{b}"]),
            Spellings([f"{a}^{{1{b}}}", str(a ** (10 + b))], [f"{a}^1{b}"], [f"{a}^{b}", f"1{b}"]),
            Spellings([rf"{a}.5\times10^{b}", str((10 * a + 5) * 10 ** (b - 1))], [f"{a}.5E{b}"], [f"{a}.5", f"1{b}"]),
        ]
    )


def tuples(rng: random.Random) -> Spellings:
    a, b, c = rng.sample(range(-9, 130), 3)
    usual = [f"({a},{b})", f"({a}, {b})", rf"\left( {a}, {b} \right)"]
    other = [f"(x, y) = ({a}, {b})", rf"(\frac{{{2 * a}}}{{2}}, {b}.0)", f"{a}, {b}"]
    return Spellings(usual, other, [f"({b}, {a})", f"({a}, {b}, {c})", f"({a}, {c})", f"{a}{abs(b)}", str(b)])


def intervals(rng: random.Random) -> Spellings:
    a, b = sorted(rng.sample(range(-9, 130), 2))
    end = rng.choice([f"{b}]", f"{b})", r"\infty)"])
    usual = [f"[{a},{end}", rf"\left[ {a}, {end[:-1]} \right{end[-1]}", rf"x \in [{a}, {end}"]
    wrong = [f"({a},{end}", f"[{a - 1},{end}", rf"(-\infty,{a}]", str(a)]
    return Spellings(usual, [f"[{a}.0, {end}", f"[{a},{end}".replace(r"\infty", r"+\infty")], wrong)


def solution_sets(rng: random.Random) -> Spellings:
    a, b, c = rng.sample(range(-9, 99), 3)
    usual = [f"{a}, {b}", f"{b},{a}", rf"\{{{a}, {b}\}}", rf"{a} \text{{ and }} {b}"]
    other = [f"{b} or {a}", f"x = {a}, x = {b}", rf"x = {b} \text{{ or }} x = {a}"]
    return Spellings(usual, other, [f"{a}, {c}", f"{a}, {b}, {c}", str(a), str(b), f"{a}, {a}"])


def equations(rng: random.Random) -> Spellings:
    a, b = rng.sample(range(2, 30), 2)
    return rng.choice(
        [
            Spellings([f"x={a}", f"x = {a}", str(a)], [f"x = {a}.0"], [f"x={b}", f"2x = {a}", rf"x \ne {a}"]),
            Spellings([f"y={a}x+{b}", f"y = {a}x + {b}"], [f"{a}x+{b}", f"y={b}+{a}x"], [f"z={a}x+{b}", f"y={a}x"]),
            Spellings([f"x={a}, y={b}"], [f"y = {b}, x = {a}"], [f"x={b}, y={a}", f"{b}, {a}"]),
            Spellings([rf"x \le {a}", rf"x\leq{a}"], [f"x ≤ {a}", rf"{a} \ge x"], [f"x < {a}", str(a)]),
        ]
    )


def choices(rng: random.Random) -> Spellings:
    letter, other = rng.sample("ABCDE", 2)
    usual = [letter, f"({letter})", rf"\text{{({letter})}}", rf"\textbf{{({letter})}}", rf"\text{{{letter}}}"]
    wrong = [other, rf"\text{{({other})}}", f"{letter}, {other}", f"{letter} or {other}", letter + other]
    return Spellings(usual, [letter.lower(), f"{letter})", rf"\mathrm{{{letter}}}"], wrong)


def words(rng: random.Random) -> Spellings:
    word, other = rng.sample(["even", "odd", "Monday", "Friday", "east", "ellipse", "Evelyn", "yes", "no", "line"], 2)
    usual = [rf"\text{{{word}}}", word]
    return Spellings(usual, [rf"\textbf{{{word.title()}}}", word.lower()], [other, rf"\text{{not {word}}}"])


KINDS: list[Callable[[random.Random], Spellings]] = [
    *[integers, fractions, decimals, mixed_numbers, percents, shares, degrees, units],
    *[radicals, expressions, tuples, intervals, solution_sets, equations, choices, words],
]


@cache
def parsed(text: str) -> list[Any]:
    return list(parse(text))


@cache
def accepts(answer: str, completion: str) -> bool:
    return bool(verify(parsed(boxed(answer)), parsed(completion)))


def boxed(text: str) -> str:
    return rf"\boxed{{{text}}}"


def respelled(written: str) -> str:
    """`written` without the spellings that Tidepool reads and math-verify does not: an en dash, and `1e3`."""
    return re.sub(r"(?<=\d)e(?=-?\d)", "E", written.replace(EN_DASH, "-"))


def accepts_in_frame(answer: str, written: str, reward: str, frame: str) -> bool:
    """math-verify's verdict on the completion that has `written` in place of the `@` in `frame`."""
    if reward == "boxed":
        return accepts(answer, frame.replace("@", written))
    # math-verify knows no `####` and reads LaTeX only between delimiters, so it gets the answer both ways.
    return accepts(answer, boxed(written)) or accepts(answer, f"So it is {written}")


def pairs(rng: random.Random, data: str, answer: str, written: str, is_right: bool) -> Iterator[dict[str, Any]]:
    """One pair for each reward. `answer` may be a worked solution."""
    final = answer.split("####")[-1].strip()
    for reward, frames in [("boxed", BOXED), ("hash_answer", HASHED), ("last_number", UNMARKED)]:
        frame = rng.choice(frames)
        yield {
            "data": data,
            "reward": reward,
            "answer": answer,
            "completion": frame.replace("@", written),
            "is_right": is_right,
            "is_accepted": accepts_in_frame(final, written, reward, frame),
            "is_accepted_respelled": accepts_in_frame(final, respelled(written), reward, frame),
        }


def generated_pairs(rng: random.Random) -> Iterator[dict[str, Any]]:
    for kind in KINDS:
        for index in range(PAIRS_PER_KIND):
            spellings = kind(rng)
            is_right = index % 2 == 0
            written = rng.choice(spellings.usual + spellings.other if is_right else spellings.wrong)
            yield from pairs(rng, "generated", rng.choice(spellings.usual), written, is_right)


def gsm8k_pairs(rng: random.Random, file: Path) -> Iterator[dict[str, Any]]:
    for line in file.read_text().splitlines():
        answer = json.loads(line)["answer"]
        value = int(answer.split("####")[-1].replace(",", ""))
        spellings = spell_integer(value)
        yield from pairs(rng, "GSM8K", answer, rng.choice(spellings.usual + spellings.other), True)
        # Many near misses of 0 and 1, such as their square roots, are no misses.
        yield from pairs(rng, "GSM8K", answer, rng.choice(spellings.wrong) if abs(value) > 1 else "2", False)


def check_recorded(file: Path) -> None:
    stale = []
    for line in file.read_text().splitlines()[1:]:
        _, answer, completion, _, verdict = line.split("\t")
        if accepts(answer, completion.replace("⏎", "\n")) != (verdict == "1"):
            stale.append(line)
    if stale:
        sys.exit("math-verify gives another verdict for:\n" + "\n".join(stale))


def main() -> None:
    check_recorded(Path(sys.argv[2]))
    rng = random.Random(SEED)
    made = list(generated_pairs(rng))
    for file in sys.argv[3:]:
        made += gsm8k_pairs(rng, Path(file))
    Path(sys.argv[1]).write_text(json.dumps(made))


if __name__ == "__main__":
    main()
