"""Renders prompts with every chat template that TRL ships. Usage: trl_templates.py PROMPTS.json OUT.json."""

import json
import sys
from importlib.resources import files
from pathlib import Path
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template


def render(template: str, prompt: dict[str, Any]) -> str | None:
    """What transformers makes of the prompt, or None if the template raises."""
    try:
        texts, _ = render_jinja_template(
            [prompt["prompt"]],
            tools=prompt.get("tools"),
            chat_template=template,
            add_generation_prompt=True,
            bos_token="<s>",
            eos_token="</s>",
        )
    except Exception:
        return None
    return str(texts[0])


def main() -> None:
    prompts = json.loads(Path(sys.argv[1]).read_text())
    by_name = {}
    for file in sorted(Path(str(files("trl"))).glob("chat_templates/*.jinja")):
        template = file.read_text()
        by_name[file.stem] = {"source": template, "prompts": [render(template, prompt) for prompt in prompts]}
    Path(sys.argv[2]).write_text(json.dumps(by_name))


if __name__ == "__main__":
    main()
