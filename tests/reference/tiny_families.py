"""Tiny random models of the families beyond Llama and Qwen. Every window is shorter than the prompts."""

from typing import Any

import tiny_tokenizers
from tiny_models import TinyModel

WINDOW = 7
THREE_LAYERS = ["sliding_attention", "full_attention", "sliding_attention"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
GEMMA = {"head_dim": 16, "query_pre_attn_scalar": 24, "sliding_window": WINDOW, "num_hidden_layers": 3}
GRANITE = {
    "attention_multiplier": 0.2,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
IMAGE_ENCODER = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 4,
    "patch_size": 2,
}
QWEN_IMAGE_ENCODER = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 1,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "patch_size": 2,
}
# Keys and outputs are normalised by head, which magnifies rounding where a random head comes near 0. Narrower heads or
# the usual epsilon would put transformers' own gradient in bf16 off by up to a fifth.
DELTA_NET = {
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 40,
    "linear_value_head_dim": 28,
    "rms_norm_eps": 1e-2,
}
RECURRENT_THEN_FULL = {"layer_types": ["linear_attention", "full_attention"]}
QWEN_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 8,
}
THREE_AXES = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [2, 1, 1],
        "mrope_interleaved": True,
    }
}


def _tiny(
    model_type: str,
    config: dict[str, Any],
    rope: dict[str, Any],
    image_encoder: dict[str, Any] | None = None,
    stacks_experts: bool = False,
) -> TinyModel:
    return TinyModel(
        model_type=model_type,
        seed=1,
        write_tokenizer=tiny_tokenizers.write_llama,
        config={"num_key_value_heads": 2} | config,
        rope=rope,
        image_encoder=image_encoder,
        stacks_experts=stacks_experts,
    )


TINY_FAMILIES = {
    "qwen2_windowed": _tiny(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
        {"rope_theta": 1000.0},
    ),
    "mistral": _tiny("mistral", {"sliding_window": WINDOW, "head_dim": 16}, {"rope_theta": 1000.0}),
    "phi3": _tiny(
        "phi3",
        {"sliding_window": WINDOW, "original_max_position_embeddings": 512},
        {
            "rope_theta": 1000.0,
            "partial_rotary_factor": 0.75,
            "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5, 2.5], "long_factor": [2.0, 5.0, 9.0]},
        },
    ),
    "smollm3": _tiny(
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": WINDOW},
        {"rope_theta": 1000.0},
    ),
    "olmo2": _tiny("olmo2", {"attention_bias": True}, {"rope_theta": 1000.0}),
    "olmo3": _tiny(
        "olmo3",
        {"sliding_window": WINDOW, "num_hidden_layers": 3, "layer_types": THREE_LAYERS},
        {"rope_theta": 500_000.0, "rope_scaling": YARN},
    ),
    "granite": _tiny("granite", GRANITE, {"rope_theta": 1000.0}),
    "granitemoe": _tiny(
        "granitemoe",
        GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 16},
        {"rope_theta": 1000.0},
    ),
    # The middle layer is dense, and the chosen experts' weights do not sum to 1.
    "qwen3_moe": _tiny(
        "qwen3_moe",
        {
            "head_dim": 16,
            "num_hidden_layers": 3,
            "mlp_only_layers": [1],
            "num_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
        },
        {"rope_theta": 1000.0},
    ),
    # As in the releases, the text model lies within one that takes images.
    "qwen3_5": _tiny("qwen3_5_text", DELTA_NET | RECURRENT_THEN_FULL, THREE_AXES, image_encoder=QWEN_IMAGE_ENCODER),
    # No list of layer types, and the share of a head that rotates is the default.
    "qwen3_5_text": _tiny(
        "qwen3_5_text",
        DELTA_NET | {"num_hidden_layers": 3, "tie_word_embeddings": True},
        {"rope_theta": 1000.0, "full_attention_interval": 2},
    ),
    "qwen3_5_moe": _tiny(
        "qwen3_5_moe_text",
        DELTA_NET | RECURRENT_THEN_FULL | QWEN_EXPERTS,
        THREE_AXES,
        image_encoder=QWEN_IMAGE_ENCODER,
        stacks_experts=True,
    ),
    "qwen3_next": _tiny(
        "qwen3_next",
        DELTA_NET | RECURRENT_THEN_FULL | QWEN_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False},
        {"rope_theta": 1000.0},
    ),
    "glm4_moe": _tiny(
        "glm4_moe",
        {
            "head_dim": 16,
            "attention_bias": True,
            "use_qk_norm": True,
            "n_routed_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 16,
            "n_shared_experts": 2,
            "n_group": 3,
            "topk_group": 2,
            "routed_scaling_factor": 1.5,
        },
        {"rope_theta": 1000.0},
    ),
    "deepseek_v3": _tiny(
        "deepseek_v3",
        {
            "num_key_value_heads": 4,
            "attention_bias": True,
            "q_lora_rank": 12,
            "kv_lora_rank": 16,
            "qk_nope_head_dim": 8,
            "qk_rope_head_dim": 8,
            "v_head_dim": 12,
            "first_k_dense_replace": 1,
            "n_routed_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "n_group": 2,
            "topk_group": 2,
        },
        {"rope_theta": 1000.0, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.8}},
    ),
    # This limit clamps about a third of the ups.
    "gpt_oss": _tiny(
        "gpt_oss",
        {
            "head_dim": 16,
            "sliding_window": WINDOW,
            "intermediate_size": 32,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "swiglu_limit": 1.2,
        },
        {"rope_theta": 1000.0, "rope_scaling": YARN | {"truncate": False}},
    ),
    "nemotron_h": _tiny(
        "nemotron_h",
        {
            "num_hidden_layers": 4,
            "hybrid_override_pattern": "M-*E",
            "head_dim": 16,
            "mamba_num_heads": 4,
            "mamba_head_dim": 12,
            "n_groups": 2,
            "ssm_state_size": 8,
            "n_routed_experts": 4,
            "moe_intermediate_size": 16,
            "moe_shared_expert_intermediate_size": 8,
            "norm_topk_prob": False,
            "routed_scaling_factor": 1.5,
        },
        {},
    ),
    "gemma3_text": _tiny(
        "gemma3_text",
        GEMMA | {"layer_types": THREE_LAYERS, "final_logit_softcapping": 3.0},
        {
            "rope_parameters": {
                "full_attention": {"rope_type": "default", "rope_theta": 5000.0},
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    # As in the releases that take images: the older spellings, and no list of layer types.
    "gemma3": _tiny(
        "gemma3_text",
        GEMMA,
        {
            "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "sliding_window_pattern": 2,
        },
        image_encoder=IMAGE_ENCODER,
    ),
    # This family does not ship. examples/starcoder2.rs adds it.
    "starcoder2": _tiny("starcoder2", {"sliding_window": WINDOW}, {"rope_theta": 1000.0}),
}
