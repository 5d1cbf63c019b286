"""Runs one command of the program, and serves it until it ends."""

import io
import os
import selectors
import signal
import subprocess
import sys
from codecs import getincrementaldecoder
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import IO, TextIO

from tidepool._engine import find_engine
from tidepool._errors import InputError, RunError, StoppedError
from tidepool._functions import CallerFunctions
from tidepool._report import CommandReport
from tidepool._server import CallerServer
from tidepool._signals import passing_signals_to
from tidepool_worker.interrupts import interruptible_main_thread

POLL_SECONDS = 0.05
# The program's exit statuses.
BAD_INPUT = 2
RESUMABLE = 75


def run_command(command: str, report: CommandReport, functions: CallerFunctions, output: TextIO | None = None) -> str:
    """Returns what the program prints as its result, unless that goes to `output`."""
    result = io.StringIO()
    program, variables = find_engine()
    with selectors.DefaultSelector() as selector, closing(CallerServer(functions, report, selector)) as server:
        variables["TIDEPOOL_CALLER"] = server.address
        # The program asks the kernel to kill it if its supervisor ends first.
        variables["TIDEPOOL_SUPERVISOR"] = str(os.getpid())
        with (
            _started(program, command, variables) as process,
            passing_signals_to(process) as caught,
            interruptible_main_thread(),
        ):
            _copy_when_ready(process.stdout, output or result, selector)
            _copy_when_ready(process.stderr, sys.stderr, selector)
            _serve(process, selector, caught)
    if caught:
        _end_as_signalled(caught[0], report, has_saved=process.returncode == RESUMABLE)
    if process.returncode != 0:
        message = _error_message(report, process.returncode)
        error_type = {BAD_INPUT: InputError, RESUMABLE: StoppedError}.get(process.returncode, RunError)
        raise error_type(message) from server.exception_behind(message)
    return result.getvalue()


@contextmanager
def _started(program: str, command: str, variables: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    is_in_terminal = sys.stderr.isatty() and sys.stderr is sys.__stderr__
    try:
        # In a session of its own it gets a Ctrl-C once, from here.
        process = subprocess.Popen(
            [program, command],
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=None if is_in_terminal else subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise RunError(f"cannot start {program}: {error}") from None
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def _copy_when_ready(pipe: IO[bytes] | None, target: TextIO, selector: selectors.BaseSelector) -> None:
    if pipe is None:
        return
    decoder = getincrementaldecoder("utf-8")(errors="replace")

    def copy() -> None:
        chunk = os.read(pipe.fileno(), io.DEFAULT_BUFFER_SIZE)
        target.write(decoder.decode(chunk, final=not chunk))
        target.flush()
        if not chunk:
            selector.unregister(pipe)

    selector.register(pipe, selectors.EVENT_READ, copy)


def _serve(process: subprocess.Popen[bytes], selector: selectors.BaseSelector, caught: list[int]) -> None:
    """Does whatever is ready, until the program has ended and nothing is left to read."""
    while caught.count(signal.SIGINT) < 2:
        has_ended = process.poll() is not None
        ready = selector.select(0 if has_ended else POLL_SECONDS)
        if has_ended:
            # No answer would be read any more.
            ready = [(key, events) for key, events in ready if key.fileobj in (process.stdout, process.stderr)]
        if has_ended and not ready:
            return
        for key, _ in ready:
            handle: Callable[[], None] = key.data
            handle()


def _end_as_signalled(number: int, report: CommandReport, has_saved: bool) -> None:
    """Lets the signal do what it would have done. For Ctrl-C, that is to raise `KeyboardInterrupt`."""
    if has_saved and report.folder:
        print(f"stopped; the same call with out={str(report.folder)!r} resumes the run", file=sys.stderr)
    signal.raise_signal(number)


def _error_message(report: CommandReport, status: int) -> str:
    """The program's own message, without the command line's way to say where a setting is."""
    if not report.errors:
        ending = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        return f"the program {ending}"
    message = report.errors[0].removeprefix("error: ").removeprefix("<keywords>: ")
    for argument in report.command_line:
        assignment = argument.removeprefix("--set=")
        message = message.removeprefix(f"--set {assignment}: ").removeprefix(f"--set {assignment.partition('=')[0]}: ")
    return message
