"""Closing envs and ending their workers, without waiting for ever."""

import math
import time
import warnings
from typing import Any

from envkit.vec.engine.backend import Backend, Worker, WorkerLost
from envkit.vec.engine.commands import Command, Phase, name_envs

STUCK_SECONDS, CLOSE_SECONDS = 3.0, 60.0  # For an env in a step, and for an env in its own `close`.


def close_workers(backend: Backend, workers: list[Worker], seconds: float | None, built: bool) -> None:
    """Allow `seconds` in all, if that is given. Below 0, just end them. If the envs were `built`, warn of any loss."""
    deadline = time.monotonic() + (math.inf if seconds is None else seconds)
    notes: list[str] = []
    output: dict[Worker, list[Any]] = {worker: [] for worker in workers}

    def is_closing(worker: Worker) -> bool:
        try:
            while (result := worker.poll()) is not None:
                notes.extend(result.warnings)
                output[worker] += result.output
                if result.ticket == worker.requests[-1].ticket:
                    worker.requests.clear()
                    return False
        except WorkerLost as lost:
            if worker.activity().phase is Phase.CLOSE and built:
                notes.append(_given_up(worker, f"when its worker {lost}"))
            return False
        limit = CLOSE_SECONDS if worker.activity().phase is Phase.CLOSE else STUCK_SECONDS
        if time.monotonic() <= deadline and (seconds is not None or worker.watch(0.2) <= limit):
            return True
        if built:
            notes.append(_given_up(worker, f"after {limit if seconds is None else seconds:g} s"))
        worker.kill()
        return False

    try:
        waiting = [] if seconds is not None and seconds < 0 else workers
        for worker in waiting:
            worker.ask(Command("close", worker.indices))
        while waiting := list(filter(is_closing, waiting)):
            backend.wait(waiting, 0.02)
    finally:  # Also after Ctrl-C.
        for worker in workers:
            worker.kill()
    for worker, records in output.items():
        backend.replay([*records, *worker.last_output])
    for note in notes:
        warnings.warn(note, RuntimeWarning, stacklevel=1)


def _given_up(worker: Worker, when: str) -> str:
    index, phase, _ = worker.activity()
    where = f"Env {index} was still in {phase.describe()}" if phase else "A worker did not answer"
    return (
        f"{where}, and was given up {when}. Its worker held {name_envs(worker.indices)}, which may not have been "
        "closed. To wait longer, use close(timeout=...)."
    )
