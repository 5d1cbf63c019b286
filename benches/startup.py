"""Times a launch until its first token, from outside: a reward server notes when a one-token completion reaches it."""

import json
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from statistics import median
from threading import Thread

from report import Check
from runs import build_tidepool, overrides, train

NUM_LAUNCHES = 3
MOST_S = 2.5


def check_startup(model: str) -> Check:
    arrivals: list[float] = []

    class Judge(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            arrivals.append(time.perf_counter())
            group = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"scores": list(range(len(group["completions"])))}).encode())

        def log_message(self, *_arguments: object) -> None:
            """Keeps the output for the results."""

    settings = {"steps": 1, "policy.model": model, "data.eval": [], "rollout.max_new_tokens": 1}
    command, seconds = [*build_tidepool(), *overrides(settings | {"checkpoint.at_end": False})], []
    with HTTPServer(("127.0.0.1", 0), Judge) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        reward = f'rewards=[(name: "http", args: (url: "http://127.0.0.1:{server.server_port}", workers: 1))]'
        for _ in range(NUM_LAUNCHES):
            arrivals.clear()
            started = time.perf_counter()
            train([*command, "--set", reward])
            seconds.append(arrivals[0] - started)
        server.shutdown()
    result = f"{median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
    return Check("From launch to the first sampled token", result, f"under {MOST_S:g} s", median(seconds) < MOST_S)
