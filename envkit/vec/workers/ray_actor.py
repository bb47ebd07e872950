"""Shards in Ray actors: the actor's side.

The shard runs in a child process of the actor, over buffers that the two share. Ray cannot say what a dead process
was doing or how it ended, and an actor cannot answer while an env holds the GIL. A parent can do both, so crashes
and hangs are reported exactly as on the subprocess back end.
"""

from __future__ import annotations

import math
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.common.machine import usable_cpus
from envkit.logs.relay import Spool
from envkit.vec.buffers import Buffers
from envkit.vec.parcels import unseal
from envkit.vec.reports import Job, Report
from envkit.vec.workers.base import WorkerLost
from envkit.vec.workers.memory import open_block
from envkit.vec.workers.process import ProcessSite


class Reply(NamedTuple):
    """The answer to one call. With neither `report` nor `lost`, it says only that the shard is still at work.

    Attributes:
        waited: The seconds for which this call watched the shard.
        running: The shard's activity code at the end of them.
        episodes: Lines for the caller's logs.
        rows: The result rows of `report.done`, after a step or a reset.
        lost: How the shard's process ended, if it did.
    """

    waited: float
    running: int
    episodes: bytes
    ticket: int = -1
    report: Report | None = None
    rows: Sequence[bytes] = ()
    lost: str = ""


def take_rows(arrays: Sequence[np.ndarray], indices: Sequence[int]) -> list[bytes]:
    """These envs' rows of each array."""
    rows = _rows(indices)
    return [array[rows].tobytes() for array in arrays]


def put_rows(arrays: Sequence[np.ndarray], indices: Sequence[int], parts: Sequence[bytes]) -> None:
    """The inverse of `take_rows`."""
    rows = _rows(indices)
    for array, part in zip(arrays, parts, strict=True):
        array[rows] = np.frombuffer(part, array.dtype).reshape(len(indices), *array.shape[1:])


def _rows(indices: Sequence[int]) -> Any:
    return slice(indices.start, indices.stop) if type(indices) is range else list(indices)


class EnvShard:
    """The actor. Messages are pickled by hand, because Ray passes bytes through without its own serialiser.

    Args:
        slots: The indices of its envs.
        mode: The autoreset mode.
        registry: The caller's Gymnasium registry.
        path: The caller's `sys.path`. It is searched after this machine's own.
        logs: Whether the envs send episodes home.
    """

    def __init__(self, slots: range, mode: AutoresetMode, registry: bytes, path: list[str], logs: bool) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._spool = Spool() if logs else None
        self._site = _NodeSite(registry)
        self._worker = self._site.start(slots, mode)
        self._methods: deque[str] = deque()  # Of the jobs that the shard has not reported yet.
        self._buffers: Any = None

    def exchange(self, message: bytes) -> bytes:
        """Pass on the job in `message`, if there is one, and wait as long as it says for the oldest report."""
        job, actions, patience = pickle.loads(message)
        if job is not None:
            self._start(job, actions)
        return pickle.dumps(self._reply(patience), pickle.HIGHEST_PROTOCOL)

    def close(self) -> bytes:
        """Close the envs, and reply with their last episodes. If that takes too long, the caller ends the actor."""
        self._worker.ask_to_stop()
        self._worker.stop(math.inf)
        reply = Reply(0.0, 0, self._episodes())
        self._close_spool()
        return pickle.dumps(reply)

    def _start(self, job: Job, actions: Sequence[bytes]) -> None:
        if job.method == "step":
            put_rows(self._buffers.actions.arrays, job.indices, actions)
        elif job.method == "attach":
            layout = unseal(job.common)
            self._buffers = Buffers(layout, self._site.allocate(layout.size()))
        self._methods.append(job.method)
        self._worker.send(job)

    def _reply(self, patience: float) -> Reply:
        start, answer, lost = time.monotonic(), None, ""
        try:
            while self._methods and (answer := self._worker.poll()) is None:
                if (left := start + patience - time.monotonic()) <= 0:
                    break
                self._site.wait([self._worker], left)
        except WorkerLost as error:
            lost = str(error)
        waited = time.monotonic() - start
        running = 0 if self._buffers is None else self._worker.running(self._buffers)
        if answer is None:
            reply = Reply(waited, running, self._episodes(), lost=lost)
            if lost:
                self._close_spool()
            return reply
        ticket, report = answer
        moved = self._methods.popleft() in ("step", "reset")
        rows = take_rows(self._buffers.results(), report.done) if moved and report.done else ()
        return Reply(waited, running, self._episodes(), ticket, report, rows)

    def _episodes(self) -> bytes:
        return b"" if self._spool is None else self._spool.take(idle=not self._methods)

    def _close_spool(self) -> None:
        if self._spool is not None:
            self._spool.close()
            self._spool = None


class _NodeSite(ProcessSite):
    """One process, on a machine whose other CPUs are not ours to spin on."""

    def __init__(self, registry: bytes) -> None:
        super().__init__(usable_cpus())
        self.registry = registry

    def allocate(self, size: int) -> Any:
        """The block has a row for every env in the cluster. Left sparse, only this shard's rows take memory."""
        if isinstance(self.block.handle, int):
            os.ftruncate(self.block.handle, size)
        return open_block(self.block.handle, size)
