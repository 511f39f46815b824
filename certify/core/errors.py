"""The errors that end a command with a message instead of a traceback."""


class UsageError(ValueError):
    """Bad input or an unsupported combination (exit 2).

    The message says what was found, where, and what to do.
    """


class Inconclusive(RuntimeError):
    """The run could not reach a verdict: a crash, a time-out or an interruption (exit 3)."""
