"""Passes the signals that stop a run on to the program, which then saves."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)

# The handlers that have been replaced, by signal.
_usual_handlers: dict[int, Any] = {}
_forking_thread = threading.local()


@contextmanager
def passing_signals_to(process: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    """The list gets the signals that come. A second Ctrl-C ends all at once."""
    caught: list[int] = []

    def pass_on(number: int, _: object) -> None:
        caught.append(number)
        process.send_signal(number)
        if caught.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt

    can_listen = threading.current_thread() is threading.main_thread()
    wanted = [
        number for number in STOP_SIGNALS if can_listen and signal.getsignal(number) not in (signal.SIG_IGN, None)
    ]
    replaced = {int(number): signal.signal(number, pass_on) for number in wanted}
    # A callback may start a command of its own, and the first one has replaced the caller's own handlers.
    first_replaced = replaced.keys() - _usual_handlers.keys()
    _usual_handlers.update({number: replaced[number] for number in first_replaced})
    try:
        yield caught
    finally:
        for number, handler in replaced.items():
            signal.signal(number, handler)
        for number in first_replaced:
            _usual_handlers.pop(number, None)


def _hold_signals() -> None:
    """A signal that is sent to a new child has to wait until the child has its usual handler."""
    _forking_thread.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_usual_handlers))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking_thread.mask)


def _restore_handlers_in_child() -> None:
    """`multiprocessing` ends its children with SIGTERM, and would wait for ever for one that passed it on."""
    while _usual_handlers:
        signal.signal(*_usual_handlers.popitem())
    _release_signals()


os.register_at_fork(before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers_in_child)
