"""Prompts of every kind, and the ids that transformers gives them."""

from dataclasses import asdict, dataclass, field
from typing import Any

from transformers import PreTrainedTokenizerBase

from files import read_template

Messages = list[dict[str, str]]


@dataclass(frozen=True)
class Prompt:
    prompt: str | Messages
    chat: bool = True
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    chat_template: str | None = None

    def has_template(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        return bool(self.chat_template or tokenizer.chat_template)

    def encode(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        if not (self.chat and self.has_template(tokenizer)):
            return list(tokenizer(self.prompt)["input_ids"])
        messages = conversation(user=self.prompt) if isinstance(self.prompt, str) else self.prompt
        encoding = tokenizer.apply_chat_template(
            messages,
            chat_template=self.chat_template,
            add_generation_prompt=True,
            return_dict=True,
            **self.chat_template_args,
        )
        return list(encoding["input_ids"])


def conversation(**content_by_role: str) -> Messages:
    return [{"role": role, "content": content} for role, content in content_by_role.items()]


def expected_prompts(tokenizer: PreTrainedTokenizerBase) -> list[dict[str, Any]]:
    """Leaves out the conversations for which there is no template."""
    usable = [case for case in _cases() if isinstance(case.prompt, str) or case.has_template(tokenizer)]
    return [asdict(case) | {"ids": case.encode(tokenizer)} for case in usable]


def _cases() -> list[Prompt]:
    question = "Add 15 and 34."
    non_ascii = "Größe: 12 € + 三十四 = ? 🌊 cafe\u0301"  # the last accent is a combining one, which NFC folds
    multi_turn = [
        *conversation(system="Be brief.", user=question, assistant="<think>\n15 + 34\n</think>\n\nThe sum is 49."),
        *conversation(user="  Now add 7.\n"),
    ]
    custom = read_template("custom")
    return [
        Prompt(question),
        Prompt(question, chat=False),
        Prompt(non_ascii),
        Prompt(non_ascii, chat=False),
        Prompt(" Two  spaces,\ta tab, it's 1234.5\n\n", chat=False),
        Prompt(conversation(user=question)),
        Prompt(conversation(system="Answer with a number.", user=question)),
        Prompt(multi_turn),
        Prompt(question, chat_template_args={"enable_thinking": False}),
        Prompt(question, chat_template_args={"enable_thinking": True}),
        Prompt(question, chat_template=custom),
        Prompt(multi_turn, chat_template=custom),
        # Jinja's own tojson would escape these characters and sort the keys; that of transformers does neither.
        Prompt(question, chat_template=custom, chat_template_args={"style": {"tone": "<dry> & naïve", "max": [1, 2]}}),
    ]
