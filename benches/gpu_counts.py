"""Counts the work of a decode step and of a training micro-batch on the null H100, and models their time."""

import sys
from collections import defaultdict
from dataclasses import dataclass

from model_shapes import write_zero_weights
from null_gpu import Event, run_on_null_gpu, split_at_marks
from random_runs import random_run
from report import Check, markdown_table
from workloads import COMPLETIONS_PER_PROMPT, REASONING

SHAPE = REASONING.shape
PROMPT_TOKENS = REASONING.prompt_tokens
DECODE_CONTEXT_TOKENS = 1024
MICRO_BATCH_TOKENS = 4096

# What an H100 is assumed to sustain. docs/benchmarks.md states these.
BYTES_PER_S = 2.8e12
HOST_LINK_BYTES_PER_S = 50e9
FLOPS_PER_S = {
    "product": 650e12,
    "unaligned_product": 130e12,
    "attention": 150e12,
    "f32": 50e12,
}
LEAST_KERNEL_S = 2e-6
PEAK_FLOPS_PER_S = 989e12


@dataclass(frozen=True)
class OperatorCounts:
    name: str
    kernels: int
    bytes: int
    modelled_ms: float


@dataclass(frozen=True)
class Counts:
    host_launches: int
    kernels: int
    host_waits: int
    bytes: int
    flops: int
    modelled_ms: float
    operators: list[OperatorCounts]
    """From the slowest to the fastest."""


@dataclass(frozen=True)
class DecodeCounts(Counts):
    rows: int
    mean_context_tokens: float
    least_bytes: int


@dataclass(frozen=True)
class TrainCounts(Counts):
    tokens: int
    model_flops: int
    modelled_mfu: float


@dataclass(frozen=True)
class Figures:
    model: str
    decode: DecodeCounts
    train: TrainCounts


def measure(tidepool: str) -> Figures:
    return Figures(SHAPE.name, _measure_decode(tidepool), _measure_training(tidepool))


def check(figures: Figures) -> list[Check]:
    decode = figures.decode
    train = figures.train
    excess = decode.bytes / decode.least_bytes
    moved = f"{decode.bytes / 1e9:.2f} GB, {excess:.2f}x the least ({decode.least_bytes / 1e9:.2f} GB)"
    return [
        _at_most("Decode step: host launches", decode.host_launches, 4),
        _at_most("Decode step: kernels", decode.kernels, 400),
        _at_most("Decode step: host waits", decode.host_waits, 1),
        Check("Decode step: bytes", moved, "at most 1.3x", excess <= 1.3),
        Check("Decode step: modelled time", f"{decode.modelled_ms:.2f} ms"),
        _at_most("Micro-batch: kernels", train.kernels, 1800),
        _at_most("Micro-batch: host waits", train.host_waits, 2),
        Check("Micro-batch: bytes", f"{train.bytes / 1e9:.1f} GB"),
        Check("Micro-batch: modelled time", f"{train.modelled_ms:.1f} ms"),
        Check("Micro-batch: modelled MFU", f"{train.modelled_mfu:.3f}", "at least 0.45", train.modelled_mfu >= 0.45),
    ]


def breakdown(figures: Figures) -> str:
    tables = []
    for phase, counts in (("Decode step", figures.decode), ("Micro-batch", figures.train)):
        rows = [
            [f"`{operator.name}`", str(operator.kernels), f"{operator.bytes / 1e9:.2f}", f"{operator.modelled_ms:.2f}"]
            for operator in counts.operators
        ]
        tables.append(markdown_table([phase, "Kernels", "GB", "Modelled ms"], rows))
    return "\n\n".join(tables)


def _at_most(measure: str, count: int, most: int) -> Check:
    return Check(measure, f"{count:,}", f"at most {most:,}", count <= most)


def _trace(tidepool: str, num_prompts: int, settings: dict[str, object]) -> list[Event]:
    """The events of one step."""
    common = {
        "policy.precision": "Bf16",
        "rollout.prompts_per_step": num_prompts,
        "rollout.completions_per_prompt": COMPLETIONS_PER_PROMPT,
    }
    # With this many tokens to draw from, a group's completions share nothing but their prompt.
    machine = {"CARD": "h100", "COUNT": 1, "TRACE": 1, "VOCABULARY": SHAPE.num_tokens}
    with random_run(SHAPE, [PROMPT_TOKENS] * 4 * num_prompts) as files:
        write_zero_weights(SHAPE.tensors(), files.model)
        run = run_on_null_gpu(tidepool, files.arguments(common | settings), 1, machine)
    run.require_success()
    return run.logs[0]


def find_decode_step(log: list[Event], num_rows: int, mean_context_tokens: int) -> tuple[list[Event], int]:
    """The events of the first step of `num_rows` rows with contexts that long, and the sum of those contexts."""
    for events in split_at_marks(log, "tidepool::decode_step"):
        attention = next((event for event in events if event.get("rows") == num_rows), None)
        if attention and attention["context_tokens"] >= num_rows * mean_context_tokens:
            return events, attention["context_tokens"]
    sys.exit(f"bench: no decode step attended in place to {num_rows} contexts of {mean_context_tokens} tokens")


def _measure_decode(tidepool: str) -> DecodeCounts:
    # Groups may start a few steps apart, so all must go on past the length that is measured.
    max_new_tokens = DECODE_CONTEXT_TOKENS - PROMPT_TOKENS + 32
    # With equal rewards, nothing is trained on.
    settings = {"rollout.max_new_tokens": max_new_tokens, "rewards[0].args.pattern": "never"}
    log = _trace(tidepool, REASONING.prompts_per_step, settings)

    num_rows = REASONING.completions_per_step
    events, context_tokens = find_decode_step(log, num_rows, DECODE_CONTEXT_TOKENS)
    repeated_tokens = (num_rows - REASONING.prompts_per_step) * PROMPT_TOKENS
    least_bytes = SHAPE.least_decode_bytes(context_tokens - repeated_tokens)
    counts = count(events)
    if counts.bytes < least_bytes:
        sys.exit("bench: a decode step moved fewer bytes than it must, so the trace misses some of its work")
    mean_context_tokens = context_tokens / num_rows
    return DecodeCounts(**vars(counts), rows=num_rows, mean_context_tokens=mean_context_tokens, least_bytes=least_bytes)


def _measure_training(tidepool: str) -> TrainCounts:
    # Each group fills one micro-batch, since a completion's last token is no input.
    completion_tokens = (MICRO_BATCH_TOKENS - PROMPT_TOKENS) // COMPLETIONS_PER_PROMPT + 1
    settings: dict[str, object] = {
        "rollout.max_new_tokens": completion_tokens,
        "train.micro_batch_tokens": MICRO_BATCH_TOKENS,
    }
    log = _trace(tidepool, 4, settings)

    passes = split_at_marks(log, "tidepool::micro_batch_start")
    trained = [events for events in passes if any(event.get("name") == "tidepool::micro_batch_end" for event in events)]
    if len(trained) < 2:
        sys.exit("bench: the trace has too few training micro-batches to count one")
    # The first also creates the gradients.
    counts = count(trained[1])

    model_flops = SHAPE.training_flops(PROMPT_TOKENS, COMPLETIONS_PER_PROMPT, completion_tokens)
    if counts.flops < model_flops:
        sys.exit(f"bench: a micro-batch did less arithmetic than {MICRO_BATCH_TOKENS} tokens need")
    mfu = model_flops / (counts.modelled_ms / 1000) / PEAK_FLOPS_PER_S
    return TrainCounts(**vars(counts), tokens=MICRO_BATCH_TOKENS, model_flops=model_flops, modelled_mfu=mfu)


def count(events: list[Event]) -> Counts:
    if unknown := [event["name"] for event in events if event.get("upper_bounds")]:
        print(f"bench: the tables of {unknown[0]} were not uploaded, so its cost is an upper bound", file=sys.stderr)
    by_name = defaultdict(list)
    for event in events:
        if "bytes" in event:
            by_name[event["name"]].append(event)
    operators = [
        OperatorCounts(name, _total(own, "kernels"), _total(own, "bytes"), _modelled_ms(own))
        for name, own in by_name.items()
    ]
    operators.sort(key=lambda operator: operator.modelled_ms, reverse=True)
    return Counts(
        host_launches=_total(events, "host_launches"),
        kernels=_total(events, "kernels"),
        host_waits=_total(events, "host_waits"),
        bytes=_total(events, "bytes"),
        flops=_total(events, "flops"),
        modelled_ms=sum(operator.modelled_ms for operator in operators),
        operators=operators,
    )


def _total(events: list[Event], key: str) -> int:
    return sum(event.get(key, 0) for event in events)


def _modelled_ms(works: list[Event]) -> float:
    return 1000 * sum(modelled_seconds(work) for work in works)


def modelled_seconds(work: Event) -> float:
    """Operators run one after another. Each takes the longest of its traffic, its arithmetic and its launches."""
    bytes_per_s = BYTES_PER_S if work["event"] == "kernels" else HOST_LINK_BYTES_PER_S
    arithmetic_s = work["flops"] / FLOPS_PER_S[work["rate"]] if work["flops"] else 0
    return float(max(work["bytes"] / bytes_per_s, arithmetic_s, work.get("kernels", 1) * LEAST_KERNEL_S))
