"""Trains one workload in TRL on the CPU, and writes OUT/metrics.jsonl under Tidepool's metric names."""

import argparse
import base64
import io
import json
import re
import time
from collections.abc import Callable
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    BitsAndBytesConfig,
    ProcessorMixin,
    TrainerCallback,
)
from trl import GRPOConfig, GRPOTrainer

from workloads import COMPLETIONS_PER_PROMPT, WORKLOADS, Workload

NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class StepTimer(TrainerCallback):
    """Times each step from the end of the one before, so that nothing between them goes uncounted."""

    def __init__(self) -> None:
        self.durations_s: list[float] = []
        self._started = 0.0

    def on_train_begin(self, *_arguments: object, **_keywords: object) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, *_arguments: object, **_keywords: object) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.durations_s.append(now - self._started)
        self._started = now


def final_number(text: str) -> float | None:
    found = NUMBER.findall(text.replace(",", ""))
    return float(found[-1]) if found else None


def last_number(completions: list[list[dict[str, str]]], answer: list[str], **_columns: object) -> list[float]:
    given = [final_number(messages[-1]["content"]) for messages in completions]
    return [float(number == final_number(text)) for number, text in zip(given, answer, strict=True)]


def matches(pattern: str) -> Callable[..., list[float]]:
    def regex(completions: list[list[dict[str, str]]], **_columns: object) -> list[float]:
        return [float(bool(re.search(pattern, messages[-1]["content"]))) for messages in completions]

    return regex


def length(completion_ids: list[list[int]], **_columns: object) -> list[float]:
    return [float(len(ids)) for ids in completion_ids]


def read_prompts(path: Path, workload: Workload) -> Dataset:
    with path.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines if line.strip()]
    columns = {
        "prompt": [[{"role": "user", "content": row[workload.prompt_column]}] for row in rows],
        "answer": [row["answer"] for row in rows],
    }
    if workload.has_images:
        columns["image"] = [Image.open(io.BytesIO(base64.b64decode(row["image"].partition(",")[2]))) for row in rows]
    return Dataset.from_dict(columns)


def settings(workload: Workload, num_steps: int, out: Path) -> GRPOConfig:
    return GRPOConfig(
        output_dir=str(out),
        seed=0,
        max_steps=num_steps,
        shuffle_dataset=False,
        # TRL's defaults of bf16 and recomputation suit a GPU; on a CPU they would only slow it down.
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        num_generations=COMPLETIONS_PER_PROMPT,
        max_completion_length=workload.max_new_tokens,
        temperature=1.0,
        top_k=0,
        reward_weights=[1.0, workload.length_weight],
        beta=workload.kl_coef,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.completions_per_step // workload.trl_micro_batch,
        learning_rate=workload.lr,
        lr_scheduler_type="constant",
        weight_decay=0.0,
        max_grad_norm=1.0,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def adapters(workload: Workload) -> LoraConfig | None:
    if workload.lora_rank is None:
        return None
    return LoraConfig(
        r=workload.lora_rank,
        lora_alpha=2 * workload.lora_rank,
        target_modules="all-linear" if workload.is_nf4 else ["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=None if workload.is_nf4 else ["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )


def load_model(name: str, workload: Workload) -> torch.nn.Module:
    if workload.has_images:
        model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        model.model.vision_model.requires_grad_(False)
        model.model.connector.requires_grad_(False)
        return model
    if not workload.is_nf4:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=nf4, device_map="cpu")


def load_processor(name: str, workload: Workload) -> ProcessorMixin | None:
    """With None, TRL loads the model's tokenizer."""
    if not workload.has_images:
        return None
    processor = AutoProcessor.from_pretrained(name, padding_side="left")
    processor.image_processor.do_image_splitting = False
    return processor


def write_metrics(trainer: GRPOTrainer, timer: StepTimer, out: Path) -> None:
    step_logs = [log for log in trainer.state.log_history if "completions/mean_length" in log]
    with (out / "metrics.jsonl").open("w", encoding="utf-8") as metrics:
        for log, duration_s in zip(step_logs, timer.durations_s, strict=True):
            row = {
                "step": log["step"],
                "timing/step_s": duration_s,
                "train/mean_gen_tokens_per_sample": log["completions/mean_length"],
                "train/reward": log["reward"],
            }
            print(json.dumps(row), file=metrics)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--model", required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]

    timer = StepTimer()
    trainer = GRPOTrainer(
        model=load_model(arguments.model, workload),
        processing_class=load_processor(arguments.model, workload),
        args=settings(workload, arguments.steps, arguments.out),
        train_dataset=read_prompts(arguments.data, workload),
        reward_funcs=[matches(workload.reward_pattern) if workload.reward_pattern else last_number, length],
        peft_config=adapters(workload),
        callbacks=[timer],
    )
    trainer.train()
    write_metrics(trainer, timer, arguments.out)


if __name__ == "__main__":
    main()
