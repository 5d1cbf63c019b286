"""An adapter as PEFT writes it, with the log-probabilities that PEFT gives."""

import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from check_export import score


def write_adapter(fixtures: Path) -> None:
    base, folder = fixtures / "models/qwen3", fixtures / "adapters/qwen3"
    torch.manual_seed(0)
    # A pattern, one layer only, a stabilised scale, and both matrices random.
    config = LoraConfig(
        r=3,
        lora_alpha=5,
        use_rslora=True,
        target_modules=r".*\.1\..*(v|o|up)_proj",
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    config.base_model_name_or_path = base.name
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()

    vocabulary = len(AutoTokenizer.from_pretrained(base))
    rollouts = []
    for group in range(3):
        prompt_ids, completion_ids = torch.randint(vocabulary, (2, 7)).tolist()
        logprobs = score(model, prompt_ids, completion_ids, vocabulary).tolist()
        ids = {"prompt_ids": prompt_ids, "completion_ids": completion_ids}
        rollouts.append({"group": group, **ids, "reward": 1.0, "logprobs": logprobs})
    (fixtures / "expected/peft_adapter.json").write_text(json.dumps(rollouts) + "\n", encoding="utf-8")
