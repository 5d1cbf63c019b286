"""The benchmark's workloads. For those on a CPU, Tidepool reads the same settings from <name>.ron."""

from dataclasses import dataclass, replace
from pathlib import Path

from model_shapes import QWEN_1_5B, TINY, ModelShape

REPOSITORY = Path(__file__).resolve().parent.parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS_DATA = REPOSITORY / "assets/data/sums/train.jsonl"
SHAPES_DATA = REPOSITORY / "assets/data/shapes/train.jsonl"
COMPLETIONS_PER_PROMPT = 8
OTHER_MODEL_ALLOWANCE = 0.8
"""The share of each target that another model has to reach."""


@dataclass(frozen=True)
class Workload:
    name: str
    prompt_column: str
    prompts_per_step: int
    max_new_tokens: int
    lr: float
    kl_coef: float
    length_weight: float
    trl_micro_batch: int
    """Completions in one of TRL's forward passes."""
    num_steps: int
    compared_per_token: bool
    """Long completions differ in length between the two sides, so total time would not compare like with like."""
    target_speedup: float
    most_memory_share: float
    """Of TRL's peak."""
    model: str | None = MODEL
    """With None, `random_hybrid.py` writes one."""
    config_folder: str = "assets/configs"
    reward_pattern: str | None = None
    """A completion is rewarded for matching this, and not for its answer."""
    lora_rank: int | None = None
    """That of adapters on attention and on the experts. With None, all the weights are trained."""
    is_nf4: bool = False
    """Whether it is lora.ron on weights in NF4, with adapters on every projection."""
    has_images: bool = False
    """Whether its rows are the pictures of shapes.ron, each as one tile. The vision tower is frozen."""

    @property
    def completions_per_step(self) -> int:
        return self.prompts_per_step * COMPLETIONS_PER_PROMPT

    @property
    def config(self) -> Path:
        return REPOSITORY / self.config_folder / ("lora.ron" if self.is_nf4 else f"{self.name}.ron")


SUMS = Workload(
    name="sums",
    prompt_column="prompt",
    prompts_per_step=8,
    max_new_tokens=12,
    lr=1e-5,
    kl_coef=0.0,
    length_weight=0.0,
    trl_micro_batch=8,
    num_steps=20,
    compared_per_token=False,
    target_speedup=18.0,
    most_memory_share=0.70,
)
GSM8K = Workload(
    name="gsm8k",
    prompt_column="question",
    prompts_per_step=4,
    max_new_tokens=192,
    lr=1e-6,
    kl_coef=0.04,
    length_weight=-0.02,
    trl_micro_batch=4,
    num_steps=3,
    compared_per_token=True,
    target_speedup=4.0,
    most_memory_share=0.70,
)
# Training all of this model in f32 would take TRL more than 20 GiB before any activation.
EXPERTS = replace(
    SUMS,
    name="experts",
    model="ibm-granite/granite-3.1-1b-a400m-instruct",
    lora_rank=8,
    lr=3e-4,
    num_steps=1,
    target_speedup=3.0,
    most_memory_share=0.75,
)
RECURRENT = replace(
    SUMS,
    name="recurrent",
    model=None,
    config_folder="benches",
    reward_pattern=r"^\s*[a-m]",
    max_new_tokens=64,
    num_steps=1,
    target_speedup=3.0,
    most_memory_share=0.75,
)
QLORA = replace(
    SUMS, name="qlora", lora_rank=8, is_nf4=True, lr=3e-4, num_steps=3, target_speedup=3.0, most_memory_share=0.75
)
SHAPES = replace(
    SUMS,
    name="shapes",
    model="HuggingFaceTB/SmolVLM-256M-Instruct",
    has_images=True,
    prompts_per_step=6,
    lr=3e-6,
    num_steps=2,
    target_speedup=5.0,
    most_memory_share=0.75,
)
WORKLOADS = {workload.name: workload for workload in (SUMS, GSM8K, EXPERTS, RECURRENT, QLORA, SHAPES)}


@dataclass(frozen=True)
class GpuWorkload:
    """Full training with GRPO in bf16 and no KL, on random weights and prompts. No completion stops early."""

    name: str
    shape: ModelShape
    prompts_per_step: int
    prompt_tokens: int
    completion_tokens: int
    needs_gpu: bool = True

    @property
    def completions_per_step(self) -> int:
        return self.prompts_per_step * COMPLETIONS_PER_PROMPT


REASONING = GpuWorkload("reasoning", QWEN_1_5B, prompts_per_step=32, prompt_tokens=256, completion_tokens=768)
TINY_REASONING = GpuWorkload("tiny", TINY, prompts_per_step=2, prompt_tokens=16, completion_tokens=24, needs_gpu=False)
GPU_WORKLOADS = {workload.name: workload for workload in (REASONING, TINY_REASONING)}
