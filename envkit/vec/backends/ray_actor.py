"""Shards in Ray actors: the actor's side.

The shard runs in a child process of the actor, over buffers that the two share. Ray cannot say what a dead process
was doing or how it ended, and an actor cannot speak while an env holds the GIL. A parent can do both, so crashes
and hangs are reported exactly as on the subprocess back end.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import secrets
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from envkit.extras import require
from envkit.vec.backends import ray_link
from envkit.vec.backends.base import WorkerLost
from envkit.vec.backends.channel import Channel, wait
from envkit.vec.backends.process import ProcessBackend
from envkit.vec.backends.ray_link import HEARTBEAT_SECONDS, Order, Update
from envkit.vec.buffers import Buffers
from envkit.vec.commands import Attach, Close, Reset, Result, Step
from envkit.vec.serialization import Packed, unpack


class EnvShard:
    """The actor.

    Args:
        payload: The pickled `ShardSpec` and `World`.
        path: The caller's `sys.path`. It is searched after this machine's own.
    """

    def __init__(self, payload: bytes, path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        self._backend = ProcessBackend(1, alone=False)
        spec, self._backend.world = pickle.loads(payload)
        self._buffers: Any = None
        if spec.buffers is not None:
            self._allocate(spec.buffers)
        self._worker: Any = self._backend.start(0, spec)
        self._caller: Future[Channel] = Future()
        self._closing = False
        self._ended = ""

    def greet(self, direct: bool) -> tuple[int, tuple[str, int] | None, bytes]:
        """This process's id, and for a `direct` link the address and the key to connect with."""
        address, authkey = None, secrets.token_bytes(32)
        if direct:
            with contextlib.suppress(OSError):  # Behind address translation, the node's address is not its own.
                address, self._caller = ray_link.listen(require("ray.util", "ray").get_node_ip_address(), authkey)
        return os.getpid(), address, authkey

    def serve(self) -> None:
        """Exchange messages over the direct link, until the caller hangs up."""
        caller = self._caller.result(ray_link.CONNECT_SECONDS)
        while not caller.ended:
            for update in self._exchange(list(iter(caller.receive, None)), caller):
                caller.send(update)
            if not (caller.ended or self._is_busy()):
                wait([caller], None)
        self._worker.kill()

    def exchange(self, orders: bytes) -> bytes:
        """Exchange pickled messages in a call of Ray's, where there is no direct link."""
        self._caller.cancel()
        return pickle.dumps(self._exchange(pickle.loads(orders)), pickle.HIGHEST_PROTOCOL)

    def _exchange(self, orders: Sequence[Order], caller: Channel | None = None) -> list[Update]:
        """Pass orders to the shard, and return its results, or else after a heartbeat what it is doing.

        It returns sooner if the `caller` has more to say.
        """
        if self._ended:  # Every call says so, because Ctrl-C may cost the caller the result of one.
            return [] if caller else [self._update(ended=self._ended)]
        updates = [update for order in orders if (update := self._obey(order))]
        start = time.monotonic()
        try:
            while self._is_busy():
                if (result := self._worker.poll()) is not None:
                    updates.append(self._finish(result))
                    continue
                if updates:
                    break
                elapsed = time.monotonic() - start
                if elapsed >= HEARTBEAT_SECONDS:  # A much longer time means that the job was suspended.
                    return [self._update(stalled=self._worker.stalled(min(elapsed, 2 * HEARTBEAT_SECONDS)))]
                if caller is None:
                    wait([self._worker.channel], HEARTBEAT_SECONDS - elapsed)
                    continue
                wait([self._worker.channel, caller], HEARTBEAT_SECONDS - elapsed)
                if caller.outbox:
                    caller.flush()
                if caller.is_readable():
                    break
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

    def _finish(self, result: Result) -> Update:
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
        return Update(self._worker.activity(), episodes=episodes, **fields)
