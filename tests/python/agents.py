"""Agents for the tests. They use only the standard library, and report what they saw beside their reward."""

import asyncio
import itertools
import json
import os
import sys
import threading
import time
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"
FATAL_REMAINDER = 3
episode_numbers = itertools.count()


class RefusedError(Exception):
    def __init__(self, status, body):
        super().__init__(f"{status}: {body['error']['message']}")
        self.status = status


class Client:
    """Keeps the ids of each call, as the endpoint reports them."""

    def __init__(self, base_url, api_key):
        self.address = urlsplit(base_url)
        self.api_key = api_key
        self.calls = []

    async def send(self, route, body):
        reader, writer = await asyncio.open_connection(self.address.hostname, self.address.port)
        content = json.dumps(body).encode()
        headers = f"Authorization: Bearer {self.api_key}\r\nContent-Type: application/json\r\nConnection: close"
        writer.write(
            f"POST {route} HTTP/1.1\r\nHost: x\r\n{headers}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
        )
        writer.write(content)
        await writer.drain()
        return reader, writer

    async def post(self, route, body):
        reader, writer = await self.send(route, body)
        try:
            head, _, content = (await reader.read()).partition(b"\r\n\r\n")
        finally:
            writer.close()
        status = int(head.split()[1])
        if status != 200:
            raise RefusedError(status, json.loads(content))
        return json.loads(content)

    async def chat(self, messages, **fields):
        reply = await self.post(CHAT, {"messages": messages, "return_token_ids": True, **fields})
        for choice in reply["choices"]:
            call = {"prompt_ids": reply["prompt_token_ids"], "completion_ids": choice["token_ids"]}
            self.calls.append(call | {"temperature": fields.get("temperature")})
        return reply["choices"][0]["message"]

    def outcome(self):
        """A reward that differs among the episodes of a random model."""
        return {"reward": sum(sum(call["completion_ids"]) for call in self.calls) % 7, "calls": self.calls}


def user(text):
    return {"role": "user", "content": text}


async def planner(row, base_url, api_key):
    """Five sequences, or six: the conversation, a helper at its own temperature, a retry, and a trimmed context."""
    client = Client(base_url, api_key)
    conversation = [user(row["prompt"])]
    plan = await client.chat(conversation)
    helpers = [
        client.chat([user(f"Help: {plan['content']}")], temperature=0.5),
        client.chat([user("Check.")], top_p=0.9),
    ]
    await asyncio.gather(*helpers)
    conversation += [plan, user("Go on.")]
    draft = await client.chat(conversation, max_tokens=4096)
    await client.chat(conversation, max_tokens=3, seed=1)
    final = await client.chat([user("Go on."), draft, user("Answer.")], temperature=0)
    # Episodes with more sequences must not weigh more in their group's baseline.
    if len(final["content"]) % 2:
        await client.chat([user("More.")])
    return client.outcome()


async def in_ids(row, base_url, api_key):
    """Talks as verifiers' training client does."""
    client = Client(base_url, api_key)
    ids = (await client.post("/tokenize", {"messages": [user(row["prompt"])]}))["tokens"]
    for _ in range(2):
        parameters = {"logprobs": 1, "stop_token_ids": [5], "max_tokens": 4, "skip_special_tokens": False}
        reply = await client.post("/inference/v1/generate", {"token_ids": ids, "sampling_params": parameters})
        choice = reply["choices"][0]
        named = [f"token_id:{token}" for token in choice["token_ids"]]
        assert [entry["token"] for entry in choice["logprobs"]["content"]] == named
        client.calls.append({"prompt_ids": ids, "completion_ids": choice["token_ids"]})
        ids = [*ids, *choice["token_ids"], 7, 8]
    return client.outcome()


async def in_text(row, base_url, api_key):
    """Goes on from its own completions, which it has as text."""
    client = Client(base_url, api_key)
    text = row["prompt"]
    for _ in range(2):
        reply = await client.post("/v1/completions", {"prompt": text, "max_tokens": 2, "return_token_ids": True})
        choice = reply["choices"][0]
        client.calls.append({"prompt_ids": choice["prompt_token_ids"], "completion_ids": choice["token_ids"]})
        text += f"{choice['text']} and"
    return client.outcome()


def plain(row, base_url, api_key, seed):
    """Not async. Its rows have no prompt."""
    body = json.dumps({"messages": [user(f"Count {row['things']}.")], "stop": "e"}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(f"{base_url}/chat/completions", body, headers)) as response:
        text = json.load(response)["choices"][0]["message"]["content"]
    return {"reward": len(text), "seed": seed, "text": text}


async def greedy_for_more(row, base_url, api_key, words=1):
    """Calls until it is refused, and says why."""
    client = Client(base_url, api_key)
    conversation = []
    try:
        while True:
            conversation.append(user("more " * words))
            conversation.append(await client.chat(conversation))
    except RefusedError as error:
        return client.outcome() | {"refusal": str(error)}


CROWD = 1000
all_have_called = asyncio.Event()
crowd = {"called": 0, "most_threads": 0}


async def in_a_crowd(row, base_url, api_key):
    """None ends until all are open. Of each hundred, five go wrong, each in its own way."""
    number = next(episode_numbers)
    client = Client(base_url, api_key)
    mark = user(f"episode {number}")
    await client.chat([mark])
    crowd["called"] += 1
    crowd["most_threads"] = max(crowd["most_threads"], threading.active_count())
    if crowd["called"] == CROWD:
        all_have_called.set()
    await all_have_called.wait()
    if number % 100 == 1:
        await asyncio.sleep(1e6)
    elif number % 100 == 2:
        raise ValueError("it gives up")
    elif number % 100 == 3:
        sys.exit(3)
    elif number % 100 == 4:
        _, writer = await client.send(CHAT, {"messages": [mark]})
        writer.transport.abort()
    while number % 100 == 5:
        await client.chat([mark])
    return {"reward": 1 + number % 2, "number": number, "threads": crowd["most_threads"]}


earlier_clients = []


async def with_an_old_key(row, base_url, api_key):
    """Tries the keys of the episodes before it, one that it has made up, and none."""
    statuses = []
    for other in [*earlier_clients, Client(base_url, api_key[:-1] + "x"), Client(base_url, "")]:
        try:
            await other.chat([user("late")])
            statuses.append(200)
        except RefusedError as error:
            statuses.append(error.status)
    client = Client(base_url, api_key)
    earlier_clients.append(client)
    await client.chat([user("own")])
    return {"reward": len(earlier_clients), "statuses": statuses}


async def blocking_the_loop(row, base_url, api_key):
    number = next(episode_numbers)
    client = Client(base_url, api_key)
    await client.chat([user("a")])
    if number == 0:
        time.sleep(1e6)
    await client.chat([user("b")])
    return 1 + number % 2


def spinning(row, base_url, api_key):
    outcome = plain({"things": "sheep"}, base_url, api_key, 0)
    number = next(episode_numbers)
    while number == 0:
        pass
    return outcome["reward"] + 1


async def crashing_once(row, base_url, api_key, marker):
    client = Client(base_url, api_key)
    await client.chat([user("a")])
    if not Path(marker).exists():
        Path(marker).mkdir()
        os._exit(7)
    return client.outcome()


async def ending_its_process(row, base_url, api_key, holds_lock):
    """Only the reply decides which episodes do, so they do so again when they are played again."""
    client = Client(base_url, api_key)
    await client.chat([user("a")])
    if client.calls[0]["completion_ids"][0] % 8 == FATAL_REMAINDER:
        if holds_lock:
            sum(range(10**18))
        os._exit(7)
    await asyncio.sleep(0.2)
    return 1.0


async def blocking_a_little(row, base_url, api_key):
    await Client(base_url, api_key).chat([user("a")])
    # The loop is held by a task of the episode's, and not by the episode's own.
    await asyncio.gather(_block(0.5))
    return 1.0


async def _block(seconds):
    time.sleep(seconds)


async def with_fields(row, base_url, api_key, fields, num_calls=1):
    client = Client(base_url, api_key)
    for _ in range(num_calls):
        await client.chat([user("a")], **fields)
    return client.outcome() | {"reward": 1.0}


async def waiting_for(row, base_url, api_key, gate, free_episodes):
    """The episodes after the first few wait until the file `gate` exists."""
    number = next(episode_numbers)
    client = Client(base_url, api_key)
    await client.chat([user(row["prompt"])])
    while number >= free_episodes and not Path(gate).exists():
        await asyncio.sleep(0.02)
    return client.outcome()


def with_no_endpoint(row):
    return 1.0


def wordy(row, base_url, api_key):
    return "well done"
