"""Ends all that a worker has started, in whatever process group or session, when the worker or Tidepool ends.

The process that Tidepool starts forks the worker, and stays behind as a subreaper: the kernel makes it the parent of
every orphan below it. It runs no user code, so it can act while the worker is stuck.
"""

import os
import resource
import select
import signal
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NoReturn

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
STANDARD_OUTPUT = 1
AWAITED_SIGNALS = {signal.SIGCHLD, signal.SIGTERM}


def fork_worker(*socket_files: BinaryIO) -> None:
    """Returns only in the worker, which alone keeps `socket_files` open."""
    _set_process_option(PR_SET_CHILD_SUBREAPER, 1)
    # Slurm signals every process of a job, and that must not end the reaper before its children.
    usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    worker = os.fork()
    if worker == 0:
        # In a group of its own, user code that signals its whole group does not reach the reaper.
        os.setpgid(0, 0)
        _set_process_option(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
        return
    for file in socket_files:
        file.close()
    _wait_for_end(worker)
    # The worker has not been waited for yet, so its id cannot be another process's.
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError):
            kill(worker, signal.SIGKILL)
    _, status = os.waitpid(worker, 0)
    _kill_orphans()
    _exit_with(os.waitstatus_to_exitcode(status))


def _set_process_option(option: int, value: int) -> None:
    # A Python that was built without ctypes can still end the worker's own process group.
    with suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _wait_for_end(worker: int) -> None:
    """Returns once the worker has exited, or Tidepool has sent SIGTERM or is gone. Orphans that exit are reaped."""
    signals, wakeup = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in AWAITED_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED_SIGNALS)
    poll = select.poll()
    poll.register(signals, select.POLLIN)
    # Standard output reports an error when its reader, which is Tidepool, has closed.
    poll.register(STANDARD_OUTPUT, 0)
    while STANDARD_OUTPUT not in dict(poll.poll()) and signal.SIGTERM not in os.read(signals, 1024):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid == worker:
                return
            os.waitpid(exited.si_pid, 0)


def _kill_orphans() -> None:
    """Each round makes orphans of the next generation, until none is left that may be killed."""
    while killed := [child for child in _children() if _try_kill(child)]:
        for child in killed:
            os.waitpid(child, 0)


def _children() -> list[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    children = []
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            # The state and the parent follow the command's name, which is in brackets and may hold any text.
            _, parent, *_ = (process / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(process.name))
    return children


def _try_kill(process: int) -> bool:
    """False if it runs as another user, as under sudo."""
    try:
        os.kill(process, signal.SIGKILL)
    except PermissionError:
        return False
    return True


def _exit_with(code: int) -> NoReturn:
    """Ends as the worker did, so that Tidepool can report how. A negative `code` is a signal."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-code})
        signal.raise_signal(-code)
    os._exit(code)
