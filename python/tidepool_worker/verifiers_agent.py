"""Plays an environment of the `verifiers` library, with the episode's endpoint as its model."""

import asyncio
import importlib
import itertools
import json
import os
import shlex
import shutil
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

from tidepool_worker.episode_host import Assignment, EpisodeHost
from tidepool_worker.protocol import MistakeError, UserValue

# Each episode starts a process for its harness.
CONCURRENCY = 32
# verifiers keeps an HTTP client for every key that it has seen, until its servers stop.
EPISODES_BETWEEN_RESTARTS = 1024


class Handler(EpisodeHost):
    def __init__(self, taskset: str, settings: dict[str, Any], num_tasks: int | None, most_tasks: int) -> None:
        super().__init__()
        self.clients = _import("clients")
        _require_uv()
        try:
            self.env = _import("utils.loaders").load_environment(_local_config(taskset, settings))
        except (ModuleNotFoundError, ValueError) as error:
            raise MistakeError(str(error)) from None
        _refuse_unsandboxed_code(self.env.config, settings)
        _refuse_hosted_models(self.env.config, settings)
        if num_tasks is None and not self.env.taskset.bounded:
            raise MistakeError(f"`{taskset}` has no last task; say how many to use in `tasks`")
        self.all_tasks = list(itertools.islice(self.env.taskset, num_tasks or most_tasks + 1))
        if len(self.all_tasks) > most_tasks:
            raise MistakeError(f"`{taskset}` has over {most_tasks} tasks; say how many to use in `tasks`")

        self.servers: AsyncExitStack | None = None
        self.servers_lock = asyncio.Lock()
        self.num_playing = 0
        self.num_played = 0

    def describe(self) -> dict[str, object]:
        rows = [{"task": index, "key": task.key, **_prompt_column(task)} for index, task in enumerate(self.all_tasks)]
        return {"concurrency": CONCURRENCY, "tasks": rows}

    async def play(self, assignment: Assignment) -> UserValue:
        index = assignment.row.get("task")
        if not isinstance(index, int) or not 0 <= index < len(self.all_tasks):
            raise MistakeError(f"a row needs the column `task`, a number below {len(self.all_tasks)}")
        # verifiers reads keys from variables, and keeps those with API_KEY in their name from its harnesses.
        variable = f"TIDEPOOL_API_KEY_{id(assignment)}_{self.num_played}"
        client = self.clients.EvalClientConfig(base_url=assignment.base_url, api_key_var=variable)
        context = self.clients.ModelContext(client=client, model="policy", sampling=_import("types").SamplingConfig())
        os.environ[variable] = assignment.api_key
        try:
            async with self._serving():
                episode = await self.env.run_episode(self.all_tasks[index], context)
        finally:
            del os.environ[variable]
        return _outcome(episode, assignment.base_url)

    async def close(self) -> None:
        if self.servers is not None:
            await self.servers.aclose()
        self.servers = None

    @asynccontextmanager
    async def _serving(self) -> AsyncIterator[None]:
        """Has the environment's own servers up, and restarts them between rounds now and then."""
        async with self.servers_lock:
            if self.num_playing == 0 and self.num_played >= EPISODES_BETWEEN_RESTARTS:
                await self.close()
                self.num_played = 0
            if self.servers is None:
                servers = AsyncExitStack()
                await servers.enter_async_context(self.env.serving())
                self.servers = servers
            self.num_playing += 1
            self.num_played += 1
        try:
            yield
        finally:
            self.num_playing -= 1


def _import(name: str) -> UserValue:
    try:
        return importlib.import_module(f"verifiers.v1.{name}")
    except ImportError as error:
        raise MistakeError(f"it needs verifiers 0.4 ({error}); run `{_pip_install('verifiers uv')}`") from None


def _pip_install(packages: str) -> str:
    return f"{shlex.quote(sys.executable)} -m pip install {packages}"


def _require_uv() -> None:
    """Harnesses run under uv, and verifiers would download and run an installer if it found none."""
    os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(Path(sys.executable).parent)])
    if shutil.which("uv") is None:
        raise MistakeError(f"verifiers starts its harnesses with uv, which is missing; run `{_pip_install('uv')}`")


def _local_config(taskset: str, settings: dict[str, Any]) -> UserValue:
    """The environment's config. What `settings` leave open runs on this machine, and gives the model no shell."""
    loaders = _import("utils.loaders")
    local = settings | {"taskset": settings.get("taskset", {}) | {"id": taskset}}
    for role, seat in _seats(loaders.resolve_env_config(local)).items():
        defaults: dict[str, Any] = {}
        if seat.runtime.type == "prime":
            defaults["runtime"] = {"type": "subprocess"}
        chooses_runtime = "runtime" in settings.get(role, {})
        if seat.harness is None and loaders.default_harness_id(taskset) == "bash" and not chooses_runtime:
            defaults["harness"] = {"id": "null"}
        local[role] = defaults | settings.get(role, {})
    return loaders.resolve_env_config(local)


def _seats(config: UserValue) -> dict[str, Any]:
    return dict(_import("configs.agent").agent_config_fields(config))


def _refuse_unsandboxed_code(config: UserValue, settings: dict[str, Any]) -> None:
    for role, harness in config.agent_harnesses().items():
        runs_code = _import("utils.loaders").harness_class(harness.id).EXECUTES_CODE
        is_on_host = _seats(config)[role].runtime.type == "subprocess"
        if runs_code and is_on_host and "runtime" not in settings.get(role, {}):
            raise MistakeError(
                f"the harness `{harness.id}` runs the model's code; say where in `env.{role}.runtime.type`, "
                'such as "docker", or "subprocess" for this machine with no sandbox'
            )


def _refuse_hosted_models(config: UserValue, settings: dict[str, Any]) -> None:
    hosted = _import("configs.client").DEFAULT_PRIME_INFERENCE_URL
    if hosted in config.model_dump_json() and hosted not in json.dumps(settings):
        raise MistakeError(f"a judge or a seat would send episodes to {hosted}; give its `base_url` in `env`")


def _prompt_column(task: UserValue) -> dict[str, str]:
    return {"prompt": task.data.prompt} if isinstance(task.data.prompt, str) else {}


def _outcome(episode: UserValue, base_url: str) -> dict[str, Any]:
    """Every call to the policy is trained on with one reward, so the seats that it plays have to agree on that."""
    if not episode.ok:
        errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
        raise RuntimeError("; ".join(f"{error.type}: {error.message}" for error in errors) or "the episode failed")
    traces = [trace for trace in episode.traces if trace.agent.config.client.base_url == base_url]
    if idle := [trace.agent.name for trace in traces if not trace.agent.trainable]:
        raise MistakeError(f"the seat `{idle[0]}` is not to be trained; give it a model in `env.{idle[0]}.client`")
    if len({trace.reward for trace in traces}) != 1:
        raise MistakeError("the seats that the policy plays must share one reward; give the others a `client` in `env`")
    parts = {name: part.value for name, part in traces[0].rewards.items() if part is not None}
    return {**traces[0].metrics, **parts, "reward": traces[0].reward}
