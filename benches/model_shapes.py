"""The shapes of public models, and folders that stand in for them without a download."""

import json
import math
import random
import struct
from dataclasses import dataclass
from pathlib import Path

BF16_BYTES = 2


@dataclass(frozen=True)
class ModelShape:
    name: str
    model_type: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    vocab_size: int
    ties_embeddings: bool = False
    head_dim: int = 128
    num_tokens: int = 151_665
    """The tokenizer's size. Qwen pads its embeddings beyond it."""

    def layer_tensors(self) -> dict[str, tuple[int, ...]]:
        query_width = self.num_heads * self.head_dim
        kv_width = self.num_kv_heads * self.head_dim
        tensors: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.hidden_size,),
            "self_attn.o_proj.weight": (self.hidden_size, query_width),
            "post_attention_layernorm.weight": (self.hidden_size,),
            "mlp.gate_proj.weight": (self.intermediate_size, self.hidden_size),
            "mlp.up_proj.weight": (self.intermediate_size, self.hidden_size),
            "mlp.down_proj.weight": (self.hidden_size, self.intermediate_size),
        }
        for projection, width in (("q", query_width), ("k", kv_width), ("v", kv_width)):
            tensors[f"self_attn.{projection}_proj.weight"] = (width, self.hidden_size)
            if self.model_type == "qwen2":
                tensors[f"self_attn.{projection}_proj.bias"] = (width,)
        if self.model_type == "qwen3":
            tensors["self_attn.q_norm.weight"] = (self.head_dim,)
            tensors["self_attn.k_norm.weight"] = (self.head_dim,)
        return tensors

    def tensors(self) -> dict[str, tuple[int, ...]]:
        tensors: dict[str, tuple[int, ...]] = {
            "model.embed_tokens.weight": (self.vocab_size, self.hidden_size),
            "model.norm.weight": (self.hidden_size,),
        }
        if not self.ties_embeddings:
            tensors["lm_head.weight"] = (self.vocab_size, self.hidden_size)
        for layer in range(self.num_layers):
            tensors |= {f"model.layers.{layer}.{name}": shape for name, shape in self.layer_tensors().items()}
        return tensors

    @property
    def num_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors().values())

    @property
    def layer_parameters(self) -> int:
        """Of all layers together."""
        return self.num_layers * sum(math.prod(shape) for shape in self.layer_tensors().values())

    @property
    def head_parameters(self) -> int:
        return self.num_tokens * self.hidden_size

    @property
    def kv_bytes_per_token(self) -> int:
        return BF16_BYTES * 2 * self.num_layers * self.num_kv_heads * self.head_dim

    def least_decode_bytes(self, distinct_tokens: int) -> int:
        """What a decode step in bf16 must read: the weights, and each distinct key and value, once."""
        return BF16_BYTES * (self.layer_parameters + self.head_parameters) + distinct_tokens * self.kv_bytes_per_token

    def training_flops(self, prompt_tokens: int, num_completions: int, completion_tokens: int) -> int:
        """For one group, with its prompt run once: three times the forward pass, and nothing that is recomputed."""
        # A completion's last token is predicted, but is no input.
        inputs_per_completion = completion_tokens - 1
        num_inputs = prompt_tokens + num_completions * inputs_per_completion
        num_logit_rows = 1 + num_completions * inputs_per_completion
        pairs_per_completion = prompt_tokens * inputs_per_completion + _causal_pairs(inputs_per_completion)
        num_pairs = _causal_pairs(prompt_tokens) + num_completions * pairs_per_completion

        products = 2 * (self.layer_parameters * num_inputs + self.head_parameters * num_logit_rows)
        attention = 4 * self.num_layers * self.num_heads * self.head_dim * num_pairs
        return 3 * (products + attention)


QWEN_1_5B = ModelShape(
    name="Qwen2.5-1.5B",
    model_type="qwen2",
    num_layers=28,
    hidden_size=1536,
    intermediate_size=8960,
    num_heads=12,
    num_kv_heads=2,
    vocab_size=151_936,
    ties_embeddings=True,
)
QWEN_4B = ModelShape(
    name="Qwen3-4B",
    model_type="qwen3",
    num_layers=36,
    hidden_size=2560,
    intermediate_size=9728,
    num_heads=32,
    num_kv_heads=8,
    vocab_size=151_936,
    ties_embeddings=True,
)
QWEN_7B = ModelShape(
    name="Qwen2.5-7B",
    model_type="qwen2",
    num_layers=28,
    hidden_size=3584,
    intermediate_size=18944,
    num_heads=28,
    num_kv_heads=4,
    vocab_size=152_064,
)
QWEN_8B = ModelShape(
    name="Qwen3-8B",
    model_type="qwen3",
    num_layers=36,
    hidden_size=4096,
    intermediate_size=12288,
    num_heads=32,
    num_kv_heads=8,
    vocab_size=151_936,
)
QWEN_14B = ModelShape(
    name="Qwen2.5-14B",
    model_type="qwen2",
    num_layers=48,
    hidden_size=5120,
    intermediate_size=13824,
    num_heads=40,
    num_kv_heads=8,
    vocab_size=152_064,
)
QWEN_32B = ModelShape(
    name="Qwen3-32B",
    model_type="qwen3",
    num_layers=64,
    hidden_size=5120,
    intermediate_size=25600,
    num_heads=64,
    num_kv_heads=8,
    vocab_size=151_936,
)
QWEN_72B = ModelShape(
    name="Qwen2.5-72B",
    model_type="qwen2",
    num_layers=80,
    hidden_size=8192,
    intermediate_size=29568,
    num_heads=64,
    num_kv_heads=8,
    vocab_size=152_064,
)
TINY = ModelShape(
    name="tiny",
    model_type="qwen2",
    num_layers=2,
    hidden_size=128,
    intermediate_size=256,
    num_heads=4,
    num_kv_heads=2,
    vocab_size=1024,
    head_dim=32,
    num_tokens=1001,
)


def _causal_pairs(num_tokens: int) -> int:
    return num_tokens * (num_tokens + 1) // 2


def write_model(shape: ModelShape, folder: Path, eos_token_id: int) -> None:
    """Writes a config, and a tokenizer whose token 7 is the word `w7`. There are no weights."""
    config = {
        "model_type": shape.model_type,
        "num_hidden_layers": shape.num_layers,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab_size,
        "tie_word_embeddings": shape.ties_embeddings,
        "eos_token_id": eos_token_id,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
    }
    vocabulary = {f"w{token}": token for token in range(shape.num_tokens)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"},
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")


def write_zero_weights(tensors: dict[str, tuple[int, ...]], folder: Path) -> None:
    """The file is sparse, so it takes no disk space, and it loads faster than random weights can be drawn."""
    entries = {}
    data_bytes = 0
    for name, sizes in tensors.items():
        start = data_bytes
        data_bytes += BF16_BYTES * math.prod(sizes)
        entries[name] = {"dtype": "BF16", "shape": sizes, "data_offsets": (start, data_bytes)}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + data_bytes)


def write_prompts(shape: ModelShape, path: Path, lengths: list[int]) -> None:
    """Writes a prompt of random tokens for each of `lengths`. No two start alike, so none share a prefix."""
    generator = random.Random(0)
    ordinary_tokens = range(1, shape.num_tokens - 1)
    first_tokens = generator.sample(ordinary_tokens, len(lengths))
    with path.open("w", encoding="utf-8") as file:
        for first_token, length in zip(first_tokens, lengths, strict=True):
            tokens = [first_token, *generator.choices(ordinary_tokens, k=length - 1)]
            print(json.dumps({"prompt": " ".join(f"w{token}" for token in tokens)}), file=file)
