"""Shards in Ray actors: the actor's side.

The shard runs in a child process of the actor, over buffers that the two share. Ray cannot say what a dead process
was doing or how it ended, and an actor cannot speak while an env holds the GIL. A parent can do both, so crashes
and hangs are reported exactly as on the subprocess back end.
"""

from __future__ import annotations

import os
import secrets
import sys
import time
from collections.abc import Sequence
from typing import Any

from envkit.extras import require
from envkit.vec.backends import ray_link
from envkit.vec.backends.base import WorkerLost
from envkit.vec.backends.channel import Channel, wait
from envkit.vec.backends.process import ProcessBackend
from envkit.vec.backends.ray_link import HEARTBEAT_SECONDS, Order, Update
from envkit.vec.buffers import Buffers
from envkit.vec.commands import Attach, Close, Reset, Step
from envkit.vec.registry import World
from envkit.vec.serialization import Packed, unpack
from envkit.vec.shard import ShardSpec


class EnvShard:
    """The actor.

    Args:
        spec: Its envs.
        world: What they need of the caller's program.
        path: The caller's `sys.path`. It is searched after this machine's own.
    """

    def __init__(self, spec: ShardSpec, world: World, path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._backend = ProcessBackend(1, alone=False)
        self._backend.world = world
        self._buffers: Any = None
        if spec.buffers is not None:
            self._allocate(spec.buffers)
        self._worker: Any = self._backend.start(0, spec)
        self._closing = False
        self._ended = ""

    def greet(self, direct: bool) -> tuple[int, Any, bytes]:
        """This process's id, and for a `direct` link the address and the key to connect with."""
        address, authkey = None, secrets.token_bytes(32)
        host = require("ray.util", "ray").get_node_ip_address()
        if direct and ":" not in host:  # `multiprocessing.connection` has no IPv6.
            address, self._connection = ray_link.listen(host, authkey)
        return os.getpid(), address, authkey

    def serve(self) -> None:
        """Exchange messages over the direct link, until the caller hangs up."""
        caller = self._connection.result()
        while not caller.ended:
            for update in self.exchange(list(iter(caller.receive, None)), caller):
                caller.send(update)
            if not (caller.ended or self._is_busy()):
                wait([caller], None)
        self._worker.kill()

    def exchange(self, orders: Sequence[Order], caller: Channel | None = None) -> list[Update]:
        """Pass orders to the shard, and return its results. If it has none within a heartbeat, say what it is doing."""
        if self._ended:
            return [] if caller else [self._update(ended=self._ended)]
        updates = [update for order in orders if (update := self._obey(order))]
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        try:
            while self._is_busy():
                if (result := self._worker.poll()) is not None:
                    updates.append(self._finish(result))
                elif updates:
                    break
                elif (left := deadline - time.monotonic()) <= 0 or (caller and (caller.ended or caller.is_readable())):
                    return [self._update()]
                else:
                    wait([self._worker.channel, *([caller] if caller else [])], left)
                    if caller and caller.outbox:
                        caller.flush()
        except WorkerLost as lost:
            self._ended = str(lost)
            updates.append(self._update(ended=self._ended))
        return updates

    def _is_busy(self) -> bool:
        return not self._ended and (self._closing or bool(self._worker.requests))

    def _obey(self, order: Order) -> Update | None:
        request = order.request
        if request is None:
            return self._update(stack=self._worker.stack())
        if type(request.command) is Step:
            rows = list(self._buffers.spec.rows(request.command.indices))
            for array, part in zip(self._buffers.actions.arrays, order.actions, strict=True):
                array[rows] = part
        elif type(request.command) is Attach:
            self._allocate(request.command.spec)
        self._closing |= type(request.command) is Close
        self._worker.requests.append(request)
        self._worker.send(request)
        return None

    def _finish(self, result: Any) -> Update:
        command = self._worker.requests.popleft().command
        if type(command) not in (Step, Reset):
            return self._update(result=result)
        return self._update(result=result, indices=command.indices, rows=self._buffers.export_results(command.indices))

    def _allocate(self, packed: Packed) -> None:
        """The block has a row for every env in the cluster. It is sparse, so only this shard's rows take memory."""
        spec = unpack(packed)
        self._buffers = self._backend.allocate(spec, Buffers(spec, None).size)

    def _update(self, **fields: Any) -> Update:
        episodes, self._worker.episodes = self._worker.episodes, []
        return Update(self._worker.activity(), episodes, **fields)
