"""Calls an advantage function on a whole batch.

Shapes: B samples, T positions of the longest response.
"""

import math
from typing import Any

import torch

from tidepool_worker.columns import ColumnFunction, decode, describe_shape, encode
from tidepool_worker.protocol import MistakeError, UserValue
from tidepool_worker.user_code import Code


class Handler(ColumnFunction):
    def __init__(self, code: Code, function: str | None, kwargs: dict[str, Any]) -> None:
        super().__init__(code, function or "advantage", kwargs, extras=("seed", "log_metric"))

    def compute(
        self, lengths: list[int], by_sample: dict[str, str], by_token: dict[str, str], seed: int
    ) -> dict[str, object]:
        is_token = torch.arange(max(lengths)) < torch.tensor(lengths).unsqueeze(1)
        tensors = {name: decode(name, numbers) for name, numbers in by_sample.items()}
        for name, numbers in by_token.items():
            values = decode(name, numbers)
            tensors[name] = values.new_zeros(is_token.shape).masked_scatter(is_token, values)
        metrics = {}

        def log_metric(name: str, values: UserValue) -> None:
            mean = torch.as_tensor(values).double().mean().item()
            if math.isfinite(mean):
                metrics[name] = mean

        result = self.call(tensors | {"seed": seed, "log_metric": log_metric})
        if "values" not in tensors:
            return {"advantages": _for_each_token(result, is_token), "metrics": metrics}
        if not isinstance(result, tuple) or len(result) != 2:
            raise MistakeError("it takes `values`, so it must return (advantages, returns) for the critic to learn")
        advantages, returns = (_for_each_token(values, is_token) for values in result)
        return {"advantages": advantages, "returns": returns, "metrics": metrics}


def _for_each_token(values: UserValue, is_token: torch.Tensor) -> str:
    """`values` [B] or [B, T], without the padding."""
    count = len(is_token)
    if not isinstance(values, torch.Tensor) or values.shape not in [(count,), (count, 1), is_token.shape]:
        raise MistakeError(
            f"it returned {describe_shape(values)}; return a tensor with a number for each sample, [{count}], "
            f"or for each token, {list(is_token.shape)}"
        )
    return encode(values.cpu().reshape(count, -1).expand(is_token.shape)[is_token])
