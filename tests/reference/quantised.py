"""A tiny model, the same as transformers saves it with bitsandbytes, and the log-probabilities that those give."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from check_export import NF4, score

SETTINGS: dict[str, dict[str, Any]] = {
    "nf4": NF4,
    # As Unsloth's releases are: with quantised scales, and with some modules left as they were.
    "nested": NF4
    | {
        "bnb_4bit_use_double_quant": True,
        "llm_int8_skip_modules": ["lm_head", "model.layers.0.self_attn", "model.layers.1.mlp.up_proj"],
    },
    "int8": {"load_in_8bit": True},
}


def write_quantised(fixtures: Path) -> None:
    """The folders have no tokenizer. Tests give them that of `qwen2`."""
    source, out = fixtures / "models/qwen2", fixtures / "bitsandbytes"
    shutil.rmtree(out, ignore_errors=True)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(source, hidden_size=64, intermediate_size=128, initializer_range=0.1)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(out / "plain")

    vocabulary = len(AutoTokenizer.from_pretrained(source))
    sequences = torch.randint(vocabulary, (3, 2, 7)).tolist()
    expected = {}
    for name, settings in SETTINGS.items():
        quantization = BitsAndBytesConfig(**settings)
        model = AutoModelForCausalLM.from_pretrained(
            out / "plain", dtype=torch.float32, quantization_config=quantization, device_map="cpu"
        )
        model.save_pretrained(out / name)
        # In 8 bits bitsandbytes rounds the activations too, so its log-probabilities are not those of its weights.
        if name != "int8":
            expected[name] = [_rollout(model.train(), group, ids, vocabulary) for group, ids in enumerate(sequences)]
    (fixtures / "expected/bitsandbytes.json").write_text(json.dumps(expected) + "\n", encoding="utf-8")


def _rollout(model: torch.nn.Module, group: int, ids: list[list[int]], vocabulary: int) -> dict[str, object]:
    prompt_ids, completion_ids = ids
    logprobs = score(model, prompt_ids, completion_ids, vocabulary).tolist()
    rollout: dict[str, object] = {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "logprobs": logprobs}
    return rollout | {"group": group, "reward": 1.0}
