"""Calls a policy loss on one micro-batch, and has autograd find the gradient of its share of the update's loss.

Shapes: B sequences, T response positions.
"""

from typing import Any

import torch

from tidepool_worker.columns import ColumnFunction, decode, describe_shape, encode
from tidepool_worker.protocol import MistakeError, UserValue
from tidepool_worker.user_code import Code

DIFFERENTIABLE = ("logprobs", "entropies")


class Handler(ColumnFunction):
    def __init__(self, code: Code, function: str | None, kwargs: dict[str, Any]) -> None:
        super().__init__(code, function or "loss", kwargs, extras=("step", "log_metric"))

    def compute(
        self,
        shape: list[int],
        columns: dict[str, str],
        step: int,
        pairs: bool,
        token_weights: str,
        sequence_weights: str,
    ) -> dict[str, object]:
        tensors = {name: decode(name, numbers).view(shape[0], -1) for name, numbers in columns.items()}
        leaves = {name: tensors[name].requires_grad_() for name in DIFFERENTIABLE if name in tensors}
        by_token = decode("weights", token_weights).view(shape)
        token_metrics = {}
        other_metrics = {}

        def log_metric(name: str, values: UserValue) -> None:
            logged = torch.as_tensor(values).detach().double()
            if list(logged.shape) == shape:
                token_metrics[name] = encode(logged)
            else:
                other_metrics[name] = {"total": encode(logged.sum()), "count": logged.numel()}

        with torch.enable_grad():
            losses = self.call(tensors | {"step": step, "log_metric": log_metric})
            weights = _weights_of(losses, by_token, decode("weights", sequence_weights), pairs)
            # What carries no loss may hold anything, such as the logarithm of padding.
            loss = (torch.where(weights != 0, losses, 0) * weights).sum()
        if not loss.requires_grad:
            raise MistakeError("what it returns does not depend on `logprobs`, so there is nothing to train")
        gradients = torch.autograd.grad(loss, list(leaves.values()), allow_unused=True)
        found = {
            name: encode(torch.where((by_token != 0) | gradient.isfinite(), gradient, 0))
            for name, gradient in zip(leaves, gradients, strict=True)
            if gradient is not None
        }
        return {
            "loss": encode(loss),
            "gradients": found,
            "token_metrics": token_metrics,
            "other_metrics": other_metrics,
        }


def _weights_of(losses: UserValue, by_token: torch.Tensor, by_sequence: torch.Tensor, pairs: bool) -> torch.Tensor:
    """The share of the update's loss that each of `losses` has."""
    allowed = {"token": by_token, "sequence": by_sequence}
    if pairs:
        allowed = {"pair": by_sequence.view(-1, 2).sum(1)}
    for weights in allowed.values():
        if isinstance(losses, torch.Tensor) and losses.shape == weights.shape:
            return weights
    wanted = " or ".join(f"each {unit}, {list(weights.shape)}" for unit, weights in allowed.items())
    raise MistakeError(
        f"it returned {describe_shape(losses)}; return a loss for {wanted}. "
        "The run takes the mean, since it alone knows the size of the whole update"
    )
