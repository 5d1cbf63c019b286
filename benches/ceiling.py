"""Prints the most GFLOP/s that libtorch's f32 product reaches here, by MKL or by oneDNN, whichever is faster."""

import time
from collections.abc import Callable

import torch

ROWS, INPUTS, OUTPUTS = 2048, 576, 3072
NUM_MATRICES = 60
NUM_ROUNDS = 3


def best_rate(multiply: Callable[[torch.Tensor, torch.Tensor], object]) -> float:
    # Many matrices, as in a model, so that none stays in the cache.
    rows, weights = torch.randn(ROWS, INPUTS), [torch.randn(OUTPUTS, INPUTS) for _ in range(NUM_MATRICES)]
    seconds = []
    for _ in range(NUM_ROUNDS):
        started = time.perf_counter()
        for weight in weights:
            multiply(rows, weight)
        seconds.append(time.perf_counter() - started)
    return 2 * ROWS * INPUTS * OUTPUTS * NUM_MATRICES / min(seconds) / 1e9


def main() -> None:
    result = torch.empty(ROWS, OUTPUTS)
    rates = [best_rate(lambda rows, weight: torch.mm(rows, weight.T, out=result))]
    if torch.backends.mkldnn.is_available():
        linear = torch.ops.mkldnn._linear_pointwise
        rates.append(best_rate(lambda rows, weight: linear(rows, weight, None, "none", [], "")))
    print(max(rates))


if __name__ == "__main__":
    main()
