"""Plays against an OpenEnv server. Each episode is one session on its `/ws`, whose step rewards are summed."""

import asyncio
import importlib
import json
import shlex
import sys
import urllib.request
from contextlib import suppress
from typing import Any

from tidepool_worker.episode_host import Assignment, EpisodeHost
from tidepool_worker.protocol import MistakeError, UserValue
from tidepool_worker.user_code import finish

MOST_SESSIONS = 32
CONNECT_SECONDS = 60
RETRY_SECONDS = 0.1
MOST_MESSAGE_BYTES = 64 << 20
# The titles of the action schemas of environments that offer MCP tools.
TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")


class Handler(EpisodeHost):
    def __init__(self, url: str, reset: dict[str, Any], num_tasks: int) -> None:
        super().__init__()
        self.openai = _import("openai")
        self.server = Server(url.rstrip("/"))
        self.reset = reset
        self.num_tasks = num_tasks
        self.client: Any = None

    def describe(self) -> dict[str, object]:
        rows = [{"seed": seed} for seed in range(self.num_tasks)]
        return {"concurrency": finish(self.server.count_free_sessions()), "tasks": rows}

    async def play(self, assignment: Assignment) -> UserValue:
        self.client = self.client or self.openai.AsyncOpenAI(api_key="-", max_retries=0, timeout=None)
        client = self.client.with_options(base_url=assignment.base_url, api_key=assignment.api_key)
        row = assignment.row
        session = await self.server.open_session()
        try:
            await session.reset({"seed": row.get("seed", assignment.seed)} | self.reset | (row.get("reset") or {}))
            while not session.is_done:
                try:
                    reply = await client.chat.completions.create(model="policy", **session.request())
                except self.openai.BadRequestError as error:
                    # The episode has used up its calls, its tokens or its context, and keeps what it has earned.
                    if session.num_turns == 0 or "`agent.max_" not in error.message:
                        raise
                    break
                await session.act(reply.choices[0].message.model_dump(exclude_none=True))
        finally:
            await session.socket.close()
        return {"reward": session.reward, "is_done": session.is_done}


class Server:
    def __init__(self, url: str) -> None:
        self.websockets = _import("websockets")
        self.socket_url = f"ws{url.removeprefix('http')}/ws"
        try:
            with urllib.request.urlopen(f"{url}/schema", timeout=CONNECT_SECONDS) as response:
                self.action_schema: dict[str, Any] = json.load(response)["action"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise MistakeError(f"{url}/schema is not that of a running OpenEnv server: {error}") from None

    async def count_free_sessions(self) -> int:
        """A server does not say how many sessions it takes until it refuses one."""
        sockets: list[UserValue] = []
        while len(sockets) < MOST_SESSIONS and (socket := await self._connect()):
            sockets.append(socket)
        await asyncio.gather(*(socket.close() for socket in sockets))
        return max(len(sockets), 1)

    async def open_session(self) -> "Session":
        """Waits for room, since the session of the episode before may still be closing."""
        while (socket := await self._connect()) is None:
            await asyncio.sleep(RETRY_SECONDS)
        return Session(socket, self.action_schema)

    async def _connect(self) -> UserValue:
        """The socket of a new session, or None if the server is full."""
        socket = await self.websockets.connect(
            self.socket_url, open_timeout=CONNECT_SECONDS, ping_interval=None, max_size=MOST_MESSAGE_BYTES
        )
        # A server that is full says so and closes, perhaps before it has read this.
        with suppress(self.websockets.ConnectionClosed):
            await socket.send(json.dumps({"type": "state"}))
        answer = json.loads(await socket.recv())
        if answer["type"] == "error" and answer["data"].get("code") == "CAPACITY_REACHED":
            await socket.close()
            return None
        return socket


class Session:
    """One episode, as a conversation. The policy acts by calling the server's tools, or else by writing an action."""

    def __init__(self, socket: UserValue, action_schema: dict[str, Any]) -> None:
        self.socket = socket
        self.action_schema = action_schema
        self.messages: list[dict[str, Any]] = []
        self.tools: list[dict[str, Any]] = []
        self.reward = 0.0
        self.num_turns = 0
        self.is_done = False

    def request(self) -> dict[str, Any]:
        return {"messages": self.messages} | ({"tools": self.tools} if self.tools else {})

    async def reset(self, arguments: dict[str, Any]) -> None:
        if self.action_schema.get("title") in TOOL_ACTIONS:
            listing = await self._exchange("step", {"type": "list_tools"})
            self.tools = [_as_openai_tool(tool) for tool in listing["observation"]["tools"]]
        opening = await self._exchange("reset", arguments)
        self.is_done = bool(opening.get("done"))
        text = _as_text(opening["observation"])
        if not self.tools:
            text += f"\n\n{_instruction(self.action_schema)}"
        self.messages.append({"role": "user", "content": text})

    async def act(self, message: dict[str, Any]) -> None:
        self.messages.append(message)
        self.num_turns += 1
        if not self.tools:
            action = _read_action(message.get("content", ""), self.action_schema)
            self.messages.append({"role": "user", "content": await self._step(action)})
            return
        self.is_done = not message.get("tool_calls")
        for call in message.get("tool_calls", []):
            function = call["function"]
            action = {
                "type": "call_tool",
                "tool_name": function["name"],
                "arguments": json.loads(function["arguments"]),
            }
            if not self.is_done:
                self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": await self._step(action)})

    async def _step(self, action: dict[str, Any] | None) -> str:
        """What the policy reads next. An action that is not valid is its own doing, so it is told."""
        if action is None:
            return _instruction(self.action_schema)
        try:
            result = await self._exchange("step", action)
        except InvalidMessageError as error:
            return json.dumps({"error": str(error)}, ensure_ascii=False)
        self.reward += result.get("reward") or 0.0
        self.is_done = bool(result.get("done"))
        return _as_text(result["observation"])

    async def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        await self.socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(await self.socket.recv())
        if answer["type"] != "error":
            return dict(answer["data"])
        error_type = InvalidMessageError if answer["data"].get("code") == "VALIDATION_ERROR" else RuntimeError
        details = [f"{one.get('loc')}: {one.get('msg')}" for one in answer["data"].get("errors", [])]
        raise error_type("; ".join([f"the server refused a {kind}: {answer['data'].get('message')}", *details]))


class InvalidMessageError(Exception):
    """What was sent does not suit the server's schema."""


def _import(name: str) -> UserValue:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        command = f"{shlex.quote(sys.executable)} -m pip install openai websockets"
        raise MistakeError(f"it needs {name} ({error}); run `{command}`") from None


def _as_openai_tool(tool: dict[str, Any]) -> dict[str, Any]:
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _as_text(observation: dict[str, Any]) -> str:
    """`metadata` is for logs and may give the answer away, so it is shown only by a server that says nothing else."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    return json.dumps(fields or observation.get("metadata") or {}, ensure_ascii=False)


def _only_field(schema: dict[str, Any]) -> str | None:
    """The field that makes up an action, if one alone does."""
    fields = schema.get("required") or [name for name in schema.get("properties", {}) if name != "metadata"]
    return fields[0] if len(fields) == 1 else None


def _instruction(schema: dict[str, Any]) -> str:
    properties = {name: value for name, value in schema.get("properties", {}).items() if name != "metadata"}
    if (field := _only_field(schema)) and len(properties) == 1:
        return f"Reply with only this: {properties[field].get('description', field)}"
    return f"Reply with only a JSON object of this schema: {json.dumps(schema | {'properties': properties})}"


def _read_action(reply: str, schema: dict[str, Any]) -> dict[str, Any] | None:
    """The JSON object that follows any reasoning, or else that text as the value of an action's only field."""
    text = reply.rpartition("</think>")[2].strip()
    try:
        value = json.loads(text.removeprefix("```json").strip("`"))
    except ValueError:
        value = text
    if isinstance(value, dict):
        return value
    if (field := _only_field(schema)) is None:
        return None
    return {field: text if schema["properties"][field].get("type") == "string" else value}
