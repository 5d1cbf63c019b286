"""Finds the `tidepool` program, and the libtorch that it runs on. torch is not imported."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from pathlib import Path

from tidepool._errors import RunError

TORCH_SERIES = "2.11"
WHEEL_PROGRAM = "tidepool-engine"


def find_engine() -> tuple[str, dict[str, str]]:
    """The program, and the variables to start it with. Python files in a config then run under this interpreter."""
    variables = {"TIDEPOOL_PYTHON": sys.executable, **os.environ}
    if program := os.environ.get("TIDEPOOL_ENGINE"):
        return program, variables
    libraries = filter(None, [str(_torch_folder() / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return _installed_program(), variables | {"LD_LIBRARY_PATH": ":".join(libraries)}


def run_command_line() -> None:
    """Becomes the program, with this process's arguments."""
    try:
        program, variables = find_engine()
    except RunError as error:
        sys.exit(f"error: {error}")
    os.execve(program, ["tidepool", *sys.argv[1:]], variables)


def _installed_program() -> str:
    for distribution in importlib.metadata.distributions(name="tidepool"):
        for file in distribution.files or ():
            if file.name == WHEEL_PROGRAM:
                return str(Path(str(file.locate())).resolve())
    raise RunError("the `tidepool` program is not installed; install the wheel, or name a build in TIDEPOOL_ENGINE")


def _torch_folder() -> Path:
    remedy = f"run `pip install torch=={TORCH_SERIES}.0`"
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        raise RunError(f"{sys.executable} has no torch; {remedy}")
    folder = Path(torch.origin).parent
    # Another version would fail with a missing symbol, or worse.
    version = re.search(r"__version__ = .(\d+\.\d+)", (folder / "version.py").read_text())
    if version and version[1] != TORCH_SERIES:
        raise RunError(f"Tidepool needs torch {TORCH_SERIES}, not {version[1]}; {remedy}")
    return folder
