"""What a back end must provide. It carries jobs and reports, and knows nothing of steps or episodes."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.vec.buffers import Buffers
from envkit.vec.reports import Job, Report


class WorkerLost(Exception):
    """A worker ended. The message says how, as in "was killed by SIGKILL"."""


class Worker(ABC):
    """The caller's handle on one shard, which does its jobs in the order they were sent.

    Attributes:
        slots: The indices of its envs.
        jobs: The jobs whose reports the crew is waiting for, oldest first.
    """

    def __init__(self, slots: range) -> None:
        self.slots = slots
        self.jobs: deque[Job] = deque()

    @abstractmethod
    def send(self, job: Job) -> None:
        """Queue a job. This never blocks, and a lost worker shows only in `poll`."""

    @abstractmethod
    def poll(self) -> tuple[int, Report] | None:
        """The next ticket and report, if there is one, with its rows in the buffers. May raise `WorkerLost`."""

    def running(self, buffers: Buffers) -> int:
        """The shard's activity code, or the last one that it posted before it was lost."""
        return int(buffers.activity[self.slots[0], 0])

    def clock(self) -> float:
        """The time, in seconds, at which `running` was last known to be true."""
        return time.monotonic()

    @abstractmethod
    def ask_to_stop(self) -> None:
        """Have the shard close its envs. This does not wait."""

    @abstractmethod
    def stop(self, seconds: float) -> None:
        """Wait this long for the shard to end, then end it by force. Raises nothing, and may be repeated."""


class Site(ABC):
    """A back end: it starts workers, gives them memory and waits for them."""

    survives_fork = False

    def pack(self, index: int, factory: Callable[[], Any]) -> Callable[[], Any]:
        """Env `index`'s function, in the form in which it is sent to its worker."""
        return factory

    @abstractmethod
    def start(self, slots: range, mode: AutoresetMode) -> Worker:
        """Start a worker. It may still be starting when this returns."""

    def allocate(self, size: int) -> Any:
        """The zeroed block for the caller's buffers. Called once, before any shard attaches."""
        return np.zeros(size, np.uint8)

    def attach(self, buffers: Buffers) -> None:  # noqa: B027
        """Learn the caller's buffers, for back ends that must copy rows in and out of them."""

    @abstractmethod
    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """Return when one of these busy workers may have something for `poll`, or after `seconds`."""

    def close(self) -> None:  # noqa: B027
        """Release what the back end holds. Its workers have been stopped."""
