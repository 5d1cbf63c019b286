"""Checks a run's log-probabilities against those that transformers gives from the same image files."""

import argparse
import json
import sys
from itertools import takewhile
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForImageTextToText

from images import load_processor, open_picture, prepare, score


def load_model(name: str) -> tuple[torch.nn.Module, str]:
    """The model, and the name of the one that has its processor."""
    if not (Path(name) / "adapter_config.json").is_file():
        return AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32), name
    base = PeftConfig.from_pretrained(name).base_model_name_or_path
    return PeftModel.from_pretrained(load_model(base)[0], name), base


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, an export or an adapter")
    parser.add_argument("rollouts", type=Path, help="a log whose last step was sampled from it at temperature 1")
    parser.add_argument("tolerance", type=float)
    parser.add_argument("backend", choices=["torchvision", "pil"])
    arguments = parser.parse_args()
    model, base = load_model(arguments.model)
    processor = load_processor(base, arguments.backend)

    rollouts = [json.loads(line) for line in arguments.rollouts.read_text(encoding="utf-8").splitlines()]
    gaps = []
    for rollout in (one for one in rollouts if one["step"] == rollouts[-1]["step"]):
        pictures = [open_picture(arguments.rollouts.parent / path) for path in rollout["images"]]
        content = [*({"type": "image"} for _ in pictures), {"type": "text", "text": rollout["prompt"]}]
        inputs = prepare(processor, [{"role": "user", "content": content}], pictures)
        if inputs["input_ids"][0].tolist() != rollout["prompt_ids"]:
            sys.exit(f"{arguments.model}: the prompt with {rollout['images']} has other ids")
        # A random model may sample the token that stands for an image, and transformers cannot score past that.
        ids = list(takewhile(lambda token: token != model.config.image_token_id, rollout["completion_ids"]))
        if not ids:
            continue
        with torch.no_grad():
            theirs = score(model, inputs, ids)
        gap = (theirs - torch.tensor(rollout["logprobs"][: len(ids)])).abs().max().item()
        print(f"{arguments.model}: {len(rollout['prompt_ids'])} tokens with {rollout['images']}, off by {gap:.1e}")
        gaps.append(gap)
    if not gaps:
        sys.exit(f"{arguments.model}: no completion could be scored")
    if not all(gap < arguments.tolerance for gap in gaps):
        sys.exit(f"{arguments.model}: {max(gaps)} is over {arguments.tolerance}")


if __name__ == "__main__":
    main()
