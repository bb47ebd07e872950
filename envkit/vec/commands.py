"""What the caller can ask of a shard, and what comes back. Indices are always those of the whole vector env."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from envkit.errors import EnvError, EnvTimeout, LogError
from envkit.vec import serialization
from envkit.vec.serialization import Packed

if TYPE_CHECKING:
    from envkit.vec.buffers import Objects

_Command = TypeVar("_Command", bound="Command")


class Phase(IntEnum):
    """What a shard is doing with an env. It posts this, so that a crash or a hang is traced to the right env."""

    IDLE, STEP, RESET, BUILD, CALL, CLOSE = range(6)

    def describe(self) -> str:
        return {Phase.BUILD: "its constructor", Phase.CALL: "a call"}.get(self, self.name.lower())


@dataclass
class Command:
    """Something to do to the envs in `indices`, in order. A field that is a dict has an entry for each env."""

    indices: Sequence[int]

    def only(self: _Command, indices: Sequence[int]) -> _Command:
        """The same command for some of its envs."""
        each: Any = {name: {i: value[i] for i in indices} for name, value in vars(self).items() if type(value) is dict}
        return replace(self, indices=indices, **each)


@dataclass
class Build(Command):
    """Build the envs, and return a `Description` of each."""


@dataclass
class Attach(Command):
    """Open the buffers, given their packed `BufferSpec`."""

    spec: Packed


@dataclass
class Step(Command):
    """Step with the actions in the buffers. `dtypes` and `objects` are what `Actions.write` returned."""

    dtypes: str
    objects: dict[int, Any] | None = None


@dataclass
class Reset(Command):
    """Reset, with `options` or else each env's default options or else `fallback`."""

    seeds: dict[int, int | None]
    options: Packed = None
    fallback: Packed = None


@dataclass
class SetOptions(Command):
    """Set the options of every later reset."""

    options: dict[int, Packed]


@dataclass
class Apply(Command):
    """Return `function(env, *arguments)` for each env. A `slow` one may import libraries, so it gets longer."""

    function: Packed
    arguments: dict[int, Packed] | None = None
    slow: bool = False


@dataclass
class Snapshot(Command):
    """Return each env's state."""


@dataclass
class Restore(Command):
    """Load states that `Snapshot` returned. With `check_only`, only raise if one does not fit."""

    states: dict[int, Packed]
    check_only: bool = False


@dataclass
class Close(Command):
    """Close the envs. A worker then exits."""


class Rebuild(NamedTuple):
    """An order to replace a failed env. It goes with every request until one is answered, and is obeyed once.

    Attributes:
        serial: Tells a new order from a repeat.
        attributes: What `set_attr` gave the old env.
        row: The last observation and flags that the caller saw.
    """

    serial: int
    seed: int | None
    attributes: dict[str, Packed]
    options: Packed
    row: Packed


class Request(NamedTuple):
    """A command on its way. The `ticket` comes back, so that a late result is never taken for a newer one."""

    ticket: int
    command: Command
    rebuilds: dict[int, Rebuild] | None = None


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
    def raised(cls, index: int, phase: Phase, error: BaseException) -> Failure:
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
        message = f"Env {self.index} {self.summary}{advice}\n\n{self.details}".rstrip()
        error = (EnvTimeout if self.timed_out else EnvError)(message, self.index)
        error.__cause__ = self.original()
        return error


@dataclass
class Result:
    """What a command produced, besides the rows that it wrote into the buffers.

    Attributes:
        values: What a call returned, by env.
        objects: The parts of a step or a reset that fit no shared column.
        restarted: The envs whose first result since a restart this is, and whether that is only a placeholder.
        warnings: For the caller to issue.
        failure: A shard stops stepping or resetting at the first one.
    """

    ticket: int
    values: dict[int, Packed] = field(default_factory=dict)
    objects: Objects = field(default_factory=dict)
    restarted: dict[int, bool] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    failure: Failure | None = None


def name_envs(indices: Sequence[int]) -> str:
    """Spell indices for a message."""
    return f"envs {indices[0]} to {indices[-1]}" if type(indices) is range else f"envs {list(indices)}"


def unpack_from(index: int, packed: Packed) -> Any:
    """A value from env `index`. If it cannot be loaded here, the `EnvError` names that env."""
    try:
        return serialization.unpack(packed)
    except Exception as error:
        failure = Failure.raised(index, Phase.CALL, error)
        raise replace(failure, summary=f"returned a value that cannot be unpickled: {error!r}").as_error() from error
