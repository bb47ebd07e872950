"""A shard in the caller's own process."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envkit.vec.backends.base import Backend, Worker, WorkerLost
from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Close, Phase, Request, Result
from envkit.vec.shard import Shard, ShardSpec


class LocalWorker(Worker):
    """Answers a request when it is polled, by which time the other workers have been sent theirs.

    Attributes:
        ready: The result of a broadcast step, for the next `poll`.
    """

    def __init__(self, spec: ShardSpec, open_memory: Callable[[int], Any]) -> None:
        super().__init__(spec.indices)
        self.shard = Shard(spec, [0, 0], open_memory, in_caller=True)
        self.ready: Result | None = None
        self._queue: deque[Request] = deque()

    def send(self, request: Request) -> None:
        if type(request.command) is Close:
            self._queue.clear()
        self._queue.append(request)

    def poll(self) -> Result | None:
        if self.ready is not None:
            result, self.ready = self.ready, None
            return result
        if not self._queue:
            raise WorkerLost("was closed")
        return self.shard.run(self._queue.popleft())

    def activity(self) -> tuple[int, Phase]:
        return self.indices[0], Phase.IDLE

    def kill(self) -> None:
        with contextlib.suppress(Exception):
            self.shard.run(Request(0, Close(self.indices)))


class LocalBackend(Backend):
    """Every env in the caller."""

    broadcasts = survives_fork = True

    def __init__(self) -> None:
        self._memory: Any = None
        self._step = 0, "", 0

    def start(self, number: int, shard: ShardSpec) -> Worker:
        self.worker = LocalWorker(shard, lambda size: self._memory)
        return self.worker

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        self._memory = np.zeros(size, np.uint8)
        return Buffers(spec, self._memory)

    def broadcast(self, ticket: int, dtypes: str, slab: int) -> None:
        self._step = ticket, dtypes, slab

    def join(self, seconds: float) -> bool:
        self.worker.ready = result = self.worker.shard.step_all(*self._step)
        return result is None

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """There is nobody to wait for."""

    def close(self) -> None:
        self._memory = None
