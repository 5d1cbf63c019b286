"""The rotary frequencies that transformers derives from each spelling of each kind of rope scaling."""

import copy
from typing import Any

from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

BASE_CONFIG: dict[str, Any] = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 300,
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16_384,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
}
THETA = 500_000.0
YARN: dict[str, Any] = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
LLAMA3: dict[str, Any] = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
SCALINGS: list[dict[str, Any]] = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2.5},
    LLAMA3,
    YARN,
    {"rope_type": "yarn", "factor": 4.0},
    YARN | {"attention_factor": 1.25},
    YARN | {"beta_fast": 16.0, "beta_slow": 2.0},
    YARN | {"mscale": 1.0, "mscale_all_dim": 0.707},
    YARN | {"mscale": 0.707},  # has no effect without mscale_all_dim
    YARN | {"truncate": False},
]
OTHER_SPELLINGS: list[dict[str, Any]] = [
    {},
    {"rope_theta": 100_000, "rope_scaling": None},
    {"rope_theta": THETA, "rope_scaling": {"type": "linear", "factor": 4.0}},
    {"rope_theta": THETA, "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}},
    {"head_dim": 16, "rope_parameters": YARN | {"rope_theta": THETA}},
    {"rope_scaling": YARN | {"truncate": None}},
    # A top-level value wins over the one among the rope settings.
    {"original_max_position_embeddings": 1024, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}},
    {"original_max_position_embeddings": 1024, "rope_parameters": YARN | {"rope_theta": THETA}},
    {"original_max_position_embeddings": 1024, "rope_scaling": LLAMA3},
]


def expected_rope() -> list[dict[str, Any]]:
    old_style: list[dict[str, Any]] = [{"rope_theta": THETA, "rope_scaling": scaling} for scaling in SCALINGS]
    new_style = [{"rope_parameters": scaling | {"rope_theta": THETA}} for scaling in SCALINGS]
    return [_case(BASE_CONFIG | rope) for rope in (*old_style, *new_style, *OTHER_SPELLINGS)]


def _case(config: dict[str, Any]) -> dict[str, Any]:
    # The copy keeps the defaults that transformers fills in out of the recorded config.
    rotary = LlamaRotaryEmbedding(LlamaConfig.from_dict(copy.deepcopy(config)))
    return {
        "config": config,
        "inverse_frequencies": rotary.inv_freq.tolist(),
        "attention_factor": rotary.attention_scaling,
    }
