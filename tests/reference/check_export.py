"""Checks that transformers or PEFT loads exported folders cleanly, and gives Tidepool's log-probabilities."""

import argparse
import json
import sys
import warnings
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM, PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    BitsAndBytesConfig,
)

TOLERANCE = 1e-4
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}


def takes_images(model: Path | str) -> bool:
    return hasattr(AutoConfig.from_pretrained(model), "vision_config")


def load_adapter(folder: Path) -> torch.nn.Module:
    base = PeftConfig.from_pretrained(folder).base_model_name_or_path
    if (folder / "base_model_quantization").is_file():
        quantization = BitsAndBytesConfig(**NF4)
        model = AutoModelForCausalLM.from_pretrained(
            base, dtype=torch.float32, quantization_config=quantization, device_map="cpu"
        )
        # Outside training, bitsandbytes rounds its inputs and scales to bf16 on a CPU that has that type.
        return PeftModel.from_pretrained(model, folder).train()
    if takes_images(base):
        return PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32), folder)
    return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def load(folder: Path) -> torch.nn.Module:
    if (folder / "adapter_config.json").is_file():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", message=".*missing adapter keys.*")
            model = load_adapter(folder)
        loaded = get_peft_model_state_dict(model, save_embedding_layers=False)
        if loaded.keys() != load_file(folder / "adapter_model.safetensors").keys():
            sys.exit(f"{folder}: PEFT has other adapters than the file holds")
        return model
    model_class = AutoModelForImageTextToText if takes_images(folder) else AutoModelForCausalLM
    model, loading = model_class.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if problems := [f"{kind}: {sorted(entries)}" for kind, entries in loading.items() if entries]:
        sys.exit("\n".join([f"{folder} does not load cleanly", *problems]))
    return model


def score(model: torch.nn.Module, prompt_ids: list[int], completion_ids: list[int], vocabulary: int) -> torch.Tensor:
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt_ids + completion_ids])).logits[0, len(prompt_ids) - 1 : -1]
    return logits[:, :vocabulary].log_softmax(-1).gather(1, torch.tensor(completion_ids)[:, None])[:, 0]


def check(folder: Path, rollouts_file: Path) -> None:
    model, vocabulary = load(folder), len(AutoTokenizer.from_pretrained(folder))
    rollouts = [json.loads(line) for line in rollouts_file.read_text(encoding="utf-8").splitlines()]
    last = [rollout for rollout in rollouts if rollout["step"] == rollouts[-1]["step"]]
    theirs = torch.cat([score(model, one["prompt_ids"], one["completion_ids"], vocabulary) for one in last])
    gap = (theirs - torch.tensor([logprob for one in last for logprob in one["logprobs"]])).abs().max().item()
    print(f"{folder} as {type(model).__name__}: {len(theirs)} log-probabilities differ by at most {gap:.1e}")
    if not gap < TOLERANCE:
        sys.exit(f"{folder}: {gap} is over {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="FOLDER ROLLOUTS",
        help="an export, and a rollouts.jsonl whose last step was sampled from it at temperature 1",
    )
    paths = parser.parse_args().paths
    if len(paths) % 2:
        parser.error("give a rollouts file after each folder")
    for folder, rollouts_file in zip(paths[::2], paths[1::2], strict=True):
        check(folder, rollouts_file)


if __name__ == "__main__":
    main()
