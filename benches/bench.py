"""Runs Tidepool and TRL one after the other and compares time and memory, or checks one of the other targets.

Exits with status 1 if a target is missed. Use a machine that is otherwise idle: TRL takes about 25 minutes on 2 cores.
`ragged`, `ticks` and those with `gpu` in their names count on a stand-in. `reasoning` needs a real GPU.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path

import budget
import busy_cores
import checkpoint
import dashboard
import decoding
import gpu_counts
import gpu_families
import gpu_memory
import gpu_speed
import gpu_steps
import inspection
import large_data
import learning
import partial_rollouts
import parts
import python_loss
import quantised_runs
import real_sizes
import recipes
import scaling
import small_gpu
from report import compare, comparison_table, describe_cpu, describe_work, phase_table, print_checks
from runs import build_tidepool, ceiling_gflops, write_random_hybrid
from speed import Figures, Trial, measure_tidepool, measure_trl
from startup import check_startup
from vllm_peer import check_vllm
from workloads import GSM8K, MODEL, REASONING, SHAPES, SHAPES_DATA, SUMS, SUMS_DATA, TINY_REASONING, WORKLOADS

SIDES = {"tidepool": measure_tidepool, "trl": measure_trl}
NAMES = [*WORKLOADS, "parts", "startup", "prompts", "ranks", "vllm"]
NAMES += ["learning", "budget", "streaming", "checkpoint", "lora", "recipes", "inspection", "data"]
NAMES += ["planning", "estimate", "busy", "quantised", "python-loss", "agent", "vision", "dashboard"]
NAMES += ["decode", "ragged", "partial"]
GPU_NAMES = ["gpu", "gpu-steps", "gpu-families", "gpu-memory", "small-gpu", "ticks", "reasoning"]
NAMES += GPU_NAMES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./x bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: sums gsm8k startup)"
    )
    parser.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K's train.jsonl, which is not shipped")
    parser.add_argument("--only", choices=SIDES, help="run one side of the workloads, and print its figures as JSON")
    parser.add_argument("--steps", type=int, help="steps to train, in place of each benchmark's own number")
    parser.add_argument("--model", default=MODEL, help="hub id or folder for the workloads (default: %(default)s)")
    parser.add_argument("--vllm", metavar="URL", help="a vLLM server that holds the model, for `vllm`")
    parser.add_argument("--llama", type=Path, metavar="FILE", help="llama.cpp's llama-batched-bench, for `decode`")
    parser.add_argument("--binary", type=Path, metavar="FILE", help="for the GPU benchmarks, in place of a build")
    parser.add_argument("--json", action="store_true", help="print the figures of `gpu` as JSON")
    parser.add_argument("--tiny", action="store_true", help="try `reasoning` at a tiny size, which a CPU can run")
    arguments = parser.parse_args()
    arguments.names = arguments.names or [SUMS.name, GSM8K.name, "startup"]
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no benchmark is named {unknown[0]}; choose from {', '.join(NAMES)}")
    if arguments.gsm8k and not arguments.gsm8k.is_file():
        parser.error(f"--gsm8k: {arguments.gsm8k} is not a file")
    if not arguments.gsm8k and (needy := {"ranks", "vllm", "estimate", "python-loss"} & set(arguments.names)):
        parser.error(f"{min(needy)} needs --gsm8k PATH/train.jsonl")
    if "vllm" in arguments.names and not arguments.vllm:
        parser.error("vllm needs --vllm URL")
    if "decode" in arguments.names and not (arguments.llama and arguments.llama.is_file()):
        parser.error("decode needs --llama PATH/llama-batched-bench; conda-forge's llama.cpp has that program")
    if arguments.binary and not set(arguments.names) <= set(GPU_NAMES):
        parser.error(f"--binary is only for {', '.join(GPU_NAMES)}")
    if arguments.binary and not (arguments.binary.is_file() and os.access(arguments.binary, os.X_OK)):
        parser.error(f"--binary: {arguments.binary} is not a program")
    if arguments.json and arguments.names != ["gpu"]:
        parser.error("--json is only for `gpu`, on its own")
    if arguments.tiny and "reasoning" not in arguments.names:
        parser.error("--tiny is only for `reasoning`")
    # Tidepool would look for a relative path beside its config file.
    if Path(arguments.model).is_dir():
        arguments.model = str(Path(arguments.model).resolve())
    if arguments.steps is not None and arguments.steps < 1:
        parser.error("--steps must be at least 1")
    return arguments


def plan_trials(arguments: argparse.Namespace, names: Collection[str]) -> list[Trial]:
    trials = []
    for workload in WORKLOADS.values():
        data = {GSM8K: arguments.gsm8k, SHAPES: SHAPES_DATA}.get(workload, SUMS_DATA)
        if workload.name not in names:
            continue
        if data is None:
            print(f"bench: skipping {workload.name}; pass --gsm8k PATH/train.jsonl to run it", file=sys.stderr)
            continue
        model = workload.model if arguments.model == MODEL else arguments.model
        trials.append(
            Trial(workload, model or write_random_hybrid(), data.resolve(), arguments.steps or workload.num_steps)
        )
    return trials


def print_one_side(trials: list[Trial], measure: Callable[[Trial], Figures]) -> None:
    for trial in trials:
        print(json.dumps({"workload": trial.workload.name, "cpu": describe_cpu()} | asdict(measure(trial))), flush=True)


def check_speed(trials: list[Trial]) -> bool:
    ceiling, ours, comparisons = ceiling_gflops(), [], []
    for trial in trials:
        ours.append((trial, measure_tidepool(trial)))
        theirs = measure_trl(trial)
        comparisons += compare(*ours[-1], theirs)
        print(f"{describe_work(*ours[-1], theirs)}\n")
    models = " and ".join(dict.fromkeys(trial.model for trial in trials))
    print(f"{models} on {describe_cpu()}.\n\n{comparison_table(comparisons)}\n")
    print(
        f"In brackets, the share of a ceiling of {ceiling:.0f} GFLOP/s.\n\n{phase_table(ours, ceiling)}\n", flush=True
    )
    return all(row.met for row in comparisons)


def check_gpu(arguments: argparse.Namespace) -> list[bool]:
    if not set(arguments.names) & set(GPU_NAMES):
        return []
    tidepool = str(arguments.binary.resolve()) if arguments.binary else build_tidepool()[0]
    results = []
    if "gpu" in arguments.names:
        figures = gpu_counts.measure(tidepool)
        checks = gpu_counts.check(figures)
        if arguments.json:
            print(json.dumps(asdict(figures), indent=2))
        else:
            print_checks(checks)
            print(gpu_counts.breakdown(figures))
        results.append(all(check.met for check in checks))
    if "gpu-steps" in arguments.names:
        gpu_steps.report(tidepool)
    if "gpu-families" in arguments.names:
        results.append(print_checks(gpu_families.check(tidepool)))
    if "gpu-memory" in arguments.names:
        results.append(print_checks(gpu_memory.check(tidepool, arguments.steps or gpu_memory.NUM_STEPS)))
    if "small-gpu" in arguments.names:
        results.append(print_checks(small_gpu.check(tidepool)))
    if "ticks" in arguments.names:
        results.append(print_checks(real_sizes.check_ticks(tidepool)))
    if "reasoning" in arguments.names:
        workload = TINY_REASONING if arguments.tiny else REASONING
        results.append(print_checks(gpu_speed.check(tidepool, workload, arguments.steps or gpu_speed.NUM_STEPS)))
    return results


def main() -> None:
    arguments = parse_arguments()
    results = check_gpu(arguments)
    # The other targets are for the CPU, and TRL runs there; Tidepool must not take a GPU that happens to be present.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    trials = plan_trials(arguments, arguments.names)
    if arguments.only:
        print_one_side(trials, SIDES[arguments.only])
    elif trials:
        results.append(check_speed(trials))
    if "parts" in arguments.names:
        results.append(parts.check_parts(arguments.model))
    if "decode" in arguments.names:
        results.append(print_checks(decoding.check_decoding(arguments.llama.resolve())))
    if "ragged" in arguments.names:
        results.append(print_checks(partial_rollouts.check_ragged()))
    if "partial" in arguments.names:
        results.append(print_checks(partial_rollouts.check_learning()))
    if "startup" in arguments.names and not arguments.only:
        results.append(print_checks([check_startup(arguments.model)]))
    if "prompts" in arguments.names:
        trials = plan_trials(arguments, [SUMS.name, GSM8K.name])
        results += [print_checks(scaling.check_prompts(trial)) for trial in trials]
    if "ranks" in arguments.names:
        results.append(print_checks(scaling.check_ranks(*plan_trials(arguments, [GSM8K.name]))))
    if "vllm" in arguments.names:
        results.append(print_checks(check_vllm(plan_trials(arguments, [GSM8K.name])[0], arguments.vllm)))
    if "streaming" in arguments.names:
        results.append(print_checks(budget.check_streaming(arguments.steps or budget.STREAMING_STEPS)))
    if "learning" in arguments.names:
        results.append(learning.check_learning(arguments.steps or learning.NUM_STEPS))
    if "budget" in arguments.names:
        results.append(budget.check_budget(arguments.gsm8k))
    if "checkpoint" in arguments.names:
        results.append(checkpoint.check_checkpoint(max(arguments.steps or checkpoint.NUM_STEPS, 2)))
    if "lora" in arguments.names:
        results.append(checkpoint.check_lora())
    if "quantised" in arguments.names:
        results.append(print_checks(quantised_runs.check()))
    if "python-loss" in arguments.names:
        results.append(python_loss.check_python_loss(arguments.gsm8k, arguments.steps or GSM8K.num_steps))
    if "agent" in arguments.names:
        results.append(recipes.check_agent())
    if "vision" in arguments.names:
        results.append(recipes.check_vision())
    if "recipes" in arguments.names:
        results.append(recipes.check_recipes())
    if "dashboard" in arguments.names:
        results.append(dashboard.check_dashboard())
    if "inspection" in arguments.names:
        results.append(inspection.check_inspection(max(arguments.steps or inspection.NUM_STEPS, 3)))
    if "data" in arguments.names:
        results.append(print_checks(large_data.check_large_data()))
    if "planning" in arguments.names:
        results.append(print_checks(real_sizes.check_planning(build_tidepool()[0])))
    if "estimate" in arguments.names:
        results.append(print_checks(real_sizes.check_estimate(build_tidepool()[0], arguments.gsm8k)))
    if "busy" in arguments.names:
        results.append(print_checks(busy_cores.check_busy_cores(build_tidepool()[0])))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
