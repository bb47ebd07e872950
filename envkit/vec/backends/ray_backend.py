"""Shards in Ray actors: the caller's side.

A request goes out with its rows of actions, and its result comes back with the rows that it wrote. While a request
lasts, the actor also says now and then what the shard is doing, which is how a timeout follows each env.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import pickle
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from envkit.errors import EnvError
from envkit.logs.relay import Receiver
from envkit.vec.backends import ray_link
from envkit.vec.backends.base import Backend, Factory, Worker, WorkerLost
from envkit.vec.backends.channel import Channel, wait
from envkit.vec.backends.ray_actor import EnvShard
from envkit.vec.backends.ray_cluster import Cluster
from envkit.vec.backends.ray_link import CallChannel, Order, Update
from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Close, Phase, Request, Result, Step, name_envs
from envkit.vec.registry import export_world
from envkit.vec.shard import ShardSpec

_QUIET_SECONDS = 2.0  # How long a busy actor may be silent before that counts as a hang, and Ray is asked about it.
_VERDICT_SECONDS = 1.0  # After a connection breaks, the wait for Ray to say why.
_GLANCE_SECONDS = 0.002  # The wait for some actors, when others cannot be waited for in the same way.


class RayWorker(Worker):
    """One actor.

    Attributes:
        channel: The link, once the actor has started.
        silence: How long the caller has waited for this actor since it last spoke.
    """

    def __init__(self, indices: Sequence[int], actor: Any, backend: RayBackend) -> None:
        super().__init__(indices)
        self._actor, self._backend, self._cluster = actor, backend, backend.cluster
        self._greeting = actor.greet.remote(not ray_link.uses_tls())
        self._deadline = time.monotonic() + self._cluster.start_timeout
        self._pid = 0
        self._connecting: Future[Channel] | None = None
        self._serving: Any = None  # The call that lasts as long as the direct link.
        self._unsent: list[Order] = []
        self._last = Update((indices[0], Phase.IDLE))
        self._result: Result | None = None
        self._closing = False
        self._next_check = 0.0
        self.channel: Channel | CallChannel | None = None
        self.silence = 0.0

    def send(self, request: Request) -> None:
        actions, command = [], request.command
        if type(command) is Step:
            buffers = self._backend.buffers
            actions = [array.take(buffers.spec.rows(command.indices), axis=0) for array in buffers.actions.arrays]
        self._closing |= type(command) is Close
        if self.channel is None:
            self._unsent.append(Order(request, actions))
        elif self._actor is not None and not self._is_cut_off():
            self.channel.send(Order(request, actions))

    def poll(self) -> Result | None:
        if self._actor is None or (self._closing and self.channel is None):
            raise WorkerLost(self._last.ended or "was ended")
        if self._is_cut_off():
            raise self._lost("ray.shutdown() was called")
        if (channel := self.channel or self._connect()) is None:
            return None
        while self._result is None and not self._last.ended and (update := channel.receive()) is not None:
            self._take(update)
        result, self._result = self._result, None
        if result is not None:
            return result
        if self._last.ended:
            raise WorkerLost(self._last.ended)
        if channel.ended:
            self._fetch(self._serving, _VERDICT_SECONDS)
            raise self._lost("its connection broke")
        if self._serving and self.silence > _QUIET_SECONDS and time.monotonic() > self._next_check:
            self._next_check = time.monotonic() + _VERDICT_SECONDS
            self._fetch(self._serving)  # A machine that loses power closes no socket.
        return None

    def activity(self) -> tuple[int, Phase]:
        return self._last.activity

    def stalled(self, elapsed: float) -> float:
        """The actor must have seen it too, so that no env is blamed for its start or for a delay in the network."""
        return min(super().stalled(elapsed), self._last.stalled + max(self.silence - _QUIET_SECONDS, 0.0))

    def stack(self) -> str:
        if self.channel is None or self.silence > _QUIET_SECONDS or self._is_cut_off():
            return ""
        self.channel.send(Order(None))
        deadline = time.monotonic() + _QUIET_SECONDS
        with contextlib.suppress(WorkerLost):
            while time.monotonic() < deadline:
                if (update := self.channel.receive()) is None:
                    self._backend.wait([self], 0.05)
                    continue
                for call in update.episodes:
                    self._backend.logs.apply(call)
                if update.stack is not None:
                    return update.stack
        return ""

    def kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor is None:
            return
        if isinstance(self.channel, Channel) and self._cluster.is_local() and self.silence > _VERDICT_SECONDS:
            self._end_frozen(self.channel)
        if self.channel is not None:
            self.channel.close()
        if self._cluster.connected():
            with contextlib.suppress(Exception):  # A cluster that is gone has no actor to end.
                self._cluster.ray.kill(actor)

    def _end_frozen(self, channel: Channel) -> None:
        """Ray ends a frozen actor only after a delay, and never if the cluster stops first, as ours may."""
        if not (channel.ended or self._last.ended):  # Connected, so the id is still its own.
            with contextlib.suppress(OSError):
                if channel.socket.getsockname()[0] == channel.socket.getpeername()[0]:
                    os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _is_cut_off(self) -> bool:
        """Whether this needs Ray's calls, and Ray was shut down. Such a call would start a new cluster."""
        return isinstance(self.channel, CallChannel) and not self._cluster.connected()

    def _take(self, update: Update) -> None:
        """If a log fails, the result is kept for the next `poll`."""
        self._last, self._result, self.silence = update, update.result, 0.0
        if update.rows:
            self._backend.buffers.import_results(update.indices, update.rows)
        for call in update.episodes:
            self._backend.logs.apply(call)

    def _connect(self) -> Channel | CallChannel | None:
        """The link, or None while the actor is starting or the direct link is being tried."""
        if not self._pid:
            if (greeting := self._fetch(self._greeting)) is None:
                if time.monotonic() > self._deadline:
                    # Not a lost worker, which would be restarted in vain. It stays queued, so a later reset can work.
                    self._deadline = time.monotonic() + self._cluster.start_timeout
                    raise self._no_room()
                return None
            pid, address, authkey = greeting
            self._connecting, self._pid = address and ray_link.connect(address, authkey), pid
        if self._connecting and not self._connecting.done():
            return None
        if not self._cluster.connected():
            raise self._lost("ray.shutdown() was called")
        if self._connecting and self._connecting.exception() is None:
            self.channel, self._serving = self._connecting.result(), self._actor.serve.remote()
        else:
            self.channel = CallChannel(self._actor.exchange.remote, self._fetch)
            if self._connecting:
                self._backend.note_blocked(self._connecting.exception())
        while self._unsent:
            self.channel.send(self._unsent.pop(0))
        return self.channel

    def _fetch(self, call: Any, seconds: float = 0.0) -> Any:
        """What a call returned, or None if it has not yet. Raises `WorkerLost` if Ray knows that it never will."""
        if not self._cluster.connected():
            raise self._lost("ray.shutdown() was called")
        ray = self._cluster.ray
        try:
            return ray.get(call) if ray.wait([call], timeout=seconds)[0] else None
        except ray.exceptions.RayError as error:
            raise self._lost(f"{type(error).__name__}: {' '.join(str(error).split())}") from None

    def _lost(self, cause: str) -> WorkerLost:
        self._last = Update((self.indices[0], Phase.IDLE))  # Whichever env ran last is not known to be the cause.
        return WorkerLost(f"was lost with its Ray actor or node ({cause})")

    def _no_room(self) -> EnvError:
        cluster = self._cluster
        return EnvError(
            f"Ray did not start the actor for {name_envs(self.indices)} within {cluster.start_timeout:g} s. "
            f"{cluster.describe_room()} Use fewer workers, ask for less in ray_options (such as 'num_cpus': 0.5), or "
            "add nodes. If the cluster only needs longer, raise ray_options['start_timeout'].",
            self.indices[0],
        )


class RayBackend(Backend):
    """Shards in actors. The caller's buffers are its own, and rows are copied in and out of them.

    Args:
        ray_options: The resources and placement of each actor, and `start_timeout`.

    Attributes:
        logs: The envs' log files, which the caller writes.
    """

    def __init__(self, ray_options: Mapping[str, Any] | None = None) -> None:
        self.cluster = Cluster(ray_options)
        self.logs = Receiver()
        self.buffers: Buffers
        self._blocked = False

    def capacity(self) -> int:
        self.cluster.connect()
        return self.cluster.capacity()

    def prepare(self, factories: Sequence[Factory]) -> list[Factory]:
        pickled, self._world = export_world(factories, 0, mixed=False)
        return pickled

    def start(self, number: int, shard: ShardSpec) -> Worker:
        self.cluster.connect()
        if not self.cluster.connected():
            message = "ray.shutdown() ended these envs' actors. Close these envs, and make new ones."
            raise EnvError(message, shard.indices[0])
        kind = _actor_class(self.cluster.ray).options(**self.cluster.options_for(number))
        path = [os.path.abspath(entry) for entry in sys.path]
        return RayWorker(shard.indices, kind.remote(pickle.dumps((shard, self._world)), path), self)

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        self.buffers = super().allocate(spec, size)
        return self.buffers

    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        linked = [worker for worker in workers if worker.channel is not None]
        direct = [worker.channel for worker in linked if isinstance(worker.channel, Channel)]
        calls = [worker.channel.calls for worker in linked if isinstance(worker.channel, CallChannel)]
        start = time.monotonic()
        if not workers or not all(calls):
            return
        if direct:
            wait(direct, seconds if len(direct) == len(workers) else _GLANCE_SECONDS)
        elif len(calls) == len(workers) and self.cluster.connected():
            self.cluster.ray.wait([each[0] for each in calls], timeout=seconds)
        else:
            time.sleep(5 * _GLANCE_SECONDS)
        waited = min(time.monotonic() - start, 2 * seconds)  # A longer time means that the job was suspended.
        for worker in linked:
            worker.silence += waited

    def note_blocked(self, error: BaseException | None) -> None:
        """Say once that an actor's port cannot be reached."""
        if not self._blocked:
            self._blocked = True
            logging.getLogger("envkit").warning(
                "envkit cannot connect to a Ray actor directly (%r), so steps go through Ray's calls, which is slower. "
                "For full speed, let this machine reach every TCP port of the nodes.",
                error,
            )

    def close(self) -> None:
        self.cluster.release()


@functools.cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(EnvShard)
