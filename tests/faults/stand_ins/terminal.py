"""Runs a command on a terminal, which closes once the file `held` exists. Exits with the command's status."""

import os
import pty
import select
import signal
import sys
import time
from pathlib import Path

# The tests themselves may run under nohup.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
command, terminal = pty.fork()
if command == 0:
    os.execvp(sys.argv[1], sys.argv[1:])
while not Path("held").exists():
    if select.select([terminal], [], [], 0.02)[0]:
        # Under nohup the command closes its side, and reading fails.
        try:
            sys.stdout.buffer.write(os.read(terminal, 4096))
        except OSError:
            time.sleep(0.02)
os.close(terminal)
# Several ranks finish their round before they stop, so the reward has to go on.
time.sleep(1)
Path("hold").unlink()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
