"""Runs whole steps of large models on small null GPUs, and plans the longest context of one on an H100."""

import json
import subprocess
from dataclasses import dataclass

from gpu_families import SHAPES, mixture_layer, write_config_and_weights
from model_shapes import QWEN_4B, QWEN_8B, QWEN_32B, ModelShape, write_zero_weights
from null_gpu import DEVICES, run_on_null_gpu
from random_runs import random_run
from report import GIB, Check
from runs import overrides
from workloads import COMPLETIONS_PER_PROMPT

PROMPT_TOKENS = 256
NUM_STEPS = 2
PUBLISHED_CONTEXT = 110_000
"""What Unsloth publishes for GRPO on Qwen3-8B with one H100."""


@dataclass(frozen=True)
class Case:
    name: str
    shape: ModelShape
    card: str
    new_tokens: int
    quantization: str | None
    config_file: str | None = None
    """That of a mixture of experts, in place of `shape`."""


CASES = [
    Case("Qwen3-4B with LoRA on a T4", QWEN_4B, "t4", 256, None),
    Case("Qwen3-32B in NF4 on a 4090", QWEN_32B, "4090", 1024, "Nf4"),
    Case("Qwen3-30B-A3B in NF4 on a T4", QWEN_8B, "t4", 64, "Nf4", "qwen3_30b_a3b/config.json"),
]


def check(tidepool: str) -> list[Check]:
    return [*(_check_steps(tidepool, case) for case in CASES), _check_context(tidepool)]


def _settings(new_tokens: int, quantization: str | None) -> dict[str, object]:
    settings: dict[str, object] = {
        "policy.precision": "Auto",
        "policy.lora.rank": 8,
        "policy.optimizer.kind": "AdamW8bit",
        "rollout.prompts_per_step": 1,
        "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
        "rollout.max_new_tokens": new_tokens,
    }
    return settings | ({"policy.quantization": quantization} if quantization else {})


def _check_steps(tidepool: str, case: Case) -> Check:
    machine = {"CARD": case.card, "COUNT": 1, "VOCABULARY": case.shape.num_tokens - 1}
    with random_run(case.shape, [PROMPT_TOKENS] * 4) as files:
        if case.config_file:
            write_config_and_weights(SHAPES / case.config_file, mixture_layer, files.model)
        else:
            write_zero_weights(case.shape.tensors(), files.model)
        arguments = files.arguments(_settings(case.new_tokens, case.quantization))
        run = run_on_null_gpu(tidepool, arguments, NUM_STEPS, machine)
    run.require_success()

    last = run.steps[-1]
    result = (
        f"{len(run.steps)} steps of {last['train/mean_gen_tokens_per_sample']:.0f} new tokens, "
        f"{max(step['memory/peak_reserved_bytes'] for step in run.steps) / GIB:.1f} GiB reserved, "
        f"{last.get('memory/streamed_bytes', 0) / GIB:.1f} GiB streamed"
    )
    has_trained = all(step.get("timing/train_flops", 0) > 0 for step in run.steps)
    return Check(case.name, result, f"{NUM_STEPS} steps", has_trained and len(run.steps) == NUM_STEPS)


def _check_context(tidepool: str) -> Check:
    """The model's own limit is lifted, so that memory is what limits."""
    settings = _settings(1, "Nf4") | DEVICES | {"devices.host_memory": "512GiB"}
    unlimited = overrides({"policy.config_overrides": {"max_position_embeddings": 2**20}})
    with random_run(QWEN_8B, [PROMPT_TOKENS] * 4) as files:
        command = [tidepool, "plan", *files.arguments(settings), *unlimited, "--devices", "H100"]
        plan = json.loads(subprocess.check_output([*command, "--longest-context", "--json"]))
    longest = plan["longest_context"]
    offloaded_gib = (longest["peak_host_bytes"] + longest["peak_disk_bytes"]) / GIB
    result = f"{longest['tokens']:,}, with {offloaded_gib:.0f} GiB offloaded"
    name = "Longest context of Qwen3-8B in NF4 on an H100"
    return Check(name, result, f"{PUBLISHED_CONTEXT:,}", longest["tokens"] >= PUBLISHED_CONTEXT)
