"""Times each part of a step by itself, through runs that are shaped so that one phase is that part alone."""

import json
import random
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

from inspection import time_ticks
from report import Check, print_checks
from runs import Run, build_tidepool, ceiling_gflops, overrides, train
from workloads import GSM8K

PROMPT_WORDS, NUM_STEPS = 60, 3
WORDS = ("the", "farmer", "sells", "each", "apple", "and", "buys", "more", "than", "before", "how", "many")
DECODE_SHARE, TRAINING_SHARE = 0.60, 0.75
# Nearly random tokens: no sequence ends early, and the reward differs within every group.
ENDLESS = ["--set", "rollout.temperature=4", "--set", 'rewards=[(name: "regex", args: (pattern: "^ "))]']


def check_parts(model: str) -> bool:
    """Prints a table, and returns whether every target was met."""
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        settings = {"policy.model": model, "data.train": [_write_prompts(Path(scratch))], "checkpoint.at_end": False}
        command = [
            *build_tidepool(),
            str(GSM8K.config),
            *ENDLESS,
            *overrides(settings | {"steps": NUM_STEPS, "train.recompute": False}),
        ]
        # A shared machine's speed drifts, so the higher of the ceilings before and after counts.
        ceiling, whole = ceiling_gflops(), train(command)
        ceiling = max(ceiling, ceiling_gflops())
        one_token = [*command, *overrides({"rollout.max_new_tokens": 1})]
        prompts_only = train(one_token)
        prefill = train([*one_token, *overrides({"rollout.prompts_per_step": 24})])
        transfers = _transfers(one_token, Path(scratch))
    forward, training = _work(whole, "score", "reference"), _work(whole, "train", "train")
    decode = _less(_work(whole, "generate", "generate"), _work(prompts_only, "generate", "generate"))
    live = whole.total("sample/generated_tokens") / len(whole.steps) / GSM8K.max_new_tokens
    return print_checks(
        [
            Check("The ceiling: libtorch's product of 2,048 x 576 by 576 x 3,072", f"{ceiling:.0f} GFLOP/s"),
            _rate(f"Decode, {live:.1f} sequences on average", decode, ceiling, DECODE_SHARE),
            _rate("Prefill", _work(prefill, "generate", "generate"), ceiling),
            _rate("Forward pass", forward, ceiling),
            _rate("Backward pass", _less(training, forward), ceiling),
            _rate("Training pass", training, ceiling, TRAINING_SHARE),
            Check("Clipping and AdamW", f"{1000 * whole.steps[-1]['timing/update_s']:.0f} ms"),
            *transfers,
            Check("A tick with 10,000 shards", f"{1000 * mean(time_ticks()):.2f} ms"),
        ]
    )


def _write_prompts(folder: Path) -> str:
    draw, path = random.Random(0), folder / "prompts.jsonl"
    rows = [{"question": " ".join(draw.choices(WORDS, k=PROMPT_WORDS)), "answer": "0"} for _ in range(64)]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")
    return str(path)


def _work(run: Run, arithmetic: str, phase: str) -> tuple[float, float]:
    """Leaves out the first step, which also faults its memory in."""
    steps = run.steps[1:]
    return sum(one[f"timing/{arithmetic}_flops"] for one in steps), sum(one[f"timing/{phase}_s"] for one in steps)


def _less(whole: tuple[float, float], part: tuple[float, float]) -> tuple[float, float]:
    return whole[0] - part[0], whole[1] - part[1]


def _rate(measure: str, work: tuple[float, float], ceiling: float, least_share: float = 0.0) -> Check:
    gflops = work[0] / work[1] / 1e9
    share, target = gflops / ceiling, f"{least_share:.0%}" if least_share else ""
    return Check(measure, f"{gflops:.0f} GFLOP/s, {share:.0%} of the ceiling", target, share >= least_share)


def _transfers(command: list[str], scratch: Path) -> list[Check]:
    """Each tier's rates, from the trace of a run that offloads its optimizer state there."""
    checks = []
    for tier, host_memory in (("host", "8GiB"), ("disk", "0B")):
        out, settings = scratch / tier, {"devices.offload": ["optimizer_state"], "devices.host_memory": host_memory}
        subprocess.run([*command, *overrides(settings), "--out", out], check=True, stdout=subprocess.DEVNULL)
        subprocess.run([command[0], "trace", out, "--to", out / "trace.json"], check=True, stdout=subprocess.DEVNULL)
        events = json.loads((out / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
        for direction, end in (("to", f" to {tier}"), ("from", " to device")):
            moves = [one for one in events if one["name"].endswith(end) and one["args"]["is_copied"]]
            rate = sum(one["args"]["bytes"] for one in moves) / sum(one["dur"] for one in moves) / 1000
            checks.append(Check(f"Transfers {direction} {tier}", f"{rate:.1f} GB/s"))
    return checks
