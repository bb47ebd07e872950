"""Shards in Ray actors: the actor's side.

The shard runs in a child process of the actor, over buffers that the two share. Ray cannot say what a dead process
was doing or how it ended, and an actor cannot speak while an env holds the GIL. A parent can do both, so crashes
and hangs are reported exactly as on the subprocess back end.
"""

from __future__ import annotations

import math
import os
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.extras import require
from envkit.logs.relay import Spool
from envkit.system.resources import usable_cpus
from envkit.vec.buffers import Buffers
from envkit.vec.parcels import unseal
from envkit.vec.reports import Job
from envkit.vec.workers.base import WorkerLost
from envkit.vec.workers.channel import Channel, wait
from envkit.vec.workers.memory import open_block
from envkit.vec.workers.process import ProcessSite
from envkit.vec.workers.ray_link import Door, Invitation, Update, put_rows, take_rows


class EnvShard:
    """The actor.

    Args:
        slots: The indices of its envs.
        mode: The autoreset mode.
        registry: The caller's Gymnasium registry.
        path: The caller's `sys.path`. It is searched after this machine's own.
        logs: Whether the envs send episodes home.
    """

    def __init__(self, slots: range, mode: AutoresetMode, registry: bytes, path: list[str], logs: bool) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._door = Door(require("ray.util", "ray").get_node_ip_address())
        self._spool = Spool() if logs else None
        self._site = _NodeSite(registry)
        self._worker: Any = self._site.start(slots, mode)
        self._methods: deque[str] = deque()  # Of the jobs that the shard has not reported yet.
        self._buffers: Any = None
        self._busy = self._told = 0.0
        self._interval = 1.0
        self._home: Channel

    def invite(self) -> Invitation:
        return self._door.invitation

    def serve(self) -> None:
        """Pass jobs and reports on until the caller says to stop, with an empty message, or goes away."""
        self._home = home = self._door.admit()
        try:
            self._relay()
            self._worker.ask_to_stop()
            self._worker.stop(0.0 if home.ended else math.inf)  # If this takes too long, the caller ends the actor.
            ended = "was closed"
        except WorkerLost as lost:
            ended = str(lost)
        self._tell(ended=ended)
        if self._spool is not None:
            self._spool.close()
        while not home.ended:  # Hanging up first could lose the last message.
            if home.receive() is None and not home.ended:
                wait([home], None)

    def _relay(self) -> None:
        home, worker, methods = self._home, self._worker, self._methods
        while True:
            while (message := home.receive()) is not None:
                if not message:
                    return
                self._start(*message)
            if home.ended:
                return
            while methods and (answer := worker.poll()) is not None:
                ticket, report = answer
                moved = methods.popleft() in ("step", "reset") and report.done
                self._tell(ticket, report, take_rows(self._buffers.results(), report.done) if moved else ())
            if methods:
                if self._busy >= self._told + self._interval:
                    self._tell()
                start = time.monotonic()
                wait([home, worker.channel], self._told + self._interval - self._busy)
                self._busy += time.monotonic() - start
            else:
                wait([home], None)

    def _start(self, job: Job, actions: Sequence[bytes], interval: float) -> None:
        if job.method == "step":
            put_rows(self._buffers.actions.arrays, job.indices, actions)
        elif job.method == "attach":
            layout = unseal(job.common)
            self._buffers = Buffers(layout, self._site.allocate(layout.size()))
        self._interval = interval
        self._methods.append(job.method)
        self._worker.send(job)

    def _tell(self, *report: Any, ended: str = "") -> None:
        running = 0 if self._buffers is None else self._worker.running(self._buffers)
        episodes = b"" if self._spool is None else self._spool.take(idle=not self._methods)
        self._told = self._busy
        self._home.send(Update(self._busy, running, episodes, *report)._replace(ended=ended))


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
