"""Tiny random Hugging Face models that between them use every option of Llama, Qwen2 and Qwen3."""

import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedTokenizerBase,
)

import tiny_tokenizers
from files import write_json

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "max_position_embeddings": 2048,
}
# The families whose norms scale by one plus their weight.
NORMS_ADDING_ONE = ("gemma", "qwen3_5", "qwen3_next")


@dataclass(frozen=True)
class TinyModel:
    model_type: str
    seed: int
    """Must leave no gradient near AdamW's epsilon, where rounding noise alone moves the update by more than 1e-4."""
    write_tokenizer: Callable[[Path], None]
    config: dict[str, Any]
    rope: dict[str, Any]
    """The rope entries of config.json, exactly as they are to be written."""
    num_spare_rows: int = 0
    """Embedding rows beyond the tokenizer's last id."""
    pad_token: str | None = None
    other_stop_tokens: tuple[str, ...] = ()
    sampling: dict[str, Any] = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    max_shard_size: str = "1GB"
    image_encoder: dict[str, Any] | None = None
    """The settings of an image encoder, with which the model is saved as the text model of a multimodal one."""
    stacks_experts: bool = False
    """Whether each projection of a layer's experts is saved as one tensor."""


TINY_MODELS = {
    "llama": TinyModel(
        model_type="llama",
        seed=6,
        write_tokenizer=tiny_tokenizers.write_llama,
        config={"num_key_value_heads": 2, "tie_word_embeddings": False, "rms_norm_eps": 1e-5},
        # The wavelengths are 6, 30, 140 and 664, and the bands part at 16 and 64: kept, blended, scaled, scaled.
        rope={
            "rope_theta": 500.0,
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            },
        },
        other_stop_tokens=("<|end_of_text|>",),
        sampling={"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 20},
        max_shard_size="60KB",
    ),
    "llama_tied": TinyModel(
        model_type="llama",
        seed=2,
        write_tokenizer=tiny_tokenizers.write_llama_base,
        # An epsilon this large shows in the log-probabilities if it is ignored.
        config={"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "rms_norm_eps": 1e-3},
        rope={"rope_theta": 10_000.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
        dtype=torch.bfloat16,
    ),
    "qwen2": TinyModel(
        model_type="qwen2",
        seed=3,
        write_tokenizer=tiny_tokenizers.write_qwen2,
        config={"num_key_value_heads": 1, "tie_word_embeddings": True},
        rope={"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        num_spare_rows=40,
        # As in SmolLM2, prompts contain the padding id, whose embedding gets no gradient from being looked up.
        pad_token="<|im_end|>",
    ),
    "qwen3": TinyModel(
        model_type="qwen3",
        seed=4,
        write_tokenizer=tiny_tokenizers.write_qwen3,
        config={"num_key_value_heads": 2, "head_dim": 16, "tie_word_embeddings": False},
        rope={
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 10_000.0,
                "factor": 4.0,
                "original_max_position_embeddings": 512,
            }
        },
    ),
}


def start_model_folder(folder: Path, write_tokenizer: Callable[[Path], None]) -> PreTrainedTokenizerBase:
    """Leaves `folder` with only a tokenizer in it, and returns that tokenizer."""
    if folder.exists():
        shutil.rmtree(folder)
    folder.mkdir(parents=True)
    write_tokenizer(folder)
    return AutoTokenizer.from_pretrained(folder)


def write_tiny_model(tiny: TinyModel, folder: Path) -> None:
    tokenizer = start_model_folder(folder, tiny.write_tokenizer)
    token_ids = tokenizer.get_vocab()
    special_ids = {
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": token_ids[tiny.pad_token] if tiny.pad_token else None,
    }
    config = AutoConfig.for_model(
        tiny.model_type,
        vocab_size=max(token_ids.values()) + 1 + tiny.num_spare_rows,
        **special_ids,
        **(SHAPE | tiny.config),
        **copy.deepcopy(tiny.rope),  # transformers fills in defaults in place
    )
    if tiny.image_encoder:
        outer = special_ids | ({"mm_tokens_per_image": 1} if tiny.model_type == "gemma3_text" else {})
        outer_type = tiny.model_type.removesuffix("_text")
        config = AutoConfig.for_model(outer_type, text_config=config, vision_config=tiny.image_encoder, **outer)
    model = (AutoModelForImageTextToText if tiny.image_encoder else AutoModelForCausalLM).from_config(config)
    randomise(model, torch.Generator().manual_seed(tiny.seed))
    model.generation_config = GenerationConfig(**special_ids, **tiny.sampling)
    if tiny.other_stop_tokens:
        other_ids = [token_ids[token] for token in tiny.other_stop_tokens]
        model.generation_config.eos_token_id = [*other_ids, tokenizer.eos_token_id]
    model.to(tiny.dtype).save_pretrained(
        folder, max_shard_size=tiny.max_shard_size, save_original_format=not tiny.stacks_experts
    )

    # save_pretrained knows only the newest spelling of rope settings; most published models use an older one.
    saved = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    text_config = saved.get("text_config", saved)
    text_config.pop("rope_parameters", None)
    if "sliding_window_pattern" in tiny.rope or "full_attention_interval" in tiny.rope:
        del text_config["layer_types"]
    text_config.update(tiny.rope)
    write_json(folder / "config.json", saved)


def randomise(model: torch.nn.Module, generator: torch.Generator) -> None:
    """The default initialisation has unit norms, zero biases and near-uniform attention, which would hide mistakes."""
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            if name.endswith(".weight") and parameter.dim() == 1:
                adds_one = model.config.model_type.startswith(NORMS_ADDING_ONE) and "linear_attn" not in name
                lowest = -0.5 if adds_one else 0.5
                parameter.uniform_(lowest, lowest + 1.0, generator=generator)
            elif name.endswith("A_log"):
                # Slow decays, so that a state still shows after many chunks.
                parameter.uniform_(-5.0, 0.0, generator=generator)
            elif name.endswith("conv1d.weight"):
                parameter.normal_(0.0, 0.5, generator=generator)
            elif parameter.dim() == 1:
                parameter.normal_(0.0, 0.3, generator=generator)
            else:
                parameter.normal_(0.0, parameter.shape[1] ** -0.5, generator=generator)
        for name, buffer in sorted(model.named_buffers()):
            if name.endswith("e_score_correction_bias"):
                # As in the releases, its mean is so large that bf16 would lose its differences.
                buffer.normal_(30.0, 0.1, generator=generator)
