"""The messages between the caller and a shard. Indices are always those of the whole vector env."""

import contextlib
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from envkit.errors import EnvError, EnvTimeout, LogError
from envkit.vec import serialization
from envkit.vec.memory.buffers import Objects
from envkit.vec.serialization import Packed


class Phase(IntEnum):
    """What a shard is doing with an env."""

    IDLE, STEP, RESET, BUILD, CALL, CLOSE = range(6)

    def describe(self) -> str:
        return {Phase.BUILD: "its constructor", Phase.CALL: "a call"}.get(self, self.name.lower())


class Activity(NamedTuple):
    """What a shard posts, so that a crash or a hang is traced to the right env. `count` grows with each job."""

    index: int  # type: ignore[assignment]
    phase: Phase
    count: int = 0  # type: ignore[assignment]


class Command(NamedTuple):
    """A job, such as "reset", for the envs in `indices`, in order. It names a `Shard`'s method, and `own` is by env.

    The `ticket` comes back with the result, so that a late result is never taken for a newer one.
    """

    job: str
    indices: Sequence[int]
    arguments: tuple[Any, ...] = ()
    own: dict[int, tuple[Any, ...]] | None = None
    ticket: int = 0

    @property
    def moves(self) -> bool:
        return self.job in ("step", "reset")

    @property
    def slow(self) -> bool:
        """Whether it may import libraries, and so gets longer than `timeout`."""
        return self.job in ("build", "snapshot", "check", "restore") or self.arguments[:1] == ("render",)

    def only(self, indices: Sequence[int]) -> "Command":
        """The same command for some of its envs."""
        return Command(self.job, indices, self.arguments, self.own and {index: self.own[index] for index in indices})


@dataclass
class Failure:
    """Why an env did not finish a command.

    Attributes:
        summary: One line, to follow the env's index.
        details: A traceback.
        error: The exception or its pickle, if there is one.
        restartable: Whether a new env could do better. A full disk is not the env's fault.
    """

    index: int
    phase: Phase
    summary: str
    details: str = ""
    error: Any = None
    timed_out: bool = False
    restartable: bool = True

    @classmethod
    def raised(cls, index: int, phase: Phase, error: BaseException) -> "Failure":
        try:
            text = str(error)
        except Exception:
            text = "(its message cannot be printed)"
        summary = f"failed in {phase.describe()} with {type(error).__name__}: {text}"
        details = "".join(traceback.format_exception(error))
        return cls(index, phase, summary, details, error, restartable=not isinstance(error, LogError))

    def __getstate__(self) -> dict[str, Any]:
        """Not every exception can be pickled, or loaded again, so it travels as bytes of its own."""
        if isinstance(self.error, BaseException):
            with contextlib.suppress(Exception):
                return {**vars(self), "error": serialization.dumps(self.error)}
            return {**vars(self), "error": None}
        return vars(self)

    def original(self) -> BaseException | None:
        """The env's own exception, if it survived the trip."""
        if isinstance(self.error, bytes):
            with contextlib.suppress(Exception):
                return serialization.loads(self.error)
            return None
        return self.error

    def as_error(self, advice: str = "") -> EnvError:
        """If the env ran in this process, the traceback ends inside it, which is where a debugger lands."""
        message = f"Env {self.index} {self.summary}{advice}\n\n{self.details}".rstrip()
        error = (EnvTimeout if self.timed_out else EnvError)(message, self.index)
        error.__cause__ = original = self.original()
        return error.with_traceback(None if original is None else original.__traceback__)


class Result:
    """What a shard has to say, besides the rows that it wrote. Only the attributes that it set are sent.

    Attributes:
        ticket: The command's, or 0 for a step that was flagged.
        done: The envs that have finished a step or a reset.
        values: What a call returned, by env.
        objects: The parts of a step or a reset that fit no shared column.
        restarted: The envs whose first result since a restart this is, and whether that is only a placeholder.
        statistics: Those of the envs' frozen normalisers, for restarts.
        output: What the envs printed, logged and warned.
        failure: A shard stops stepping or resetting at the first one, and leaves the rest `undone`.
    """

    done: Sequence[int] = ()
    values: dict[int, Packed] | None = None
    objects: Objects | None = None
    restarted: dict[int, bool] | None = None
    statistics: dict[int, Packed] | None = None
    output: Sequence[Any] = ()
    warnings: Sequence[str] = ()
    mostly_waits: bool = False
    failure: Failure | None = None
    undone: Command | None = None

    def __init__(self, ticket: int, **news: Any) -> None:
        self.__dict__ = news
        self.ticket = ticket


def name_envs(indices: Sequence[int]) -> str:
    """Spell indices for a message."""
    if len(indices) == 1:
        return f"env {indices[0]}"
    if type(indices) is range and indices.step == 1:
        return f"envs {indices[0]} to {indices[-1]}"
    return f"envs {list(indices)}"
