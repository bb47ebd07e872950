"""The messages between the caller and a shard: a job goes out, and a report comes back."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

from envkit.errors import EnvError, EnvTimeout
from envkit.vec import pickling

# What a shard can be doing with an env. It posts `activity(index, phase)` where the caller can read it, so
# that a crash or a hang is laid at the right env's door. Zero means that no env is running.
PHASES = ("step", "reset", "its constructor", "a call")
STEP, RESET, BUILD, CALL = range(len(PHASES))


def activity(index: int, phase: int) -> int:
    return 1 + index * len(PHASES) + phase


def read_activity(code: int) -> tuple[int, int]:
    """The index and the phase in a code other than zero."""
    return divmod(code - 1, len(PHASES))


class Job(NamedTuple):
    """A request to run the shard's `method` on some of its envs, in order.

    Attributes:
        ticket: Comes back with the report, so that a late report is never taken for a newer job's.
        each: A value for each index, or None.
        common: A value for all of them.
    """

    ticket: int
    method: str
    indices: Sequence[int]
    each: dict[int, Any] | None
    common: Any


class Failure(NamedTuple):
    """Why an env did not finish a job.

    Attributes:
        summary: One line, to follow the env's index.
        error: The exception or its pickle, if there is one.
    """

    index_: int
    phase: int
    summary: str
    details: str = ""
    error: Any = None
    timed_out: bool = False

    @classmethod
    def raised(cls, index: int, phase: int, error: BaseException) -> Failure:
        try:
            text = str(error)
        except Exception:
            text = "(its message cannot be printed)"
        summary = f"failed in {PHASES[phase]} with {type(error).__name__}: {text}"
        return cls(index, phase, summary, "".join(traceback.format_exception(error)), error)

    def portable(self) -> Failure:
        """This failure with its exception pickled, or dropped if that is impossible."""
        try:
            return self._replace(error=pickling.dumps(self.error))
        except Exception:
            return self._replace(error=None)

    def original(self) -> BaseException | None:
        """The env's own exception, if it survived the trip."""
        if isinstance(self.error, bytes):
            with contextlib.suppress(Exception):
                return pickling.loads(self.error)
            return None
        return self.error

    def as_error(self, advice: str = "") -> EnvError:
        message = f"Env {self.index_} {self.summary}{advice}" + (f"\n\n{self.details}" if self.details else "")
        error = (EnvTimeout if self.timed_out else EnvError)(message.rstrip(), self.index_)
        error.__cause__ = self.original()
        return error


class Report(NamedTuple):
    """What a job produced, besides the rows that it wrote into the buffers. Lists are in the job's order.

    Attributes:
        done: The envs that finished. A shard stops at the first failure.
        values: `(index, value)`: the info's record after a step or a reset, where it is not empty, or a call's result.
        finals: `(index, (final observation, final info))` for episodes that ended under same-step autoreset.
        parcels: `(index, leaves)` for observation leaves that are not arrays.
        restarted: The envs whose first result since a restart this is.
    """

    done: Sequence[int]
    values: Sequence[tuple[int, Any]] = ()
    finals: Sequence[tuple[int, Any]] = ()
    parcels: Sequence[tuple[int, Any]] = ()
    restarted: Sequence[int] = ()
    failure: Failure | None = None

    def part(self, done: Sequence[int]) -> Report:
        """What this report says of some of its envs."""
        values, finals, parcels = ([pair for pair in pairs if pair[0] in done] for pairs in self[1:4])
        return Report(done, values, finals, parcels, [index for index in self.restarted if index in done])
