"""Ends code that has run for too long, in a process that has to go on."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# No library is known to use this one. SIGALRM is math-verify's.
INTERRUPT_SIGNAL = signal.SIGRTMIN + 7

_is_main_thread_due = False


class TimeLimitError(BaseException):
    """It is no `Exception`, so that code which catches those and tries again still ends."""

    def __str__(self) -> str:
        return "it ran over its time limit, and was interrupted here"


@contextmanager
def interruptible_main_thread() -> Iterator[None]:
    """Lets `interrupt` end even a system call of the main thread's. In another thread this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    usual_handler = signal.signal(INTERRUPT_SIGNAL, _raise_if_due)
    try:
        yield
    finally:
        signal.signal(INTERRUPT_SIGNAL, usual_handler)


def interrupt(thread: threading.Thread) -> None:
    """Raises a `TimeLimitError` in `thread`. Any but the main thread first returns from the call that it is in."""
    global _is_main_thread_due
    if thread.ident is None or not thread.is_alive():
        return
    if thread is threading.main_thread():
        _is_main_thread_due = True
        signal.pthread_kill(thread.ident, INTERRUPT_SIGNAL)
    else:
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(TimeLimitError))


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Interrupts the enclosed code after `seconds`."""
    global _is_main_thread_due
    thread = threading.current_thread()
    timer = threading.Timer(seconds, interrupt, [thread])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        if thread is threading.main_thread():
            # A signal that is still on its way must not end whatever comes next.
            _is_main_thread_due = False


def _raise_if_due(*_: object) -> None:
    global _is_main_thread_due
    if _is_main_thread_due:
        _is_main_thread_due = False
        raise TimeLimitError
