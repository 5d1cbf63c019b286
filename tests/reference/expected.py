"""Writes what transformers and PyTorch compute for one model: `<name>.json` and `<name>.safetensors`."""

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from files import write_json
from grpo import TEMPERATURE, OptimizerSettings, Trainer
from prompts import expected_prompts
from rollouts import make_rollouts


@dataclass(frozen=True)
class Subject:
    model: str
    """How the file names the model: a folder's name or a hub id."""
    revision: str | None
    folder: Path
    optimizer: OptimizerSettings
    num_updates: int
    stride: int


def write_expected(name: str, subject: Subject, out: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(subject.folder)
    takes_images = any(subject.folder.glob("*processor_config.json"))
    if takes_images:
        tokenizer.chat_template = AutoProcessor.from_pretrained(subject.folder).chat_template
    model_class = AutoModelForImageTextToText if takes_images else AutoModelForCausalLM
    model = model_class.from_pretrained(subject.folder, dtype=torch.float32, attn_implementation="eager")
    rollouts = make_rollouts(tokenizer)
    trainer = Trainer(model, subject.optimizer, max(tokenizer.get_vocab().values()) + 1, subject.stride)
    updates = [trainer.update(rollouts) for _ in range(subject.num_updates)]
    assert updates[0].grad_norm > subject.optimizer.clip_grad_norm, "the case must exercise clipping"

    summary = {
        "model": subject.model,
        "revision": subject.revision,
        "stride": subject.stride,
        "prompts": expected_prompts(tokenizer),
        "temperature": TEMPERATURE,
        "kl_coef": 0.0,
        "optimizer": asdict(subject.optimizer),
        "rollouts": [
            asdict(rollout) | {"logprobs": scores.logprobs.tolist(), "entropies": scores.entropies.tolist()}
            for rollout, scores in zip(rollouts, updates[0].scores, strict=True)
        ],
        "updates": [{"loss": update.loss, "grad_norm": update.grad_norm} for update in updates],
    }
    write_json(out / f"{name}.json", summary)
    tensors = {
        f"{kind}.{index}.{parameter}": values
        for index, update in enumerate(updates)
        for kind, by_parameter in (("grad", update.gradients), ("delta", update.deltas))
        for parameter, values in by_parameter.items()
    }
    save_file(tensors, out / f"{name}.safetensors")
