"""Undoes what transformers does to experts as it loads them, to give each tensor as a checkpoint has it."""

import torch

GRANITE_NAMES = {
    "block_sparse_moe.experts.gate_up_proj": "block_sparse_moe.input_linear.weight",
    "block_sparse_moe.experts.down_proj": "block_sparse_moe.output_linear.weight",
    "block_sparse_moe.router.weight": "block_sparse_moe.router.layer.weight",
}
SECTIONS = {
    ".experts.gate_up_proj": ["gate_proj", "up_proj"],
    ".experts.up_proj": ["up_proj"],
    ".experts.down_proj": ["down_proj"],
}


def as_stored(model_type: str, name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    if model_type == "gpt_oss":
        return {name: tensor}
    for loaded, stored in GRANITE_NAMES.items():
        if name.endswith(loaded):
            return {name.replace(loaded, stored): tensor}
    for loaded, sections in SECTIONS.items():
        if name.endswith(loaded):
            experts = name.rpartition(".")[0]
            return {
                f"{experts}.{index}.{section}.weight": part
                for index, of_expert in enumerate(tensor)
                for section, part in zip(sections, of_expert.chunk(len(sections)), strict=True)
            }
    return {name: tensor}
