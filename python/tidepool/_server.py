"""Runs the caller's functions for the program, with the handlers that its worker processes use.

They run on the calling thread, one at a time, so they can change the caller's state and use signals. Whatever is async
runs on one event loop, which has a thread of its own.
"""

import importlib
import json
import os
import secrets
import selectors
import socket
import struct
import threading
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from typing import Any, BinaryIO

from tidepool._functions import CallerFunctions
from tidepool._report import CommandReport
from tidepool_worker.episode_host import run_loop
from tidepool_worker.interrupts import time_limit
from tidepool_worker.protocol import Connection, describe
from tidepool_worker.user_code import LOOP

# The name by which the program asks for the `CommandReport`.
REPORT_HANDLER = "run"
# An exception holds on to all its frames, so only the latest are kept.
KEPT_EXCEPTIONS = 256
# The process, user and group of a socket's other end.
CREDENTIALS = struct.Struct("3i")


class CallerServer:
    """Listens on a socket that only this user's processes may use. `selector` says when there is work for it."""

    def __init__(self, functions: CallerFunctions, report: CommandReport, selector: selectors.BaseSelector) -> None:
        self.functions = functions
        self.report = report
        self.selector = selector
        self.exceptions: deque[BaseException] = deque(maxlen=KEPT_EXCEPTIONS)
        self.peers: list[socket.socket] = []
        self.streams: list[threading.Thread] = []
        # A name in the abstract namespace leaves no file behind.
        self.address = f"tidepool-{secrets.token_hex(16)}"
        self.listener = socket.socket(socket.AF_UNIX)
        self.listener.bind(f"\0{self.address}")
        self.listener.listen(socket.SOMAXCONN)
        selector.register(self.listener, selectors.EVENT_READ, self._accept)
        _start_event_loop()

    def exception_behind(self, message: str) -> BaseException | None:
        """The exception of the caller's own whose traceback an error `message` quotes."""
        words = "".join(message.split())
        return next((error for error in self.exceptions if "".join(describe(error).split()) in words), None)

    def close(self) -> None:
        """Is called once the program has ended, which also ends every stream."""
        self.listener.close()
        for stream in self.streams:
            stream.join()
        for peer in self.peers:
            peer.close()

    def _accept(self) -> None:
        peer, _ = self.listener.accept()
        _, user, _ = CREDENTIALS.unpack(peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, CREDENTIALS.size))
        if user != os.geteuid():
            peer.close()
            return
        self.peers.append(peer)
        requests = peer.makefile("rb")
        with suppress(OSError):
            if greeting := requests.readline():
                connection = CallerConnection(self, partial(self._create, json.loads(greeting)), requests, peer)
                self.selector.register(peer, selectors.EVENT_READ, partial(self._answer, connection, peer))

    def _create(self, handler: str, /, **arguments: object) -> object:
        if handler == REPORT_HANDLER:
            return self.report
        return importlib.import_module(f"tidepool_worker.{handler}").Handler(**arguments)

    def _answer(self, connection: Connection, peer: socket.socket) -> None:
        try:
            line = connection.requests.readline()
            if line:
                connection.answer(line)
        except OSError:
            line = b""
        if not line or connection.is_streaming:
            self.selector.unregister(peer)
        if line and connection.is_streaming:
            self.streams.append(threading.Thread(target=connection.handler.stream, args=[connection], daemon=True))
            self.streams[-1].start()


class CallerConnection(Connection):
    """Keeps each call within its time, and remembers what the caller's functions raise."""

    def __init__(
        self, server: CallerServer, create: Callable[..., Any], requests: BinaryIO, peer: socket.socket
    ) -> None:
        self.server = server
        super().__init__(create, lambda: server.functions, requests, peer.makefile("wb"))

    def time_limit(self, seconds: float) -> AbstractContextManager[None]:
        return time_limit(seconds)

    def send_error(self, number: int, error: BaseException) -> None:
        self.server.exceptions.append(error)
        super().send_error(number, error)


@cache
def _start_event_loop() -> None:
    """The loop lasts as long as the process, since a client that has been used on one loop cannot move to another."""
    threading.Thread(target=run_loop, args=[threading.Event()], name="tidepool", daemon=True).start()
    is_running = threading.Event()
    LOOP.call_soon_threadsafe(is_running.set)
    is_running.wait()
