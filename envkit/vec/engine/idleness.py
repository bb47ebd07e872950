"""Noticing envs that mostly wait, for a server or a device. In one process they would wait in turn."""

import time
from pathlib import Path

_ROUNDS, _ENOUGH = 10, 8
_LEAST_SECONDS = 0.001  # Threads do not pay for a step that waits less than this.
MOSTLY_WAITS = (
    "These envs spend most of a step waiting, and those that share a process wait one after another. With "
    "backend='thread' they all wait at once. If they are not thread-safe, give each a process with workers=n, here "
    "backend='subproc', workers={n}."
)


class IdleMeter:
    """Times a shard's first rounds of steps."""

    def __init__(self) -> None:
        self._rounds: list[bool] = []
        self._start = 0.0, 0.0

    def start(self) -> None:
        self._start = _busy_seconds(), time.perf_counter()

    def stop(self, steps: int) -> bool | None:
        """Whether the envs mostly wait, or None if it is too early to say."""
        elapsed = time.perf_counter() - self._start[1]
        idle = elapsed - (_busy_seconds() - self._start[0])
        self._rounds.append(idle > max(elapsed * 2 / 3, steps * _LEAST_SECONDS))
        if self._rounds.count(False) > _ROUNDS - _ENOUGH:
            return False
        return True if len(self._rounds) == _ROUNDS else None


def _busy_seconds() -> float:
    """The time on a CPU and, where Linux tells, in the queue for one: a crowded machine is not the env's doing."""
    try:
        queued = int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except OSError:
        queued = 0.0
    return time.process_time() + queued
