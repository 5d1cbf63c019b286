"""GRPO's advantage and PPO's loss in Python. They give the gradient that the built-in `grpo` and `ppo` do."""

from collections.abc import Callable

import torch
from torch import Tensor


def advantage(rewards: Tensor, groups: Tensor) -> Tensor:
    """Compares each reward with those of its prompt's other completions."""
    advantages = torch.zeros_like(rewards)
    for group in groups.unique():
        own = rewards[groups == group]
        advantages[groups == group] = (own - own.mean()) / (own.std() + 1e-6)
    return advantages


def loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    log_metric: Callable[[str, Tensor], None],
    clip_range: float = 0.2,
) -> Tensor:
    """The loss of each token. The run takes their mean over the whole update."""
    ratio = (logprobs - old_logprobs).exp()
    log_metric("ratio", ratio)
    losses = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip_range, 1 + clip_range))
    # A second clip bounds what one token with a negative advantage can do.
    return torch.where(advantages < 0, torch.minimum(losses, -3 * advantages), losses)
