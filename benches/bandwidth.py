"""Prints the most bytes a second that libtorch reads from main memory here."""

import time
from collections.abc import Callable

import torch

# Far more than any processor's cache holds.
ELEMENTS = 2**28
NUM_ROUNDS = 5


def best_rate(read: Callable[[], object]) -> float:
    seconds = []
    for _ in range(NUM_ROUNDS):
        started = time.perf_counter()
        read()
        seconds.append(time.perf_counter() - started)
    return 4 * ELEMENTS / min(seconds)


def main() -> None:
    values = torch.ones(ELEMENTS)
    first_half, second_half = values.chunk(2)
    print(max(best_rate(values.sum), best_rate(values.max), best_rate(lambda: first_half.dot(second_half))))


if __name__ == "__main__":
    main()
