"""Serves an OpenEnv environment on a free port of loopback, and prints its URL."""

import importlib
import socket
import sys
import tempfile
from pathlib import Path

import openenv
import uvicorn


def echo_app(folder):
    """The environment that `openenv init` writes, which rewards a message for its length."""
    template = Path(openenv.__file__).parent / "cli/templates/openenv_env"
    for source in template.rglob("*.py"):
        target = folder / "echo_env" / str(source.relative_to(template)).replace("__ENV_NAME__", "echo_env")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(source.read_text().replace("__ENV_CLASS_NAME__", "Echo").replace("__ENV_NAME__", "echo_env"))
    sys.path.insert(0, str(folder))
    return importlib.import_module("echo_env.server.app").app


def tools_app():
    from fastmcp import FastMCP
    from openenv.core.env_server import create_app
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
    from openenv.core.env_server.types import Observation, State

    class Doubler(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self):
            tools = FastMCP("doubler")

            @tools.tool
            def double(number: int) -> int:
                """Doubles a number."""
                return 2 * number

            super().__init__(tools)

        def reset(self, seed=None, **_):
            return Observation(metadata={"task": f"Double {seed}."})

        def _step_impl(self, action, **_):
            return Observation()

        @property
        def state(self):
            return State()

    return create_app(Doubler, CallToolAction, CallToolObservation, max_concurrent_envs=3)


with tempfile.TemporaryDirectory() as scratch:
    app = echo_app(Path(scratch)) if sys.argv[1] == "echo" else tools_app()
listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
