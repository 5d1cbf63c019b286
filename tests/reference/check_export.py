"""Checks that transformers loads the model that a run saved, with no weight missing or left over, and generates."""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from prompts import Prompt

MAX_NEW_TOKENS = 12


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_dir", type=Path, help="a run folder, which holds model/")
    parser.add_argument("--prompt", default="Add 15 and 34.")
    arguments = parser.parse_args()
    folder = arguments.run_dir / "model"
    if not (folder / "config.json").is_file():
        parser.error(f"{folder} holds no config.json; give the folder of a finished run")

    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if problems := [f"{kind}: {sorted(entries)}" for kind, entries in loading.items() if entries]:
        sys.exit("\n".join([f"{folder} does not load cleanly", *problems]))
    if broken := [name for name, weight in model.named_parameters() if not weight.isfinite().all()]:
        sys.exit(f"{folder} has weights that are not finite: {broken}")

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt_ids = torch.tensor([Prompt(arguments.prompt).encode(tokenizer)])
    output_ids = model.generate(
        prompt_ids, attention_mask=torch.ones_like(prompt_ids), max_new_tokens=MAX_NEW_TOKENS, do_sample=False
    )
    print(f"{folder} loads as {type(model).__name__} in {model.dtype}, with no weight missing or unexpected")
    print(f"{arguments.prompt!r} -> {tokenizer.decode(output_ids[0, prompt_ids.shape[1] :])!r}")


if __name__ == "__main__":
    main()
