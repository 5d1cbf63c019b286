"""What a worker starts with. Its first message holds the other modules, of which the last has the handler."""

import os
import sys

# A file in the working directory must not shadow the standard library.
sys.path[:] = filter(None, sys.path)


def main() -> None:
    import json
    import types

    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"{sys.executable} is older than Python 3.10; name a newer one in TIDEPOOL_PYTHON")
    # User code that reads standard input must not take a request.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(0), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.modules["tidepool_worker"] = module = types.ModuleType("tidepool_worker")
    for name, source in json.loads(requests.readline()):
        sys.modules[f"tidepool_worker.{name}"] = module = types.ModuleType(f"tidepool_worker.{name}")
        exec(compile(source, f"<tidepool {name}>", "exec"), vars(module))
        if name == "reaper":
            # It comes first, so that all other modules are loaded in the worker alone.
            module.fork_worker(requests, replies)
    open_code = sys.modules["tidepool_worker.user_code"].UserCode
    sys.modules["tidepool_worker.protocol"].serve(module.Handler, open_code, requests, replies)


main()
