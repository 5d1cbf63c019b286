"""Says where the modelled time of a whole step goes on the null H100: dense, with LoRA, and with experts."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

from gpu_families import SHAPES, mixture_layer, write_config_and_weights
from gpu_trace import Trace, trace_steps
from model_shapes import QWEN_8B, write_zero_weights
from random_runs import random_run
from report import markdown_table
from workloads import COMPLETIONS_PER_PROMPT, REASONING

# Every layer of the mixture is alike, and loading all 48 would take minutes.
MIXTURE_LAYERS = 12
OPERATORS_SHOWN = 14
STEP = {
    "rollout.prompts_per_step": REASONING.prompts_per_step,
    "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
    "rollout.max_new_tokens": REASONING.completion_tokens,
}
LORA = {"policy.lora.rank": 16}
PROMPT_LENGTHS = [REASONING.prompt_tokens] * 4 * REASONING.prompts_per_step


def report(tidepool: str) -> None:
    shape = REASONING.shape
    with random_run(shape, PROMPT_LENGTHS) as files:
        write_zero_weights(shape.tensors(), files.model)
        _print(shape.name, trace_steps(tidepool, files, STEP, 1, shape.num_tokens))
        _print(f"{shape.name} with LoRA", trace_steps(tidepool, files, STEP | LORA, 1, shape.num_tokens))
    _print(f"{MIXTURE_LAYERS} layers of Qwen3-30B-A3B with LoRA", _trace_mixture(tidepool))


def _trace_mixture(tidepool: str) -> Trace:
    config = json.loads((SHAPES / "qwen3_30b_a3b/config.json").read_text(encoding="utf-8"))
    config["num_hidden_layers"] = MIXTURE_LAYERS
    # Only its vocabulary counts, for the tokenizer and the prompts.
    shape = replace(QWEN_8B, vocab_size=config["vocab_size"], num_tokens=config["vocab_size"])
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch, random_run(shape, PROMPT_LENGTHS) as files:
        config_file = Path(scratch) / "config.json"
        config_file.write_text(json.dumps(config), encoding="utf-8")
        write_config_and_weights(config_file, mixture_layer, files.model)
        return trace_steps(tidepool, files, STEP | LORA, 1, shape.num_tokens - 1)


def _print(name: str, trace: Trace) -> None:
    total = trace.total_seconds
    phases = ", ".join(f"{phase} {trace.phase_seconds(phase):.2f} s" for phase in trace.seconds)
    operators = [(seconds, phase, name) for phase, own in trace.seconds.items() for name, seconds in own.items()]
    slowest = sorted(operators, reverse=True)[:OPERATORS_SHOWN]
    rows = [[phase, f"`{name}`", f"{seconds:.3f}", f"{seconds / total:.1%}"] for seconds, phase, name in slowest]
    table = markdown_table(["Phase", "Operator", "Modelled s", "Share"], rows)
    print(f"{name}: a modelled step of {total:.2f} s ({phases}).\n\n{table}\n", flush=True)
