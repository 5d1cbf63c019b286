"""Trains the example agent for one step of SGD, and compares the change in its weights with PyTorch's gradient.

PyTorch gets only what the `openai` client has seen: the ids of each call, and each episode's reward.
"""

import runpy
from collections import defaultdict
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from openai.resources.chat.completions import AsyncCompletions
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import tidepool

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "assets/python/agent.py"))["agent"]
MOST_ERROR = 1e-4
# A large step keeps the gradient clear of the weights' rounding.
RATE = 1000.0

Call = tuple[list[int], list[int]]
calls: dict[str, list[Call]] = defaultdict(list)
rewards: dict[str, dict[str, float]] = defaultdict(dict)
usual_create = AsyncCompletions.create


async def create_and_note(self: AsyncCompletions, **fields: object) -> object:
    reply = await usual_create(self, **fields, extra_body={"return_token_ids": True})
    calls[self._client.api_key].append((reply.prompt_token_ids, reply.choices[0].token_ids))
    return reply


async def agent(row: dict[str, Any], base_url: str, api_key: str) -> float:
    """Right answers are rare at first, so a term is added that differs among episodes."""
    outcome = await EXAMPLE(row, base_url, api_key)
    reward = float(outcome["reward"] + sum(calls[api_key][-1][1]) % 10 / 10)
    rewards[row["prompt"]][api_key] = reward
    return reward


def trained_calls(run: tidepool.Run) -> list[Call]:
    found = []
    for row in run.rollouts():
        ids, mask = row["completion_ids"], [*row["loss_mask"], 0]
        for start in (at for at in range(len(ids)) if mask[at] and not mask[at - 1]):
            found.append((row["prompt_ids"] + ids[:start], ids[start : mask.index(0, start)]))
    return found


def pytorch_gradient() -> tuple[dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    """The weights, and the gradient of GRPO's loss."""
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    num_tokens = sum(len(sampled) for episode in calls.values() for _, sampled in episode)
    for group in rewards.values():
        for key, reward in group.items():
            advantage = (reward - mean(group.values())) / (stdev(group.values()) + 1e-6)
            for prompt, sampled in calls[key]:
                logits = model(torch.tensor([prompt + sampled])).logits[0, len(prompt) - 1 : -1]
                logprobs = logits.log_softmax(-1).gather(1, torch.tensor(sampled).unsqueeze(1))
                (-advantage * logprobs.sum() / num_tokens).backward()
    parameters = dict(model.named_parameters())
    return {name: one.detach() for name, one in parameters.items()}, {
        name: one.grad for name, one in parameters.items()
    }


def main() -> None:
    AsyncCompletions.create = create_and_note
    optimizer = {"kind": "Sgd", "lr": RATE, "weight_decay": 0, "clip_grad_norm": 0}
    run = tidepool.train(
        policy={"model": MODEL, "precision": "F32", "optimizer": optimizer},
        algorithm={"kl_loss": {"name": "none"}},
        data={"train": "builtin:sums/train.jsonl"},
        agent={"function": agent, "max_context": 256},
        rollout={"prompts_per_step": 2, "completions_per_prompt": 3, "max_new_tokens": 12},
        log={"rollouts": "All"},
        steps=1,
    )
    sampled = sorted(call for episode in calls.values() for call in episode)
    assert len(sampled) == 24
    assert sorted(trained_calls(run)) == sampled
    assert len(run.rollouts()) == 18

    weights, expected = pytorch_gradient()
    trained = load_file(run.folder / "model/model.safetensors")
    errors = [
        ((weights[name] - trained[name]) / RATE - gradient).double().norm() for name, gradient in expected.items()
    ]
    error = torch.stack(errors).norm() / torch.stack([one.double().norm() for one in expected.values()]).norm()
    print(f"{len(sampled)} calls in {len(run.rollouts())} sequences: the gradient is within {error:.1e} of PyTorch's")
    assert error < MOST_ERROR


if __name__ == "__main__":
    main()
