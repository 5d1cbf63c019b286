"""Counts a decode step of a mixture of experts and of a recurrent hybrid, at their real sizes, on the null H100."""

import json
import math
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_counts import count, find_decode_step
from model_shapes import BF16_BYTES, QWEN_8B, write_zero_weights
from null_gpu import run_on_null_gpu
from random_runs import random_run
from report import Check
from workloads import COMPLETIONS_PER_PROMPT, REPOSITORY

Config = dict[str, Any]
Tensors = dict[str, tuple[int, ...]]

SHAPES = REPOSITORY / "tests/fixtures/shapes"
F32_BYTES = 4
NUM_PROMPTS = 8
NUM_ROWS = NUM_PROMPTS * COMPLETIONS_PER_PROMPT
PROMPT_TOKENS = 256
CONTEXT_TOKENS = 384
MOST_EXCESS = 1.5


def check(tidepool: str) -> list[Check]:
    return [
        *_check_model(tidepool, "Qwen3-30B-A3B", SHAPES / "qwen3_30b_a3b/config.json", mixture_layer),
        *_check_model(tidepool, "Qwen3.5-9B", SHAPES / "qwen3_5_9b/config.json", _hybrid_layer),
    ]


def write_config_and_weights(config_file: Path, layer: Callable[[Config, int], Tensors], folder: Path) -> None:
    """Replaces the model in `folder`. Its last token becomes the one that stops a completion."""
    config, layers = _read_model(config_file, layer)
    shutil.copy(config_file, folder)
    write_zero_weights(_whole_model(config, layers), folder)
    stop_tokens = json.dumps({"eos_token_id": config["vocab_size"] - 1})
    (folder / "generation_config.json").write_text(stop_tokens, encoding="utf-8")


def _read_model(config_file: Path, layer: Callable[[Config, int], Tensors]) -> tuple[Config, list[Tensors]]:
    whole_config = json.loads(config_file.read_text(encoding="utf-8"))
    config = whole_config.get("text_config", whole_config)
    return config, [layer(config, index) for index in range(config["num_hidden_layers"])]


def _check_model(tidepool: str, name: str, config_file: Path, layer: Callable[[Config, int], Tensors]) -> list[Check]:
    config, layers = _read_model(config_file, layer)
    # Only its vocabulary counts, for the tokenizer and the prompts.
    shape = replace(QWEN_8B, vocab_size=config["vocab_size"], num_tokens=config["vocab_size"])
    settings = {
        "policy.precision": "Bf16",
        "policy.lora.target_modules": ["q_proj"],
        "rollout.prompts_per_step": NUM_PROMPTS,
        "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
        "rollout.max_new_tokens": CONTEXT_TOKENS - PROMPT_TOKENS + 32,
        # With equal rewards, nothing is trained on.
        "rewards[0].args.pattern": "never",
    }
    machine = {"CARD": "h100", "COUNT": 1, "TRACE": 1, "VOCABULARY": shape.num_tokens - 1}
    with random_run(shape, [PROMPT_TOKENS] * 4 * NUM_PROMPTS) as files:
        write_config_and_weights(config_file, layer, files.model)
        run = run_on_null_gpu(tidepool, files.arguments(settings), 1, machine)
    run.require_success()

    events, context_tokens = find_decode_step(run.logs[0], NUM_ROWS, CONTEXT_TOKENS)
    least_bytes = _least_bytes(config, layers, context_tokens - (NUM_ROWS - NUM_PROMPTS) * PROMPT_TOKENS)
    counts = count(events)
    graphs = sum(event["event"] == "replay" for event in events)
    excess = counts.bytes / least_bytes
    moved = f"{counts.bytes / 1e9:.1f} GB, {excess:.2f}x the least ({least_bytes / 1e9:.1f} GB)"
    return [
        Check(f"{name}: graph launches", str(graphs), "1", graphs == 1),
        Check(f"{name}: host launches, with copies", str(counts.host_launches)),
        Check(f"{name}: host waits", str(counts.host_waits), "1", counts.host_waits == 1),
        Check(f"{name}: kernels", f"{counts.kernels:,}"),
        Check(f"{name}: bytes", moved, f"1x to {MOST_EXCESS}x", 1 <= excess <= MOST_EXCESS),
        Check(f"{name}: modelled time", f"{counts.modelled_ms:.1f} ms"),
    ]


def _least_bytes(config: Config, layers: list[Tensors], distinct_tokens: int) -> float:
    """The weights that a step uses and each distinct key and value, read once, and each state, read and written."""
    # With even routing, this is the chance that no row chooses a given expert.
    idle_fraction = (1 - config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)) ** NUM_ROWS
    values = config["vocab_size"] * config["hidden_size"]
    state_values = 0
    for layer in layers:
        for name, sizes in layer.items():
            values += math.prod(sizes) * (1 - idle_fraction if ".experts." in name else 1)
        if "self_attn.k_proj.weight" in layer:
            values += 2 * distinct_tokens * config["num_key_value_heads"] * config["head_dim"]
        else:
            state_size = config["linear_key_head_dim"] * config["linear_value_head_dim"]
            state_values += NUM_ROWS * config["linear_num_value_heads"] * state_size
    return float(BF16_BYTES * values + 2 * F32_BYTES * state_values)


def _whole_model(config: Config, layers: list[Tensors]) -> Tensors:
    embeddings = (config["vocab_size"], config["hidden_size"])
    tensors = {
        "model.embed_tokens.weight": embeddings,
        "lm_head.weight": embeddings,
        "model.norm.weight": embeddings[1:],
    }
    for index, layer in enumerate(layers):
        norms = dict.fromkeys(["input_layernorm.weight", "post_attention_layernorm.weight"], embeddings[1:])
        tensors |= {f"model.layers.{index}.{name}": sizes for name, sizes in (layer | norms).items()}
    return tensors


def mixture_layer(config: Config, _index: int) -> Tensors:
    tensors = _attention(config, is_gated=False) | {"mlp.gate.weight": (config["num_experts"], config["hidden_size"])}
    for expert in range(config["num_experts"]):
        tensors |= _mlp(f"mlp.experts.{expert}", config["hidden_size"], config["moe_intermediate_size"])
    return tensors


def _hybrid_layer(config: Config, index: int) -> Tensors:
    attends = (index + 1) % config["full_attention_interval"] == 0
    mixer = _attention(config, is_gated=True) if attends else _delta_net(config)
    return mixer | _mlp("mlp", config["hidden_size"], config["intermediate_size"])


def _mlp(module: str, hidden_size: int, width: int) -> Tensors:
    return {
        f"{module}.gate_proj.weight": (width, hidden_size),
        f"{module}.up_proj.weight": (width, hidden_size),
        f"{module}.down_proj.weight": (hidden_size, width),
    }


def _attention(config: Config, is_gated: bool) -> Tensors:
    hidden_size, head_dim = config["hidden_size"], config["head_dim"]
    query_width = config["num_attention_heads"] * head_dim
    kv_width = config["num_key_value_heads"] * head_dim
    return {
        "self_attn.q_proj.weight": (2 * query_width if is_gated else query_width, hidden_size),
        "self_attn.k_proj.weight": (kv_width, hidden_size),
        "self_attn.v_proj.weight": (kv_width, hidden_size),
        "self_attn.o_proj.weight": (hidden_size, query_width),
        "self_attn.q_norm.weight": (head_dim,),
        "self_attn.k_norm.weight": (head_dim,),
    }


def _delta_net(config: Config) -> Tensors:
    hidden_size, heads = config["hidden_size"], config["linear_num_value_heads"]
    value_width = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + value_width
    return {
        "linear_attn.in_proj_qkv.weight": (channels, hidden_size),
        "linear_attn.in_proj_z.weight": (value_width, hidden_size),
        "linear_attn.in_proj_a.weight": (heads, hidden_size),
        "linear_attn.in_proj_b.weight": (heads, hidden_size),
        "linear_attn.conv1d.weight": (channels, 1, config["linear_conv_kernel_dim"]),
        "linear_attn.A_log": (heads,),
        "linear_attn.dt_bias": (heads,),
        "linear_attn.norm.weight": (config["linear_value_head_dim"],),
        "linear_attn.out_proj.weight": (hidden_size, value_width),
    }
