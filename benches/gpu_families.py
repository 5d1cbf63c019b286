"""Counts a decode step of a mixture of experts and of a recurrent hybrid, at their real sizes, on the null H100."""

import json
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpu_counts import count, find_decode_step
from model_shapes import BF16_BYTES, QWEN_8B
from null_gpu import run_on_null_gpu
from random_runs import random_run
from report import Check
from workloads import COMPLETIONS_PER_PROMPT, REPOSITORY

Config = dict[str, Any]

SHAPES = REPOSITORY / "tests/fixtures/shapes"
F32_BYTES = 4
NUM_PROMPTS = 8
NUM_ROWS = NUM_PROMPTS * COMPLETIONS_PER_PROMPT
PROMPT_TOKENS = 256
CONTEXT_TOKENS = 384
MOST_EXCESS = 1.5


def check(tidepool: str) -> list[Check]:
    return [
        *_check_model(tidepool, "Qwen3-30B-A3B", SHAPES / "qwen3_30b_a3b/config.json", _least_mixture_bytes),
        *_check_model(tidepool, "Qwen3.5-9B", SHAPES / "qwen3_5_9b/config.json", _least_hybrid_bytes),
    ]


def _check_model(tidepool: str, name: str, config_file: Path, least: Callable[[Config, int], float]) -> list[Check]:
    whole_config = json.loads(config_file.read_text(encoding="utf-8"))
    config = whole_config.get("text_config", whole_config)
    # Only its vocabulary counts, for the tokenizer and the prompts.
    shape = replace(QWEN_8B, vocab_size=config["vocab_size"], num_tokens=config["vocab_size"])
    settings = {
        "policy.precision": "Bf16",
        "policy.load_weights": False,
        "policy.lora.target_modules": ["q_proj"],
        "rollout.prompts_per_step": NUM_PROMPTS,
        "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
        "rollout.max_new_tokens": CONTEXT_TOKENS - PROMPT_TOKENS + 32,
        # With equal rewards, nothing is trained on.
        "rewards[0].args.pattern": "never",
    }
    machine = {"CARD": "h100", "COUNT": 1, "TRACE": 1, "VOCABULARY": shape.num_tokens - 1}
    with random_run(shape, [PROMPT_TOKENS] * 4 * NUM_PROMPTS) as files:
        shutil.copy(config_file, files.model)
        stop_tokens = json.dumps({"eos_token_id": shape.vocab_size - 1})
        (files.model / "generation_config.json").write_text(stop_tokens, encoding="utf-8")
        run = run_on_null_gpu(tidepool, files.arguments(settings), 1, machine)
    run.require_success()

    events, context_tokens = find_decode_step(run.logs[0], NUM_ROWS, CONTEXT_TOKENS)
    least_bytes = least(config, context_tokens - (NUM_ROWS - NUM_PROMPTS) * PROMPT_TOKENS)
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


def _attention_values(config: Config, distinct_tokens: int) -> int:
    """What one layer of attention reads: four projections, and each distinct key and value."""
    query_width = config["num_attention_heads"] * config["head_dim"]
    kv_width = config["num_key_value_heads"] * config["head_dim"]
    return int(2 * config["hidden_size"] * (query_width + kv_width) + 2 * distinct_tokens * kv_width)


def _least_mixture_bytes(config: Config, distinct_tokens: int) -> float:
    hidden_size, num_experts = config["hidden_size"], config["num_experts"]
    # With even routing, this is the chance that no row chooses a given expert.
    idle_fraction = (1 - config["num_experts_per_tok"] / num_experts) ** NUM_ROWS
    experts = (1 - idle_fraction) * num_experts * 3 * hidden_size * config["moe_intermediate_size"]
    layer = _attention_values(config, distinct_tokens) + num_experts * hidden_size + experts
    return float(BF16_BYTES * (config["num_hidden_layers"] * layer + config["vocab_size"] * hidden_size))


def _least_hybrid_bytes(config: Config, distinct_tokens: int) -> float:
    hidden_size, num_layers = config["hidden_size"], config["num_hidden_layers"]
    num_attending = num_layers // config["full_attention_interval"]
    num_recurrent = num_layers - num_attending
    key_width = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    value_width = config["linear_num_value_heads"] * config["linear_value_head_dim"]

    gate = hidden_size * config["num_attention_heads"] * config["head_dim"]
    attention = _attention_values(config, distinct_tokens) + gate
    # Queries and keys, and then values, their gate and the output.
    recurrent = hidden_size * (2 * key_width + 3 * value_width)
    mlp = 3 * hidden_size * config["intermediate_size"]
    head = config["vocab_size"] * hidden_size
    read_once = num_attending * attention + num_recurrent * recurrent + num_layers * mlp + head

    states = NUM_ROWS * num_recurrent * config["linear_key_head_dim"] * value_width
    # A state is read, and then written.
    return float(BF16_BYTES * read_once + 2 * F32_BYTES * states)
