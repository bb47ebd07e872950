"""Telling the user which env failed or is stuck."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from envkit.errors import LogError
from envkit.vec.engine.backend import Worker
from envkit.vec.engine.commands import Failure, Phase, name_envs
from envkit.vec.memory.states import States

ONE_INSTANCE = " If its simulator allows only one instance in a process, use backend='subproc' with workers=n."


def lost(worker: Worker, states: States, what: str) -> Failure:
    """The failure of a worker that died or hung. It is that of the env which ran last, or else was to run next."""
    index, phase, _ = worker.activity()
    if phase:
        return Failure(index, phase, f"failed in {phase.describe()}: {what}")
    waiting = worker.requests[0].indices if worker.requests else states.running(worker.indices)
    index = (waiting or worker.indices)[0]
    return Failure(index, Phase.IDLE, f"failed: {what} That worker held {name_envs(worker.indices)}.")


def first_error(failures: Sequence[Failure]) -> BaseException:
    """The error for the failure with the lowest index."""
    failure = min(failures, key=lambda failure: failure.index)
    original = failure.original()
    if isinstance(original, Exception if failure.phase is Phase.CALL else LogError):
        original.__cause__ = replace(failure, error=None).as_error()
        return original  # With its own type, so that `except AttributeError` works.
    return failure.as_error()


def warn_of_behind(workers: Sequence[Worker]) -> None:
    activities = [worker.activity() for worker in workers]
    if doing := [f"env {index} is still in {phase.describe()}" for index, phase, _ in activities if phase]:
        warnings.warn(
            f"Waiting for work that an error or an interrupt cut short: {', '.join(doing)}. If it is stuck, interrupt "
            "again and close() the envs. timeout= ends stuck workers.",
            RuntimeWarning,
            stacklevel=1,
        )
