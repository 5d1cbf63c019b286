"""A hub on the loopback interface, with as much of the API as `load_dataset` and `hf download` use."""

import hashlib
import json
import posixpath
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "0" * 40

_FILE = re.compile(r"/datasets/(?P<id>[^/]+/[^/]+)/resolve/[^/]+/(?P<path>.+)")
_API = re.compile(r"/api/datasets/(?P<id>[^/]+/[^/]+)(?:/(?P<route>[^/]+)/[^/]+/?(?P<path>.*))?")


@dataclass
class Repository:
    files: dict[str, bytes]
    card_data: object

    def entries(self) -> dict[str, dict[str, Any]]:
        """Every file and folder, as the hub's `tree` route describes them."""
        entries: dict[str, dict[str, Any]] = {}
        for path, content in self.files.items():
            entries[path] = {"type": "file", "path": path, "size": len(content), "oid": _etag(content)}
            for folder in map(str, PurePosixPath(path).parents[:-1]):
                entries[folder] = {"type": "directory", "path": folder, "oid": COMMIT}
        return entries


def _etag(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()


@contextmanager
def serve(repositories: dict[str, Repository]) -> Iterator[str]:
    """Serves the data sets by their ids, and yields the value for `HF_ENDPOINT`."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            url = urlsplit(self.path)
            found = _FILE.fullmatch(unquote(url.path)) or _API.fullmatch(unquote(url.path))
            if found is None or found["id"] not in repositories:
                self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
            elif found.re is _FILE:
                self.send_file(repositories[found["id"]], found["path"])
            elif found["route"] == "tree":
                is_recursive = parse_qs(url.query).get("recursive", [""])[0].lower() == "true"
                self.send_tree(repositories[found["id"]], found["path"], is_recursive)
            else:
                repository = repositories[found["id"]]
                siblings = [{"rfilename": path} for path in repository.files]
                self.send_json(
                    {"id": found["id"], "sha": COMMIT, "siblings": siblings, "cardData": repository.card_data}
                )

        def do_HEAD(self) -> None:
            self.do_GET()

        def do_POST(self) -> None:
            """The only such route is `paths-info`."""
            found = _API.fullmatch(unquote(urlsplit(self.path).path))
            assert found is not None
            form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            entries = repositories[found["id"]].entries()
            self.send_json([entries[path] for path in map(posixpath.normpath, form["paths"]) if path in entries])

        def send_file(self, repository: Repository, path: str) -> None:
            if path in repository.files:
                self.reply(200, repository.files[path], {"ETag": f'"{_etag(repository.files[path])}"'})
            else:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

        def send_tree(self, repository: Repository, folder: str, is_recursive: bool) -> None:
            prefix = "".join(f"{part}/" for part in PurePosixPath(folder).parts)
            below = {path: entry for path, entry in repository.entries().items() if path.startswith(prefix)}
            if below:
                self.send_json(
                    [entry for path, entry in below.items() if is_recursive or "/" not in path[len(prefix) :]]
                )
            else:
                self.reply(404, b"", {"X-Error-Code": "EntryNotFound"})

        def send_json(self, value: object) -> None:
            self.reply(200, json.dumps(value).encode(), {"Content-Type": "application/json"})

        def reply(self, status: int, body: bytes, headers: dict[str, str]) -> None:
            self.send_response(status)
            for name, value in {**headers, "X-Repo-Commit": COMMIT, "Content-Length": str(len(body))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Hundreds of requests would bury the output."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
