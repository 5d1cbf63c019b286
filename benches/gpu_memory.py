"""Checks on the null GPU, whose allocator is libtorch's own, that runs fit their cards and keep to their own."""

import json
import random
import subprocess

from model_shapes import BF16_BYTES, QWEN_1_5B, QWEN_7B, QWEN_8B, QWEN_14B, TINY, ModelShape, write_zero_weights
from null_gpu import run_on_null_gpu
from random_runs import random_run
from report import GIB, Check

NUM_STEPS = 20
TIGHT_FITS = [(QWEN_1_5B, "4090", "24 GB"), (QWEN_8B, "a100-40gb", "40 GB"), (QWEN_14B, "h100", "80 GB")]
MEAN_COMPLETION_TOKENS = 128
LONG_DECODE_TOKENS = 3000
MOST_RESERVED_EXCESS = 0.10
NUM_RANKS = 4
LEAST_GENERATION_SHARE = 0.85


def check(tidepool: str, num_steps: int) -> list[Check]:
    return [
        *(check_ragged_steps(tidepool, shape, card, size, num_steps) for shape, card, size in TIGHT_FITS),
        check_long_decode(tidepool),
        check_contexts(tidepool),
        check_generation_share(tidepool),
    ]


def check_ragged_steps(tidepool: str, shape: ModelShape, card: str, size: str, num_steps: int) -> Check:
    """The shapes and the budget are at their defaults. A reference model adds to what has to take turns on the card."""
    settings = {"algorithm.kl_loss.name": "k2", "rollout.completions_per_prompt": 2}
    generator = random.Random(0)
    prompt_lengths = [generator.randint(32, 512) for _ in range(1024)]
    # One of this many tokens ends a completion.
    machine = {"CARD": card, "COUNT": 1, "VOCABULARY": MEAN_COMPLETION_TOKENS}
    with random_run(shape, prompt_lengths, stop_token=0) as files:
        write_zero_weights(shape.tensors(), files.model)
        run = run_on_null_gpu(tidepool, files.arguments(settings), num_steps, machine)

    num_updated = sum(1 for step in run.steps if step.get("train/grad_norm") and not step.get("train/skipped_updates"))
    num_retries = sum(step.get("memory/retries", 0) for step in run.steps)
    peak_bytes = max((event["reserved_bytes"] for event in run.events("peak")), default=0)
    result = f"{num_updated} steps, {peak_bytes / GIB:.1f} GiB reserved at most, {num_retries:.0f} retries"
    is_met = num_updated == num_steps and not run.events("fault")
    return Check(f"{shape.name} on {size}, ragged lengths", result, f"{num_steps} steps", is_met)


def check_long_decode(tidepool: str) -> Check:
    settings = {
        "rollout.completions_per_prompt": 8,
        "rollout.max_new_tokens": LONG_DECODE_TOKENS + 8,
        # With equal rewards, nothing is trained on.
        "rewards[0].args.pattern": "never",
    }
    with random_run(QWEN_1_5B, [256] * 64) as files:
        write_zero_weights(QWEN_1_5B.tensors(), files.model)
        run = run_on_null_gpu(tidepool, files.arguments(settings), 1, {"CARD": "h100", "COUNT": 1})
    run.require_success()

    measure = f"Reserved over allocated memory, after {LONG_DECODE_TOKENS:,} decoded tokens"
    target = f"at most {1 + MOST_RESERVED_EXCESS:.2f}"
    decode_steps = [mark for mark in run.events("mark") if mark["name"] == "tidepool::decode_step"]
    if len(decode_steps) <= LONG_DECODE_TOKENS:
        return Check(measure, f"only {len(decode_steps)} decode steps", target, met=False)
    reserved = decode_steps[LONG_DECODE_TOKENS]["reserved_bytes"]
    allocated = decode_steps[LONG_DECODE_TOKENS]["allocated_bytes"]
    result = f"{reserved / allocated:.3f} ({reserved / GIB:.2f} against {allocated / GIB:.2f} GiB)"
    return Check(measure, result, target, reserved / allocated <= 1 + MOST_RESERVED_EXCESS)


def check_contexts(tidepool: str) -> Check:
    # Offloading starts the threads that transfer.
    settings = {"devices.ranks": NUM_RANKS, "devices.offload[0]": "optimizer_state", "rollout.max_new_tokens": 16}
    with random_run(TINY, [16] * 64) as files:
        write_zero_weights(TINY.tensors(), files.model)
        run = run_on_null_gpu(tidepool, files.arguments(settings), 2, {"CARD": "h100", "COUNT": NUM_RANKS})

    gpus_by_process = sorted([event["gpu"] for event in log if event["event"] == "context"] for log in run.logs)
    is_met = len(run.steps) == 2 and gpus_by_process == [[gpu] for gpu in range(NUM_RANKS)]
    result = f"{gpus_by_process}, in {len(run.steps)} steps"
    return Check(f"The GPUs on which each of {NUM_RANKS} ranks opens a context", result, "its own", is_met)


def check_generation_share(tidepool: str) -> Check:
    """Generation has the weights and the KV cache. Training's state that merely stays on the card does not count."""
    settings = {
        "algorithm.name": "dapo",
        "rollout.prompts_per_step": 32,
        "rollout.completions_per_prompt": 16,
        "rollout.max_new_tokens": 16384,
    }
    with random_run(QWEN_7B, [256] * 256) as files:
        command = [tidepool, "plan", "--json", "--devices", "H100", *files.arguments(settings)]
        plan = json.loads(subprocess.check_output(command))

    weight_bytes = BF16_BYTES * QWEN_7B.num_parameters
    cache_bytes = plan["shapes"]["kv_cache_tokens"] * QWEN_7B.kv_bytes_per_token
    # The cache is an upper limit, and the batch may not need all of it.
    generation_bytes = min(weight_bytes + cache_bytes, plan["phases"]["generate"]["peak_bytes"])
    share = generation_bytes / plan["budget_bytes"]
    result = f"{share:.1%} of {plan['budget_bytes'] / GIB:.1f} GiB, with a KV cache of {cache_bytes / GIB:.1f} GiB"
    measure = f"Generation's share of the budget in a DAPO plan of {QWEN_7B.name}"
    return Check(measure, result, f"at least {LEAST_GENERATION_SHARE:.0%}", share >= LEAST_GENERATION_SHARE)
