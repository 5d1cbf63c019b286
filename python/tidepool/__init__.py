"""Reinforcement-learning post-training for language models.

Each function runs the `tidepool` program. Its keywords are the sections of a config, and functions among them run in
this process.
"""

from tidepool._commands import evaluate, export, plan, train
from tidepool._errors import InputError, RunError, StoppedError, TidepoolError
from tidepool._run import Run

__all__ = ["InputError", "Run", "RunError", "StoppedError", "TidepoolError", "evaluate", "export", "plan", "train"]
