"""An agent on OpenAI's own client. Nothing in it knows that it is being trained."""

import re
from typing import Any

from openai import AsyncOpenAI

Message = dict[str, str]


async def agent(row: dict[str, Any], base_url: str, api_key: str) -> dict[str, float]:
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:

        async def ask(messages: list[Message]) -> Message:
            reply = await client.chat.completions.create(model="policy", messages=messages)
            return {"role": "assistant", "content": reply.choices[0].message.content}

        # The planner starts the conversation.
        conversation = [user(f"Write this as a sum: {row['prompt']}")]
        plan = await ask(conversation)

        # A helper works in a context of its own.
        result = await ask([user(f"{plan['content']}\n{row['prompt']}")])

        conversation += [plan, user(f"A helper says: {result['content']}\nWhat is the result?")]
        conversation.append(await ask(conversation))

        # The context is trimmed to its last exchange.
        final = await ask([*conversation[-2:], user("Give only the number.")])

    is_helper_right, is_right = (last_number(reply["content"]) == str(row["answer"]) for reply in (result, final))
    return {"reward": (is_helper_right + is_right) / 2, "is_right": is_right}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def last_number(text: str) -> str | None:
    numbers = re.findall(r"\d+", text)
    return numbers[-1] if numbers else None
