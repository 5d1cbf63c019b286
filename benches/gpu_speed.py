"""Times the `reasoning` workload on a real GPU: each phase beside its floor, and the step beside TRL's."""

import json
import subprocess
import sys
from dataclasses import dataclass
from statistics import mean

from random_runs import random_run
from report import Check
from runs import install_trl, train, train_steps
from workloads import COMPLETIONS_PER_PROMPT, GpuWorkload

NUM_STEPS = 3
# The first step compiles kernels and grows the allocator's cache, on both sides.
NUM_WARM_UP_STEPS = 1
LEAST_GENERATE_SHARE = 0.70
LEAST_TRAIN_SHARE = 0.45
LEAST_SPEEDUP = 5.0
# AdamW reads a weight, its gradient and two moments in f32. It writes three of those, and the weight in bf16.
UPDATE_BYTES_PER_PARAMETER = 4 * 4 + 3 * 4 + 2


@dataclass(frozen=True)
class Ceiling:
    device: str
    is_gpu: bool
    bytes_per_s: float
    flops_per_s: float
    has_vllm: bool


def check(tidepool: str, workload: GpuWorkload, num_steps: int) -> list[Check]:
    ceiling = Ceiling(**json.loads(subprocess.check_output(install_trl("gpu_ceiling.py"))))
    if workload.needs_gpu and not ceiling.is_gpu:
        sys.exit("bench: `reasoning` needs a GPU, and torch finds none; --tiny tries it at a size for a CPU")
    ours, theirs = _run_both(tidepool, workload, NUM_WARM_UP_STEPS + num_steps, ceiling)

    checks = [Check(ceiling.device, f"{ceiling.bytes_per_s / 1e9:,.0f} GB/s, {ceiling.flops_per_s / 1e12:.3g} TFLOP/s")]
    least_shares = {"generate": LEAST_GENERATE_SHARE, "train": LEAST_TRAIN_SHARE}
    for phase, floor_s in _floors_s(workload, ceiling).items():
        seconds = mean(step[f"timing/{phase}_s"] for step in ours)
        share = floor_s / seconds
        least = least_shares.get(phase, 0)
        result = f"{seconds:.3g} s, of which its floor is {share:.0%}"
        checks.append(Check(phase.capitalize(), result, f"at least {least:.0%}" if least else "", share >= least))

    our_s = mean(step["timing/step_s"] for step in ours)
    their_s = mean(step["timing/step_s"] for step in theirs)
    peer = "TRL with vLLM" if ceiling.has_vllm else "TRL"
    speedup = their_s / our_s
    result = f"{our_s:.3g} s against {their_s:.3g} s: {speedup:.2f}x"
    checks.append(Check(f"A step, beside {peer}", result, f"at least {LEAST_SPEEDUP:g}x", speedup >= LEAST_SPEEDUP))
    # The targets say nothing of a tiny model.
    return checks if workload.needs_gpu else [Check(check.measure, check.result) for check in checks]


def _run_both(
    tidepool: str, workload: GpuWorkload, num_steps: int, ceiling: Ceiling
) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    """The metrics of Tidepool's steps and of TRL's, after the warm-up."""
    settings = {
        "policy.load_weights": False,
        "policy.precision": "Bf16",
        "devices.kind": "Cuda" if ceiling.is_gpu else "Cpu",
        "rollout.prompts_per_step": workload.prompts_per_step,
        "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
        "rollout.max_new_tokens": workload.completion_tokens,
    }
    with random_run(workload.shape, [workload.prompt_tokens] * workload.prompts_per_step * num_steps) as files:
        ours = train_steps([tidepool, "run", *files.arguments(settings)], num_steps, {})
        _require_full_steps("Tidepool", ours, workload, num_steps)
        options = ["--model", str(files.model), "--data", str(files.prompts), "--steps", str(num_steps)]
        vllm = ["--vllm"] if ceiling.has_vllm else []
        theirs = train([*install_trl("trl_gpu_peer.py"), workload.name, *options, *vllm]).steps
        _require_full_steps("TRL", theirs, workload, num_steps)
    return ours[NUM_WARM_UP_STEPS:], theirs[NUM_WARM_UP_STEPS:]


def _require_full_steps(side: str, steps: list[dict[str, float]], workload: GpuWorkload, num_steps: int) -> None:
    """A side that samples less would look fast."""
    if len(steps) < num_steps:
        sys.exit(f"bench: {side} finished only {len(steps)} of {num_steps} steps")
    if any(step["train/mean_gen_tokens_per_sample"] != workload.completion_tokens for step in steps):
        sys.exit(f"bench: not all of {side}'s completions have {workload.completion_tokens} tokens")


def _floors_s(workload: GpuWorkload, ceiling: Ceiling) -> dict[str, float]:
    shape = workload.shape
    prompt_tokens = workload.prompts_per_step * workload.prompt_tokens
    prefill_flops = 2 * shape.layer_parameters * prompt_tokens
    # The prefill gives each completion its first token.
    decode_bytes = sum(
        shape.least_decode_bytes(prompt_tokens + workload.completions_per_step * num_sampled)
        for num_sampled in range(1, workload.completion_tokens)
    )
    group_flops = shape.training_flops(workload.prompt_tokens, COMPLETIONS_PER_PROMPT, workload.completion_tokens)
    return {
        "generate": prefill_flops / ceiling.flops_per_s + decode_bytes / ceiling.bytes_per_s,
        "train": workload.prompts_per_step * group_flops / ceiling.flops_per_s,
        "update": UPDATE_BYTES_PER_PARAMETER * shape.num_parameters / ceiling.bytes_per_s,
    }
