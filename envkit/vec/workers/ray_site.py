"""Shards in Ray actors: the caller's side.

A job goes out with its action rows, and its report comes back with the result rows. While a job lasts, the actor
also says now and then what the shard is doing, which is how a timeout follows each env.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import sys
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.errors import EnvError
from envkit.logs.relay import HomeLogs
from envkit.vec.buffers import Buffers
from envkit.vec.reports import Job, Report
from envkit.vec.shipping import ShippedFactory, export_registry
from envkit.vec.workers.base import Site, Worker, WorkerLost
from envkit.vec.workers.channel import Channel, wait
from envkit.vec.workers.ray_actor import EnvShard
from envkit.vec.workers.ray_cluster import Cluster
from envkit.vec.workers.ray_link import Update, put_rows, take_rows

_QUIET_SECONDS = 2.0  # How long a busy actor may be silent before that counts as a hang, and Ray is asked about it.
_VERDICT_SECONDS = 1.0  # After a connection breaks, the wait for Ray to say why.
_STARTING_SECONDS = 0.02  # How often to look for an actor that has not started.
_GRACE_SHARE = 2 / 3  # Of the time allowed for closing, if a local cluster must be stopped as well.


class RayWorker(Worker):
    """One actor.

    Attributes:
        channel: The connection, once the actor has started.
        silence: How long the caller has waited for this actor since it last spoke.
    """

    def __init__(self, slots: range, actor: Any, site: RaySite) -> None:
        super().__init__(slots)
        self._actor, self._site, self._cluster = actor, site, site.cluster
        self._invitation, self._serving = actor.invite.remote(), actor.serve.remote()
        self._deadline = time.monotonic() + site.cluster.start_timeout
        self._unsent: list[Any] = []
        self._last = Update(0.0, 0, b"")
        self._next_check = 0.0
        self._pid: int
        self.channel: Channel | None = None
        self.silence = 0.0

    def send(self, job: Job) -> None:
        actions = take_rows(self._site.buffers.actions.arrays, job.indices) if job.method == "step" else ()
        (self._unsent.append if self.channel is None else self.channel.send)((job, actions, self._site.interval))

    def poll(self) -> tuple[int, Report] | None:
        channel = self.channel or self._connect()
        if channel is None:
            return None
        while not self._last.ended and (update := channel.receive()) is not None:
            self._last, self.silence = update, 0.0
            if update.episodes:
                for index, error in self._site.logs.write(update.episodes).items():
                    raise EnvError(f"Env {index}'s log failed with {type(error).__name__}: {error}", index) from error
            if update.report is not None:
                if update.rows and self.jobs and update.ticket == self.jobs[0].ticket:  # Else it is stale.
                    put_rows(self._site.buffers.results(), update.report.done, update.rows)
                return update.ticket, update.report
        if self._last.ended:
            raise WorkerLost(self._last.ended)
        if channel.ended:
            self._result(self._serving, _VERDICT_SECONDS)
            raise self._lost("its connection broke")
        if self.silence > _QUIET_SECONDS and time.monotonic() > self._next_check:  # A dead machine closes no socket.
            self._next_check = time.monotonic() + _VERDICT_SECONDS
            self._result(self._serving, 0)
        return None

    def running(self, buffers: Buffers) -> int:
        return self._last.running

    def clock(self) -> float:
        """The shard's working time as its actor measures it, so that no env is blamed for the network's delays."""
        return self._last.busy + max(self.silence - _QUIET_SECONDS, 0.0)

    def ask_to_stop(self) -> None:
        if self.channel is not None and not self.channel.ended:
            self.channel.send(())

    def stop(self, seconds: float) -> None:
        try:
            if self.channel is not None:
                self._drain(self.channel, self._site.grace_ends(seconds))
        finally:
            if self.channel is not None:
                self._end_if_ours(self.channel)
                self.channel.close()
            actor, self._actor = self._actor, None
            if actor is not None and self._cluster.connected():
                with contextlib.suppress(Exception):  # A cluster that is gone has no actor to end.
                    self._cluster.ray.kill(actor)

    def _end_if_ours(self, channel: Channel) -> None:
        """Ray ends a frozen actor only after a delay, and never if the cluster stops first, as ours may."""
        if self._cluster.is_local() and not (channel.ended or self._last.ended):  # Connected, so the id is still its.
            with contextlib.suppress(OSError):
                if channel.socket.getsockname()[0] == channel.socket.getpeername()[0]:
                    os.kill(self._pid, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _drain(self, channel: Channel, deadline: float) -> None:
        """Log the episodes of steps whose results nobody will read."""
        while not (self._last.ended or channel.ended):
            if (update := channel.receive()) is not None:
                self._last = update
                for error in self._site.logs.write(update.episodes).values():
                    warnings.warn(f"The last episodes were not logged: {error}", RuntimeWarning, stacklevel=1)
            elif (left := deadline - time.monotonic()) <= 0:
                return
            else:
                wait([channel], min(left, 1.0))

    def _connect(self) -> Channel | None:
        invitation = self._result(self._invitation, 0)
        if invitation is None:
            if time.monotonic() > self._deadline:
                # Not a lost worker, which would be restarted in vain. It stays queued, so a later reset can succeed.
                self._deadline = time.monotonic() + self._cluster.start_timeout
                raise self._no_room()
            return None
        self._pid = invitation.pid
        try:
            self.channel = channel = invitation.dial()
        except OSError as error:
            self._result(self._serving, _VERDICT_SECONDS)
            raise WorkerLost(
                f"cannot be reached at {invitation.host} port {invitation.port} ({error}). The caller must be able to "
                "open TCP connections to the nodes: run it on one of them, and let them reach each other's ports"
            ) from None
        while self._unsent:
            channel.send(self._unsent.pop(0))
        return channel

    def _result(self, call: Any, seconds: float) -> Any:
        """What a call returned, or None if it has not yet. Raises `WorkerLost` if Ray knows that it never will."""
        if not self._cluster.connected():
            raise self._lost("ray.shutdown() was called")
        ray = self._cluster.ray
        try:
            return ray.get(call) if ray.wait([call], timeout=seconds)[0] else None
        except ray.exceptions.RayError as error:
            raise self._lost(f"{type(error).__name__}: {' '.join(str(error).split())}") from None

    def _lost(self, cause: str) -> WorkerLost:
        self._last = self._last._replace(running=0)  # Whichever env ran last is not known to be the cause.
        return WorkerLost(f"was lost with its Ray actor or node ({cause})")

    def _no_room(self) -> EnvError:
        cluster, first = self._cluster, self.slots[0]
        return EnvError(
            f"Ray did not start the actor for envs {first} to {self.slots[-1]} within {cluster.start_timeout:g} s. "
            f"{cluster.describe_room()} Use fewer workers, ask for less in ray_options (such as 'num_cpus': 0.5), or "
            "add nodes. If the cluster only needs longer, raise ray_options['start_timeout'].",
            first,
        )


class RaySite(Site):
    """Shards in actors. The caller's buffers are its own, and rows are copied in and out of them.

    Args:
        ray_options: The resources and placement of each actor, and `start_timeout`.

    Attributes:
        interval: How often a busy actor speaks: as often as the crew last wanted to wake.
    """

    def __init__(self, ray_options: Mapping[str, Any] | None = None) -> None:
        self.cluster = Cluster(ray_options)
        self.logs = HomeLogs()
        self.interval = 1.0
        self.buffers: Buffers
        self._registry = export_registry()
        self._grace_ends = math.inf

    def capacity(self) -> int:
        self.cluster.connect()
        return self.cluster.capacity()

    def pack(self, index: int, factory: Any) -> Callable[[], Any]:
        """A function that has `relayed` and a `log_path`, as the factories' do, is made to send its episodes home."""
        if hasattr(factory, "relayed") and factory.log_path is not None:
            self.logs.paths[index] = factory.log_path
            factory = factory.relayed(index)
        return ShippedFactory(factory)

    def start(self, slots: range, mode: AutoresetMode) -> Worker:
        self.cluster.connect()
        if not self.cluster.connected():
            raise EnvError("ray.shutdown() ended these envs' actors. Close these envs, and make new ones.", slots[0])
        kind = _actor_class(self.cluster.ray).options(**self.cluster.options)
        path = [os.path.abspath(entry) for entry in sys.path]
        return RayWorker(slots, kind.remote(slots, mode, self._registry, path, bool(self.logs.paths)), self)

    def attach(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        self.interval = seconds
        started = [worker for worker in workers if worker.channel is not None]
        start = time.monotonic()
        if started:
            wait([worker.channel for worker in started], seconds if len(started) == len(workers) else _STARTING_SECONDS)
        else:
            time.sleep(_STARTING_SECONDS)
        waited = time.monotonic() - start
        for worker in started:
            worker.silence += waited

    def grace_ends(self, seconds: float) -> float:
        """When to stop waiting for envs that have `seconds` to close."""
        now = time.monotonic()
        if seconds and self._grace_ends == math.inf and self.cluster.stops_on_release():
            self._grace_ends = now + seconds * _GRACE_SHARE
        return min(now + seconds, self._grace_ends)

    def close(self) -> None:
        self.cluster.release()


@functools.cache
def _actor_class(ray: Any) -> Any:
    return ray.remote(EnvShard)
