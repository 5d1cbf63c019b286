"""Byte-level BPE tokenizers of about 300 tokens, one for each tiny model."""

import json
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from files import SUMS, read_template, write_json

MAX_LEARNED_TOKENS = 296
NUM_TRAINING_ROWS = 200
CHAT_ML_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def write_llama(folder: Path) -> None:
    """Both the post-processor and the template add BOS; a chat prompt must still have only one."""
    bos, eos = "<|begin_of_text|>", "<|end_of_turn|>"
    tokenizer = _train_llama([bos, "<|end_of_text|>", "<|header|>", eos])
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        # Older checkpoints spell a special token as an object.
        "bos_token": {"__type": "AddedToken", "content": bos, "normalized": False, "special": True},
        "eos_token": eos,
        "chat_template": read_template("headers"),
    }
    _save(tokenizer, settings, folder)


def write_llama_base(folder: Path) -> None:
    """No chat template, and no token added to a text."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    _save(_train_llama(["<s>", "</s>"]), settings, folder)


def write_qwen2(folder: Path) -> None:
    """The template is inside tokenizer_config.json."""
    _save(_train_qwen(), _qwen_settings() | {"chat_template": read_template("default_system")}, folder)


def write_qwen3(folder: Path) -> None:
    """The template is a file of its own, and the thinking tags are added tokens that are not special."""
    tokenizer = _train_qwen()
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>")])
    _save(tokenizer, _qwen_settings(), folder)
    (folder / "chat_template.jinja").write_text(read_template("thinking"), encoding="utf-8")


def write_qwen_vision(folder: Path) -> None:
    tokenizer = _train_qwen()
    tokenizer.add_special_tokens(["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"])
    _save(tokenizer, _qwen_settings(), folder)
    (folder / "chat_template.jinja").write_text(read_template("qwen_vision"), encoding="utf-8")


def write_idefics(folder: Path) -> None:
    """It has a token for each tile of a grid of up to three by three."""
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]
    tokenizer = _train_llama(["<end_of_utterance>", "<fake_token_around_image>", "<image>", "<global-img>", *tiles])
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end_of_utterance>"}
    _save(tokenizer, settings | {"chat_template": read_template("idefics_vision")}, folder)
    write_json(folder / "chat_template.json", {"chat_template": read_template("idefics_vision")})


def _train_llama(special_tokens: list[str]) -> Tokenizer:
    """Special tokens take the lowest ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    _learn_merges(tokenizer, special_tokens)
    return tokenizer


def _train_qwen() -> Tokenizer:
    """Special tokens take the highest ids, outside the BPE vocabulary."""
    # transformers gives every Qwen model this pipeline, whatever its tokenizer.json says.
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(PRETOKENIZE_REGEX), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    _learn_merges(tokenizer, [])
    tokenizer.add_special_tokens(CHAT_ML_TOKENS)
    return tokenizer


def _qwen_settings() -> dict[str, object]:
    return {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "unk_token": None,
    }


def _learn_merges(tokenizer: Tokenizer, special_tokens: list[str]) -> None:
    rows = map(json.loads, SUMS.read_text(encoding="utf-8").splitlines()[:NUM_TRAINING_ROWS])
    texts = [
        f"system\nYou are a helpful assistant.\nuser\n{row['prompt']}\nassistant\nThe sum is {row['answer']}."
        for row in rows
    ]
    trainer = trainers.BpeTrainer(
        vocab_size=MAX_LEARNED_TOKENS + len(special_tokens),
        special_tokens=special_tokens,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.decoder = decoders.ByteLevel()


def _save(tokenizer: Tokenizer, settings: Mapping[str, object], folder: Path) -> None:
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", settings)
