"""The errors that envkit adds to Python's own."""

from __future__ import annotations


class EnvError(RuntimeError):
    """An env inside a vector env or a pool failed.

    Args:
        message: What happened, with the env's own traceback.
        index: Which env it was. It is kept as an attribute.
    """

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


class EnvTimeout(EnvError):
    """An env did not finish a step, reset or call within `timeout` seconds. `message` and `index` are `EnvError`'s."""


class SnapshotError(RuntimeError):
    """An env cannot be saved exactly, or a snapshot does not fit the env it is restored into."""


class LogError(OSError):
    """A Monitor log cannot be written. `filename` names it. The env is sound, so it is never restarted for this."""
