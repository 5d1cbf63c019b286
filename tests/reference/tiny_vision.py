"""Tiny random models that take images. Between them they have each layout of files that the releases have."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, GenerationConfig

import tiny_tokenizers
from files import write_json
from tiny_families import DELTA_NET, QWEN_EXPERTS, RECURRENT_THEN_FULL, THREE_AXES
from tiny_models import SHAPE, randomise, start_model_folder

# A token is 8 pixels on a side in all of them.
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_heads": 2, "out_hidden_size": 32, "patch_size": 4}
# The table of positions has 3 points on a side, which every picture's grid falls between.
QWEN3_TOWER = QWEN_TOWER | {"depth": 2, "num_position_embeddings": 9}
QWEN3_PROCESSOR = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "image_mean": [0.5, 0.5, 0.5],
    "image_std": [0.5, 0.5, 0.5],
    "merge_size": 2,
    "patch_size": 4,
    "size": {"shortest_edge": 256, "longest_edge": 1280},
    "temporal_patch_size": 2,
}
QWEN_VIDEO = {"video_processor_type": "Qwen3VLVideoProcessor"}
QWEN3_FILES = {
    "processor_config.json": {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": QWEN3_PROCESSOR,
        "video_processor": QWEN_VIDEO,
    }
}
QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}


@dataclass(frozen=True)
class TinyVisionModel:
    model_type: str
    write_tokenizer: Callable[[Path], None]
    text: dict[str, Any]
    vision: dict[str, Any]
    tokens: dict[str, str]
    """For each setting that is a token's id, that token."""
    processor_files: dict[str, dict[str, Any]]
    outer: dict[str, Any]


def _qwen3(model_type: str, text: dict[str, Any], vision: dict[str, Any]) -> TinyVisionModel:
    return TinyVisionModel(
        model_type, tiny_tokenizers.write_qwen_vision, text, QWEN3_TOWER | vision, QWEN_TOKENS, QWEN3_FILES, {}
    )


TINY_VISION_MODELS = {
    # Windows have 2 tokens on a side, so those at the edges of most pictures are smaller.
    "qwen2_5_vl": TinyVisionModel(
        model_type="qwen2_5_vl",
        write_tokenizer=tiny_tokenizers.write_qwen_vision,
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}},
        vision=QWEN_TOWER | {"depth": 3, "fullatt_block_indexes": [1], "window_size": 16},
        tokens=QWEN_TOKENS,
        processor_files={
            "preprocessor_config.json": {
                "processor_class": "Qwen2_5_VLProcessor",
                "image_processor_type": "Qwen2VLImageProcessor",
                "min_pixels": 256,
                "max_pixels": 1280,
                "patch_size": 4,
            }
        },
        outer={"tie_word_embeddings": True},
    ),
    "qwen3_vl": _qwen3(
        "qwen3_vl",
        {
            "head_dim": 16,
            "num_hidden_layers": 3,
            "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]},
        },
        {"depth": 3, "deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5_vision": _qwen3("qwen3_5", DELTA_NET | RECURRENT_THEN_FULL | THREE_AXES, {}),
    "qwen3_5_moe_vision": _qwen3("qwen3_5_moe", DELTA_NET | RECURRENT_THEN_FULL | QWEN_EXPERTS | THREE_AXES, {}),
    "idefics3": TinyVisionModel(
        model_type="idefics3",
        write_tokenizer=tiny_tokenizers.write_idefics,
        text={"model_type": "llama", "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0}},
        vision={
            "hidden_size": 16,
            "image_size": 16,
            "intermediate_size": 24,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
            "patch_size": 4,
        },
        tokens={"image_token_id": "<image>"},
        processor_files={
            "preprocessor_config.json": {
                "processor_class": "Idefics3Processor",
                "image_processor_type": "Idefics3ImageProcessor",
                "max_image_size": {"longest_edge": 16},
                "resample": 3,
                "size": {"longest_edge": 32},
            },
            "processor_config.json": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        },
        outer={"scale_factor": 2, "pad_token_id": None},
    ),
}


def write_tiny_vision_model(tiny: TinyVisionModel, folder: Path) -> None:
    tokenizer = start_model_folder(folder, tiny.write_tokenizer)
    token_ids = tokenizer.get_vocab()
    special_ids = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    text = SHAPE | {"num_key_value_heads": 2, "vocab_size": max(token_ids.values()) + 1} | special_ids | tiny.text
    config = AutoConfig.for_model(
        tiny.model_type,
        # transformers fills in defaults in place.
        text_config=json.loads(json.dumps(text)),
        vision_config=dict(tiny.vision),
        **{setting: token_ids[token] for setting, token in tiny.tokens.items()},
        **tiny.outer,
    )
    model = AutoModelForImageTextToText.from_config(config)
    randomise(model, torch.Generator().manual_seed(1))
    model.generation_config = GenerationConfig(**special_ids)
    model.save_pretrained(folder)
    for name, settings in tiny.processor_files.items():
        write_json(folder / name, settings)
    if tiny.model_type == "qwen2_5_vl":
        _use_first_layout(folder)


def _use_first_layout(folder: Path) -> None:
    """Qwen2.5-VL was released with its text settings at the top, and with a template that only its processor reads."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    older_rope = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    write_json(folder / "config.json", text | config | older_rope)

    template = folder / "chat_template.jinja"
    write_json(folder / "chat_template.json", {"chat_template": template.read_text(encoding="utf-8")})
    template.unlink()
