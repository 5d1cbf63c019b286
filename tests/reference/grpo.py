"""GRPO the plain way: padded sequences, whole logits, and PyTorch's own clipping and AdamW."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rollouts import Rollout
from stored_names import as_stored

TEMPERATURE = 0.8
# A stride would leave one or two numbers of a smaller tensor, and their relative error means little.
MOST_KEPT_WHOLE = 7
DENOMINATOR_EPSILON = 1e-8
TOWER_PREFIXES = (
    "model.connector.",
    "model.multi_modal_projector.",
    "model.vision_model.",
    "model.vision_tower.",
    "model.visual.",
)


@dataclass(frozen=True)
class OptimizerSettings:
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    clip_grad_norm: float


@dataclass(frozen=True)
class Scores:
    """One value for each token of a completion."""

    logprobs: torch.Tensor
    entropies: torch.Tensor


@dataclass(frozen=True)
class Update:
    scores: list[Scores]
    """Under the weights before this update."""
    loss: float
    grad_norm: float
    gradients: dict[str, torch.Tensor]
    """Before clipping; flattened and strided."""
    deltas: dict[str, torch.Tensor]
    """The weights after this update minus the initial ones; flattened and strided."""


class Trainer:
    """Updates a model in place, keeping every `stride`-th element of its gradients and weight changes."""

    def __init__(self, model: PreTrainedModel, settings: OptimizerSettings, num_token_ids: int, stride: int) -> None:
        self._model = model
        self._max_norm = settings.clip_grad_norm
        self._num_token_ids = num_token_ids
        self._stride = stride
        self._parameters = _text_parameters(model)
        self._initial = self._sample(self._parameters)
        self._optimizer = torch.optim.AdamW(
            model.parameters(),
            lr=settings.lr,
            betas=settings.betas,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )

    def update(self, rollouts: list[Rollout]) -> Update:
        self._optimizer.zero_grad()
        scores = self._score(rollouts)
        loss = _on_policy_loss(rollouts, scores)
        loss.backward()
        gradients = self._sample({name: weight.grad for name, weight in self._parameters.items()})
        grad_norm = torch.nn.utils.clip_grad_norm_(self._model.parameters(), self._max_norm)
        self._optimizer.step()
        deltas = {
            name: (weight.double() - self._initial[name].double()).float()
            for name, weight in self._sample(self._parameters).items()
        }
        return Update(scores, loss.item(), grad_norm.item(), gradients, deltas)

    def _score(self, rollouts: list[Rollout]) -> list[Scores]:
        sequences = [torch.tensor(rollout.prompt_ids + rollout.completion_ids) for rollout in rollouts]
        logits = self._model(
            input_ids=pad_sequence(sequences, batch_first=True),
            attention_mask=pad_sequence([torch.ones_like(ids) for ids in sequences], batch_first=True),
            use_cache=False,
        ).logits
        scores = []
        for row, rollout in zip(logits, rollouts, strict=True):
            first, targets = len(rollout.prompt_ids) - 1, torch.tensor(rollout.completion_ids)
            # Rows past the tokenizer's last id can never be sampled, so they get no probability.
            logprobs = (row[first : first + len(targets), : self._num_token_ids] / TEMPERATURE).log_softmax(-1)
            entropies = -(logprobs.exp() * logprobs).sum(-1)
            scores.append(Scores(logprobs.gather(-1, targets[:, None])[:, 0], entropies.detach()))
        return scores

    def _sample(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Some elements of each of `tensors`, under the names that the model's files give them."""
        return {
            stored_name: self._elements_of(stored).clone(memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
            for stored_name, stored in as_stored(self._model.config.model_type, name, tensor.detach()).items()
        }

    def _elements_of(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten()[:: 1 if tensor.numel() <= MOST_KEPT_WHOLE else self._stride]


def _text_parameters(model: PreTrainedModel) -> dict[str, torch.nn.Parameter]:
    """The parameters of the text model, under the names that it has on its own."""
    trunk = "backbone." if model.config.model_type == "nemotron_h" else "model."
    return {
        re.sub(r"^model\.(language_model\.|text_model\.)?", trunk, name): parameter
        for name, parameter in model.named_parameters()
        if not name.startswith(TOWER_PREFIXES)
    }


def _on_policy_loss(rollouts: list[Rollout], scores: list[Scores]) -> torch.Tensor:
    """The clipped loss where the old policy is the current one: every ratio is 1, so nothing is clipped."""
    logprobs = torch.cat([score.logprobs for score in scores])
    advantages = torch.tensor([rollout.advantage for rollout in rollouts for _ in rollout.completion_ids])
    return -(advantages * (logprobs - logprobs.detach()).exp()).sum() / (len(logprobs) + DENOMINATOR_EPSILON)
