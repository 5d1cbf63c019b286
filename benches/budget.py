"""Checks what a memory budget promises: that it holds, changes no bit, costs little, and is planned for correctly."""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from report import GIB, Check, print_checks
from runs import Run, build_tidepool, overrides, train
from workloads import GSM8K, REPOSITORY, SUMS

BUDGET = "1.5GiB"
MOST_RESIDENT_GIB = 1.5 + 0.7
STREAMING_GIB, STREAMING_STEPS = 1, 4
MOST_SLOWDOWN = 1.4
PLAN_RATIOS = (0.95, 1.15)
MOST_PLAN_S = 2.0
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KL_LOSS = ["--set", 'algorithm.kl_loss=(name: "k3", args: (kl_coef: 0.04))']
SHAPE_SECTIONS = {
    "micro_batch_tokens": "train",
    "vocabulary_slice": "train",
    "recompute": "train",
    "reduce_once": "train",
    "decode_slots": "rollout",
    "kv_cache_tokens": "rollout",
}
"""The config section of each shape that is a setting. A plan also reports choices that cannot be set."""
QWEN_7B = {
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}


def check_budget(gsm8k_data: Path | None) -> bool:
    """Prints a table, and returns whether every target was met."""
    tidepool = build_tidepool()[0]
    checks = _sums_under_budget(tidepool)
    checks.append(_plan_against("`sums`", tidepool, [str(SUMS.config)])[0])
    checks.append(
        _plan_against("`sums`, 360M, 5 steps", tidepool, overrides({"policy.model": LARGER_MODEL, "steps": 5}))[0]
    )
    if gsm8k_data:
        checks += _gsm8k_under_budget(tidepool, gsm8k_data)
    checks.append(_planning_time(tidepool))
    return print_checks(checks)


def check_streaming(num_steps: int) -> list[Check]:
    """Fine-tunes a model whose weights alone exceed the budget. It has no held-out prompts, so nothing is generated."""
    tidepool = build_tidepool()[0]
    changes = {"policy.model": LARGER_MODEL, "steps": num_steps, "data.eval": [], "rewards": []}
    settings = [str(REPOSITORY / "assets/configs/sft.ron"), *overrides(changes | {"checkpoint.at_end": False})]
    tight = [*settings, *overrides({"devices.memory": f"{STREAMING_GIB}GiB"})]
    limited, unlimited = (
        train([tidepool, "run", *one]) for one in (tight, [*settings, *_settled_shapes(tidepool, tight)])
    )
    peak, ample = (max(row["memory/peak_bytes"] for row in run.metrics) / GIB for run in (limited, unlimited))
    slow_s, fast_s = (run.total("timing/step_s") / num_steps for run in (limited, unlimited))
    name, result = f"SFT of 360M under {STREAMING_GIB} GiB", f"{peak:.2f} GiB ({ample:.2f} with no limit)"
    return [
        Check(f"{name}: peak tensors", result, "within the budget", peak <= STREAMING_GIB),
        _same_bits(limited, unlimited),
        Check("Its peak resident memory", f"{limited.peak_resident_bytes / GIB:.2f} GiB"),
        Check("Its step time", f"{slow_s:.1f} s ({fast_s:.1f} with no limit)"),
    ]


def _sums_under_budget(tidepool: str) -> list[Check]:
    settings = [*KL_LOSS, *overrides({"devices.memory": BUDGET})]
    plan_check, limited = _plan_against(f"`sums` with KL under {BUDGET}", tidepool, settings)
    unlimited = train([tidepool, "run", *KL_LOSS, *_settled_shapes(tidepool, settings)])
    resident_gib = limited.peak_resident_bytes / GIB
    return [
        Check(
            f"`sums` with KL: peak resident memory under {BUDGET}",
            f"{resident_gib:.2f} GiB ({unlimited.peak_resident_bytes / GIB:.2f} with no limit)",
            f"under {MOST_RESIDENT_GIB:g} GiB",
            resident_gib < MOST_RESIDENT_GIB,
        ),
        _same_bits(limited, unlimited),
        plan_check,
    ]


def _settled_shapes(tidepool: str, settings: list[str]) -> list[str]:
    """Arguments that give another run the shapes which the plan chooses for `settings`."""
    shapes = _plan(tidepool, settings)["shapes"]
    assert isinstance(shapes, dict)
    return overrides({f"{section}.{name}": shapes[name] for name, section in SHAPE_SECTIONS.items()})


def _same_bits(limited: Run, unlimited: Run) -> Check:
    is_same = limited.model_digest is not None and limited.model_digest == unlimited.model_digest
    return Check(
        "Its final weights, against no limit", "the same" if is_same else "different", "the same bits", is_same
    )


def _gsm8k_under_budget(tidepool: str, data: Path) -> list[Check]:
    settings = [str(GSM8K.config), *overrides({"data.train": [str(data.resolve())]})]
    plan_check, unlimited = _plan_against("`gsm8k`", tidepool, settings)
    limited = train([tidepool, "run", *settings, *overrides({"devices.memory": BUDGET})])
    # The shapes differ, so the completions may too.
    tight, ample = _ms_per_token(limited), _ms_per_token(unlimited)
    result = f"{tight / ample:.2f}x ({tight:.1f} against {ample:.1f} ms a token)"
    slowdown = Check(
        f"`gsm8k`: step time under {BUDGET}", result, f"at most {MOST_SLOWDOWN}x", tight / ample <= MOST_SLOWDOWN
    )
    return [plan_check, slowdown]


def _ms_per_token(run: Run) -> float:
    steps = run.metrics[1:]
    num_tokens = sum(step["train/mean_gen_tokens_per_sample"] for step in steps) * GSM8K.completions_per_step
    return 1000 * sum(step["timing/step_s"] for step in steps) / num_tokens


def _plan(tidepool: str, settings: list[str]) -> dict[str, object]:
    plan: dict[str, object] = json.loads(subprocess.check_output([tidepool, "plan", "--json", *settings]))
    return plan


def _plan_against(name: str, tidepool: str, settings: list[str]) -> tuple[Check, Run]:
    planned = _plan(tidepool, settings)["peak_bytes"]
    assert isinstance(planned, int)
    run = train([tidepool, "run", *settings])
    measured = max(step["memory/peak_bytes"] for step in run.metrics)
    (low, high), ratio = PLAN_RATIOS, planned / measured
    result = f"{ratio:.3f} ({planned / GIB:.2f} against {measured / GIB:.2f} GiB)"
    return Check(f"Planned over measured peak: {name}", result, f"{low} to {high}", low <= ratio <= high), run


def _planning_time(tidepool: str) -> Check:
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as folder:
        (Path(folder) / "config.json").write_text(json.dumps(QWEN_7B), encoding="utf-8")
        settings = overrides({"policy.model": folder, "policy.precision": "Auto", "rollout.max_new_tokens": 1024})
        started = time.perf_counter()
        _plan(tidepool, [*KL_LOSS, *settings, "--devices", "H100"])
        seconds = time.perf_counter() - started
    measure = "Planning a 7B model for an H100, 64 completions of 1,024 tokens"
    return Check(measure, f"{seconds:.2f} s", f"under {MOST_PLAN_S:g} s", seconds < MOST_PLAN_S)
