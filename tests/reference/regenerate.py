"""Regenerates tests/fixtures: tiny random models, and the values that transformers and PyTorch give in f32.

Run it with `./x fixtures`. The same library versions on the same kind of CPU give the same bytes.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from adapter import write_adapter
from columnar import write_columnar_fixtures
from expected import Subject, write_expected
from files import FIXTURES, write_json
from grpo import OptimizerSettings
from hub_layouts import write_hub_layouts
from images import write_expected_images, write_pictures
from parquet import write_parquet_fixtures
from quantised import write_quantised
from rope import expected_rope
from tiny_families import TINY_FAMILIES
from tiny_models import TINY_MODELS, write_tiny_model
from tiny_vision import TINY_VISION_MODELS, write_tiny_vision_model
from tools import TOOLS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A prime, so that the kept elements fall in every column of a matrix.
SMOLLM2_STRIDE = 2503
TINY_OPTIMIZER = OptimizerSettings(lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.1, clip_grad_norm=1.0)
SMOLLM2_OPTIMIZER = replace(TINY_OPTIMIZER, lr=1e-5, weight_decay=0.0)
FAMILY_STRIDE = 5
OTHER_NAMES = ["smollm2", "rope", "peft_adapter", "parquet", "columnar", "tool_schemas", "hub_layouts", "bitsandbytes"]
NAMES = [*TINY_MODELS, *TINY_FAMILIES, *TINY_VISION_MODELS, *OTHER_NAMES]


def build_tiny(name: str, out: Path, stride: int | None) -> Subject:
    folder = out / "models" / name
    if name in TINY_FAMILIES:
        write_tiny_model(TINY_FAMILIES[name], folder)
        optimizer = replace(TINY_OPTIMIZER, clip_grad_norm=0.01)
        return Subject(name, None, folder, optimizer, num_updates=1, stride=stride or FAMILY_STRIDE)
    write_tiny_model(TINY_MODELS[name], folder)
    return Subject(name, None, folder, TINY_OPTIMIZER, num_updates=2, stride=stride or 1)


def write_vision_fixtures(name: str, out: Path) -> None:
    folder = out / "models" / name
    tiny = TINY_VISION_MODELS[name]
    write_tiny_vision_model(tiny, folder)
    write_pictures(out / "images")
    write_expected_images(name, folder, out / "images", out / "expected")
    # The text models of the others have fixtures of their own.
    if name == tiny.model_type:
        optimizer = replace(TINY_OPTIMIZER, clip_grad_norm=0.01)
        write_expected(name, Subject(name, None, folder, optimizer, 1, FAMILY_STRIDE), out / "expected")


def download_smollm2(stride: int | None) -> Subject:
    # A snapshot's folder is named after its commit.
    folder = Path(snapshot_download(SMOLLM2, allow_patterns=["*config.json", "tokenizer.json", "model.safetensors"]))
    return Subject(SMOLLM2, folder.name, folder, SMOLLM2_OPTIMIZER, num_updates=1, stride=stride or SMOLLM2_STRIDE)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./x fixtures", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)} (default: all)")
    parser.add_argument("--out", type=Path, default=FIXTURES, help="gets models/ and expected/ (default: %(default)s)")
    parser.add_argument("--stride", type=int, help="keep every N-th element of a tensor (default: it varies by model)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"no fixture is named {unknown[0]}; choose from {', '.join(NAMES)}")
    if arguments.stride is not None and arguments.stride < 1:
        parser.error("--stride must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    # The order of a parallel sum, and so its last bits, would depend on the number of cores.
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    expected = arguments.out / "expected"
    expected.mkdir(parents=True, exist_ok=True)
    for name in arguments.names or NAMES:
        if name == "rope":
            write_json(expected / "rope.json", expected_rope())
        elif name == "peft_adapter":
            write_adapter(arguments.out)
        elif name == "bitsandbytes":
            write_quantised(arguments.out)
        elif name == "parquet":
            write_parquet_fixtures(arguments.out / "data")
        elif name == "columnar":
            write_columnar_fixtures(arguments.out / "data")
        elif name == "tool_schemas":
            write_json(expected / "tool_schemas.json", [transformers.utils.get_json_schema(tool) for tool in TOOLS])
        elif name == "hub_layouts":
            write_hub_layouts(expected / "hub_layouts.json")
        elif name in TINY_VISION_MODELS:
            write_vision_fixtures(name, arguments.out)
        elif name == "smollm2":
            write_expected(name, download_smollm2(arguments.stride), expected)
        else:
            write_expected(name, build_tiny(name, arguments.out, arguments.stride), expected)
        print(f"wrote {name}")


if __name__ == "__main__":
    main()
