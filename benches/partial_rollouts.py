"""Compares partial rollouts with whole ones: in modelled speed on the null H100, and in learning on a CPU."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean

from gpu_trace import GENERATION_PHASES, Trace, trace_steps
from model_shapes import write_zero_weights
from random_runs import RandomRun, random_run
from report import Check
from runs import X, build_tidepool, finished_steps, overrides, train
from workloads import COMPLETIONS_PER_PROMPT, REASONING, SUMS

MEDIAN_TOKENS = 600
RAGGED = {
    "rollout.prompts_per_step": REASONING.prompts_per_step,
    "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
    "rollout.max_new_tokens": 8192,
    "plugins": {"log_normal_lengths": {"median": MEDIAN_TOKENS, "sigma": 1.0}},
}
PARTIAL: dict[str, object] = {"rollout.partial": {}}
WHOLE_STEPS = 12
# A partial run ends with work on groups that it has not trained on. That counts against it, less so over more steps.
PARTIAL_STEPS = 40
LEAST_SPEEDUP = 1.5

SEEDS = (0, 1, 2)
LONGER_SUMS = {"rollout.max_new_tokens": 48, "eval.before_training": False, "eval.every_steps": SUMS.num_steps}
METRIC = "eval/last_number"
# Seeds of one setting differ by about this much.
MOST_SHORTFALL = 0.05
KILLED_AFTER_STEPS = 7


def check_ragged() -> list[Check]:
    tidepool = _build_with_lengths_plugin()
    shape = REASONING.shape
    num_prompts = (PARTIAL_STEPS + 3) * REASONING.prompts_per_step
    with random_run(shape, [REASONING.prompt_tokens] * num_prompts) as files:
        write_zero_weights(shape.tensors(), files.model)
        planned = _planned_speedup(tidepool, files)
        whole = trace_steps(tidepool, files, RAGGED, WHOLE_STEPS, shape.num_tokens)
        partial = trace_steps(tidepool, files, RAGGED | PARTIAL, PARTIAL_STEPS, shape.num_tokens)
    speedup = _tokens_per_second(partial) / _tokens_per_second(whole)
    return [
        *_describe("Whole", whole),
        *_describe("Partial", partial),
        Check("Partial over whole", f"{speedup:.2f}x", f"at least {LEAST_SPEEDUP}x", speedup >= LEAST_SPEEDUP),
        Check("The same, as `tidepool plan` estimates it", f"{planned:.2f}x"),
    ]


def _build_with_lengths_plugin() -> str:
    command = [X, "cargo", "build", "--release", "--locked", "--package", "tidepool", "--bench", "ragged"]
    output = subprocess.check_output([*command, "--message-format", "json-render-diagnostics"], text=True)
    messages = [json.loads(line) for line in output.splitlines()]
    return str(next(one["executable"] for one in messages if one.get("target", {}).get("name") == "ragged"))


def _planned_speedup(tidepool: str, files: RandomRun) -> float:
    options = ["--devices", "H100", "--median-length", str(MEDIAN_TOKENS), "--json"]
    plan = json.loads(subprocess.check_output([tidepool, "plan", *files.arguments(RAGGED), *options]))
    uneven = plan["estimate"]["uneven_lengths"]
    return float(uneven["whole"]["step_s"] / uneven["partial"]["step_s"])


def _tokens_per_second(trace: Trace) -> float:
    """Only the tokens that were trained on count."""
    return trace.mean("sample/generated_tokens") * len(trace.steps) / trace.total_seconds


def _describe(name: str, trace: Trace) -> list[Check]:
    num_steps = len(trace.steps)
    generation_s = trace.phase_seconds(*GENERATION_PHASES) / num_steps
    passes = sum(trace.passes[phase] for phase in GENERATION_PHASES) / num_steps
    figures = {
        "modelled tokens a second": f"{_tokens_per_second(trace):,.0f}",
        "modelled step": f"{trace.total_seconds / num_steps:.1f} s, of which {generation_s:.1f} s generate",
        "passes in a round": f"{passes:,.0f}",
        "idle decode slots": f"{trace.mean('timing/idle_slot_fraction'):.0%}",
        "mean length": f"{trace.mean('train/mean_gen_tokens_per_sample'):.0f}",
        "stale tokens": f"{trace.mean('sample/stale_token_fraction'):.0%}",
        "mean staleness of a group": f"{trace.mean('sample/model_version_drift/mean'):.2f}",
    }
    return [Check(f"{name}: {measure}", result) for measure, result in figures.items()]


def check_learning() -> list[Check]:
    command = [*build_tidepool(), str(SUMS.config), *overrides(LONGER_SUMS)]
    checks = []
    accuracies = {}
    runs = {}
    for name, settings in (("Whole", {}), ("Partial", PARTIAL)):
        runs[name] = [train([*command, *overrides({"seed": seed, **settings})]) for seed in SEEDS]
        accuracies[name] = [run.metrics[-1][METRIC] for run in runs[name]]
        stale = mean(run.total("sample/stale_token_fraction") / len(run.steps) for run in runs[name])
        checks += [
            Check(f"{name}: held-out accuracy by seed", ", ".join(f"{one:.3f}" for one in accuracies[name])),
            Check(f"{name}: stale tokens", f"{stale:.0%}"),
            Check(f"{name}: mean time of a run", f"{mean(run.total('timing/step_s') for run in runs[name]):.0f} s"),
        ]
    gap = mean(accuracies["Partial"]) - mean(accuracies["Whole"])
    resumed_digest = _digest_after_kill([*command, *overrides({"seed": SEEDS[0], **PARTIAL})])
    is_same = resumed_digest == runs["Partial"][0].model_digest
    return [
        *checks,
        Check(
            "Partial less whole, in mean accuracy", f"{gap:+.3f}", f"at least -{MOST_SHORTFALL}", gap >= -MOST_SHORTFALL
        ),
        Check("Final weights after `kill -9`", "the same bits" if is_same else "different", "the same bits", is_same),
    ]


def _digest_after_kill(command: list[str]) -> str | None:
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        out = Path(scratch) / "run"
        command = [*command, *overrides({"checkpoint.every_steps": 5})]
        with subprocess.Popen([*command, "--out", str(out)], stdout=sys.stderr) as child:
            while child.poll() is None and len(finished_steps(out)) < KILLED_AFTER_STEPS:
                time.sleep(0.1)
            child.kill()
        if not list(out.glob("checkpoints/*/state/waiting_groups.ron")):
            sys.exit("bench: the killed run left no checkpoint with waiting groups")
        return train(command, out).model_digest
