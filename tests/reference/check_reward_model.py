"""Checks that transformers gives the rewards that Tidepool took from a sequence classifier."""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

TOLERANCE = 1e-4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the classifier's folder")
    parser.add_argument("rollouts", type=Path, help="a rollouts.jsonl whose only reward is the classifier's")
    parser.add_argument("prompt", help="the prompt of every rollout")
    arguments = parser.parse_args()
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    gaps = []
    for line in arguments.rollouts.read_text(encoding="utf-8").split("\n")[:-1]:
        rollout = json.loads(line)
        messages = [{"role": "user", "content": arguments.prompt}, {"role": "assistant", "content": rollout["text"]}]
        inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
        gaps.append(abs(model(**inputs).logits.item() - rollout["reward"]))
    print(f"{len(gaps)} rewards differ by at most {max(gaps):.1e}")
    if not max(gaps) < TOLERANCE:
        sys.exit(f"that is over {TOLERANCE}")


if __name__ == "__main__":
    main()
