"""The ways in which a command fails."""


class TidepoolError(Exception):
    """The base of them all. If a function of yours is to blame, its own exception is the `__cause__`."""


class InputError(TidepoolError, ValueError):
    """A setting, a file or a row cannot be used."""


class RunError(TidepoolError):
    """The command broke off for another reason."""


class StoppedError(TidepoolError):
    """The run has saved and stopped, as at its time limit. The same call resumes it."""
