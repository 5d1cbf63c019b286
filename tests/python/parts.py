"""Advantages and losses for the tests. Most are twins of built-in ones."""

import torch


def with_entropy(logprobs, entropies, advantages, mask):
    # The division leaves NaN on the padding.
    return (-advantages * logprobs - 0.1 * entropies) / mask


def by_sequence(logprobs, advantages, mask):
    return -(advantages * logprobs * mask).sum(1)


def dpo(logprobs, reference_logprobs, mask, beta):
    scores = ((logprobs - reference_logprobs) * mask).sum(1)
    return -torch.nn.functional.logsigmoid(beta * (scores[0::2] - scores[1::2]))


def monte_carlo(token_rewards, values, mask):
    returns = token_rewards.flip(1).cumsum(1).flip(1)
    return (returns - values) * mask, returns


def reduced(logprobs, advantages):
    return (-advantages * logprobs).mean()


def misspelt(logprobs, advantage):
    return -advantage * logprobs


def unguarded(rewards):
    return (rewards - rewards) / 0
