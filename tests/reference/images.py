"""Pictures, and what transformers makes of them: ids, pixels, log-probabilities and gradients."""

import json
from pathlib import Path
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageOps
from safetensors.torch import save_file
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoProcessor, ProcessorMixin

from files import write_json
from grpo import MOST_KEPT_WHOLE
from stored_names import as_stored

STRIDE = 5
EXIF_ORIENTATION = 0x0112
TURNED_CLOCKWISE = 6
QUESTION = "What is it?"
# These have to be decoded, turned, blended or resized.
AWKWARD_PICTURES = [
    "odd.png",
    "tall.bmp",
    "tiny.png",
    "grey.png",
    "transparent.png",
    "palette.gif",
    "lossless.webp",
    "turned.jpg",
]


def _user(*parts: str) -> list[dict[str, Any]]:
    content = [{"type": "image"} if part == "<image>" else {"type": "text", "text": part} for part in parts]
    return [{"role": "user", "content": content}]


def _row(images: list[str], prompt: list[dict[str, Any]], reply: str) -> dict[str, Any]:
    return {"images": images, "prompt": prompt, "completion": [{"role": "assistant", "content": reply}]}


# The first two differ only in their picture, the next shares all of its prompt, and the one after only its picture.
DEMONSTRATIONS = [
    _row(["first.png"], _user("<image>", QUESTION), "It is 12."),
    _row(["second.png"], _user("<image>", QUESTION), "It is 13."),
    _row(["first.png"], _user("<image>", QUESTION), "It is 7 or 8."),
    _row(["first.png"], _user("Add ", "<image>", " and 4."), "The sum is 9."),
    _row(["wide.png", "second.png"], _user("<image>", " or ", "<image>", "?"), "The first."),
    _row([], _user("Add 1 and 2."), "3"),
]


def write_pictures(folder: Path) -> None:
    """Writes the files, and `rows.jsonl`, which has the demonstrations."""
    folder.mkdir(exist_ok=True)
    # Qwen's processors leave these as they are, and Idefics3's resizes them to the same bit as Tidepool does.
    _blocks(32, 32, seed=1).save(folder / "first.png")
    _blocks(32, 32, seed=2).save(folder / "second.png")
    _blocks(40, 24, seed=3).save(folder / "wide.png")

    _scene(53, 37, seed=4).save(folder / "odd.png")
    _scene(19, 91, seed=5).save(folder / "tall.bmp")
    _scene(5, 3, seed=6).save(folder / "tiny.png")
    Image.new("1", (70_000, 1)).save(folder / "too_long.png")
    _scene(45, 29, seed=7).convert("L").save(folder / "grey.png")
    transparent = _scene(41, 41, seed=8)
    transparent.putalpha(Image.linear_gradient("L").resize(transparent.size))
    transparent.save(folder / "transparent.png")
    _scene(33, 27, seed=9).quantize(16).save(folder / "palette.gif", transparency=3)
    _scene(20, 36, seed=10).save(folder / "lossless.webp", lossless=True)
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = TURNED_CLOCKWISE
    _scene(61, 35, seed=11).save(folder / "turned.jpg", exif=exif, quality=90)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in DEMONSTRATIONS), encoding="utf-8")


def _blocks(width: int, height: int, seed: int) -> Image.Image:
    return Image.fromarray(numpy.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=numpy.uint8))


def _scene(width: int, height: int, seed: int) -> Image.Image:
    """Smooth colours, and shapes whose sharp edges show how a picture was resized."""
    scene = _blocks(3, 3, seed).resize((width, height), Image.Resampling.BICUBIC)
    pen = ImageDraw.Draw(scene)
    pen.ellipse((0, 0, width // 2, height // 2), fill=(255, 255, 255))
    pen.rectangle((width // 3, height // 3, width // 2, height - 1), fill=(0, 0, 0))
    return scene


def load_processor(model: Path | str, backend: str, **overrides: object) -> ProcessorMixin:
    """The backend is `torchvision` or `pil`. Only the second has the Lanczos filter, in these versions."""
    processor = AutoProcessor.from_pretrained(model)
    processor.image_processor = AutoImageProcessor.from_pretrained(model, backend=backend, **overrides)
    return processor


def open_picture(path: Path) -> Image.Image:
    """As the `datasets` library opens one."""
    return ImageOps.exif_transpose(Image.open(path))


def prepare(
    processor: ProcessorMixin, prompt: list[dict[str, Any]], pictures: list[Image.Image]
) -> dict[str, torch.Tensor]:
    text = processor.apply_chat_template(prompt, add_generation_prompt=True)
    return dict(processor(text=[text], images=[pictures] if pictures else None, return_tensors="pt"))


def score(model: torch.nn.Module, inputs: dict[str, torch.Tensor], completion_ids: list[int]) -> torch.Tensor:
    """The log-probability of each of `completion_ids`, after the prompt that `inputs` has."""
    targets = torch.tensor([completion_ids])
    whole = inputs | {"input_ids": torch.cat([inputs["input_ids"], targets], 1)}
    del whole["attention_mask"]
    if "mm_token_type_ids" in inputs:
        whole["mm_token_type_ids"] = torch.cat([inputs["mm_token_type_ids"], torch.zeros_like(targets)], 1)
    logits = model(**whole, use_cache=False).logits[0, -len(completion_ids) - 1 : -1]
    return logits.log_softmax(-1).gather(1, targets.T)[:, 0]


def write_expected_images(name: str, model_folder: Path, pictures: Path, out: Path) -> None:
    """Writes `<name>_images.json` and `<name>_images.safetensors`."""
    processor = load_processor(model_folder, "torchvision")
    model = AutoModelForImageTextToText.from_pretrained(model_folder, dtype=torch.float32, attn_implementation="eager")
    tensors = {}
    prompt_ids = {}
    for file in AWKWARD_PICTURES:
        inputs = prepare(processor, _user("<image>", QUESTION), [open_picture(pictures / file)])
        prompt_ids[file] = inputs["input_ids"][0].tolist()
        tensors[f"pixels.{file}"] = _as_rgb_tiles(processor, inputs)
        # Pillow resizes the tall picture's columns before its rows, and torchvision never does.
        if name == "idefics3" and file != "tall.bmp":
            lanczos = load_processor(model_folder, "pil", resample=Image.Resampling.LANCZOS)
            inputs = prepare(lanczos, _user("<image>", QUESTION), [open_picture(pictures / file)])
            tensors[f"lanczos.{file}"] = _as_rgb_tiles(lanczos, inputs)

    rollouts = []
    all_logprobs = []
    for group, row in enumerate(DEMONSTRATIONS):
        inputs = prepare(processor, row["prompt"], [open_picture(pictures / file) for file in row["images"]])
        completion_ids = processor.tokenizer(row["completion"][0]["content"] + processor.tokenizer.eos_token).input_ids
        all_logprobs.append(score(model, inputs, completion_ids))
        rollout = {"group": group, "prompt_ids": inputs["input_ids"][0].tolist(), "completion_ids": completion_ids}
        rollouts.append(rollout | {"logprobs": all_logprobs[-1].tolist()})
    (-torch.cat(all_logprobs).mean()).backward()
    for loaded_name, parameter in model.named_parameters():
        own_name = loaded_name.replace("model.language_model.", "model.").replace("model.text_model.", "model.")
        for stored_name, gradient in as_stored(model.config.model_type, own_name, parameter.grad).items():
            stride = 1 if gradient.numel() <= MOST_KEPT_WHOLE else STRIDE
            tensors[f"grad.{stored_name}"] = gradient.flatten()[::stride].clone()

    write_json(out / f"{name}_images.json", {"stride": STRIDE, "prompt_ids": prompt_ids, "rollouts": rollouts})
    save_file(tensors, out / f"{name}_images.safetensors")


def _as_rgb_tiles(processor: ProcessorMixin, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """The processor's pixels as [tiles, height, width, 3] in 8 bits, which they were before it normalised them."""
    settings = processor.image_processor
    if "image_grid_thw" in inputs:
        _, rows, columns = inputs["image_grid_thw"][0].tolist()
        merge, side = settings.merge_size, settings.patch_size
        patches = inputs["pixel_values"].view(rows // merge, columns // merge, merge, merge, 3, -1, side, side)
        tiles = patches[:, :, :, :, :, 0].permute(0, 2, 5, 1, 3, 6, 4).reshape(1, rows * side, columns * side, 3)
    else:
        tiles = inputs["pixel_values"][0].permute(0, 2, 3, 1)
    values = (tiles * torch.tensor(settings.image_std) + torch.tensor(settings.image_mean)) * 255
    return values.round().to(torch.uint8).contiguous()
