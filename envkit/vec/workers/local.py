"""A shard in the caller's own process."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.vec.reports import Job, Report
from envkit.vec.shard import Shard
from envkit.vec.workers.base import Site, Worker


class LocalWorker(Worker):
    """Does a job when it is polled, by which time the other workers have been sent theirs."""

    def __init__(self, slots: range, mode: AutoresetMode, open_memory: Callable[[int], Any]) -> None:
        super().__init__(slots)
        self._shard = Shard(slots, mode, open_memory)
        self._queue: deque[Job] = deque()

    def send(self, job: Job) -> None:
        self._queue.append(job)

    def poll(self) -> tuple[int, Report] | None:
        if not self._queue:
            return None
        job = self._queue.popleft()
        return job.ticket, self._shard.run(job)

    def ask_to_stop(self) -> None:
        self._queue.clear()

    def stop(self, seconds: float) -> None:
        self._shard.close()


class LocalSite(Site):
    """Every env in the caller."""

    survives_fork = True

    def __init__(self) -> None:
        self._memory: Any = None

    def start(self, slots: range, mode: AutoresetMode) -> Worker:
        return LocalWorker(slots, mode, lambda size: self._memory)

    def allocate(self, size: int) -> Any:
        self._memory = super().allocate(size)
        return self._memory

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """There is nobody to wait for."""

    def close(self) -> None:
        self._memory = None
