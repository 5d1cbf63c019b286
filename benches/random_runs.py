"""Runs of a model of a real shape on prompts of random tokens, which need no download."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from model_shapes import ModelShape, write_model, write_prompts
from runs import overrides

# The reward is whether the first token's number ends in a low digit. Half do, so nearly every group has a gradient.
CONFIG = r"""Run(
    policy: (model: "./model"),
    data: (train: ["prompts.jsonl"], chat: false, shuffle: false),
    rewards: [(name: "regex", args: (pattern: r"^\s*w\d*[0-4]\b"))],
)"""


@dataclass(frozen=True)
class RandomRun:
    model: Path
    prompts: Path
    config: Path

    def arguments(self, settings: Mapping[str, object]) -> list[str]:
        """For `tidepool run` or `tidepool plan`."""
        return [str(self.config), *overrides(settings)]


@contextmanager
def random_run(shape: ModelShape, prompt_lengths: list[int], stop_token: int | None = None) -> Iterator[RandomRun]:
    """Its model has no weights yet. With no `stop_token`, every completion has the full length."""
    with tempfile.TemporaryDirectory(prefix="tidepool-bench-") as scratch:
        folder = Path(scratch)
        run = RandomRun(folder / "model", folder / "prompts.jsonl", folder / "run.ron")
        # The embeddings' padding lies beyond the tokenizer's last token, and is never sampled.
        padding_token = shape.vocab_size - 1
        write_model(shape, run.model, padding_token if stop_token is None else stop_token)
        write_prompts(shape, run.prompts, prompt_lengths)
        run.config.write_text(CONFIG, encoding="utf-8")
        yield run
