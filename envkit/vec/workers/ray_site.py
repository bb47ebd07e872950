"""Shards in Ray actors: the caller's side.

A job is one call, which carries its action rows, and whose reply carries the report and the result rows. A call that
has waited too long comes back with only what the shard is doing, and the caller asks again. That is how a timeout
follows each env, at no cost to a step that is quick.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.common.errors import EnvError
from envkit.logs.relay import HomeLogs
from envkit.vec.buffers import Buffers
from envkit.vec.reports import Job, Report
from envkit.vec.shipping import ShippedFactory, export_registry
from envkit.vec.workers.base import Site, Worker, WorkerLost
from envkit.vec.workers.ray_actor import EnvShard, Reply, put_rows, take_rows
from envkit.vec.workers.ray_cluster import Cluster

_QUIET_SECONDS = 3.0  # How long an actor may be silent before the silence counts towards the timeout.


class RayWorker(Worker):
    """One actor.

    Attributes:
        calls: The calls whose replies have not been read, oldest first.
        arrived: The calls that are known to have a reply.
        silence: How long the caller has waited for this actor since it last replied.
    """

    def __init__(self, slots: range, actor: Any, site: RaySite) -> None:
        super().__init__(slots)
        self._actor, self._site = actor, site
        self.calls: deque[Any] = deque()
        self.arrived: set[Any] = set()
        self.silence = 0.0
        self._started = False
        self._watched = 0.0
        self._running = 0

    def send(self, job: Job) -> None:
        actions = take_rows(self._site.buffers.actions.arrays, job.indices) if job.method == "step" else ()
        self._call(job, actions)

    def poll(self) -> tuple[int, Report] | None:
        while self.calls and self.calls[0] in self.arrived:
            reply = self._next_reply()
            self._started, self.silence, self._running = True, 0.0, reply.running
            self._watched += reply.waited
            for index, error in self._site.logs.write(reply.episodes).items():
                raise EnvError(f"Env {index}'s log failed with {type(error).__name__}: {error}", index) from error
            if reply.lost:
                raise WorkerLost(reply.lost)
            if reply.report is not None:
                if reply.rows and self.jobs and reply.ticket == self.jobs[0].ticket:
                    put_rows(self._site.buffers.results(), reply.report.done, reply.rows)
                return reply.ticket, reply.report
        if not self.calls:
            self._call(None, ())
        elif not self._started and self.silence > self._site.cluster.start_timeout:
            self.silence = 0.0  # The actor stays in Ray's queue, so a later reset can still succeed.
            raise self._no_room()
        return None

    def running(self, buffers: Buffers) -> int:
        return self._running

    def clock(self) -> float:
        """The time for which the actor has watched the shard, so that no env is blamed for the network's delays."""
        return self._watched + (max(self.silence - _QUIET_SECONDS, 0.0) if self._started else 0.0)

    def ask_to_stop(self) -> None:
        if self._actor is not None and self._started and self._site.cluster.connected():
            self.calls.append(self._actor.close.remote())

    def stop(self, seconds: float) -> None:
        actor, self._actor = self._actor, None
        if actor is None or not self._site.cluster.connected():
            return
        ray = self._site.cluster.ray
        try:
            with contextlib.suppress(WorkerLost):
                calls = list(self.calls) if self._started else []
                arrived = set(ray.wait(calls, num_returns=len(calls), timeout=seconds)[0]) if calls else ()
                while self.calls and self.calls[0] in arrived:
                    for error in self._site.logs.write(self._next_reply().episodes).values():
                        warnings.warn(f"The last episodes were not logged: {error}", RuntimeWarning, stacklevel=1)
        finally:
            self.calls.clear()
            with contextlib.suppress(Exception):  # A cluster that is gone has no actor to end.
                ray.kill(actor)

    def _call(self, job: Job | None, actions: Sequence[bytes]) -> None:
        self._site.check_connected(quick=True)
        if self._actor is not None:
            message = pickle.dumps((job, actions, self._site.patience), pickle.HIGHEST_PROTOCOL)
            self.calls.append(self._actor.exchange.remote(message))

    def _next_reply(self) -> Reply:
        ray, call = self._site.cluster.ray, self.calls.popleft()
        self.arrived.discard(call)
        try:
            return pickle.loads(ray.get(call))
        except ray.exceptions.RayError as error:
            self._running = 0  # Whatever it last told us is out of date.
            cause = " ".join(str(error).split())
            raise WorkerLost(f"was lost with its Ray actor or node ({type(error).__name__}: {cause})") from None

    def _no_room(self) -> EnvError:
        cluster, first = self._site.cluster, self.slots[0]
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
        patience: How long a call waits for its report: as long as the crew last wanted to sleep.
    """

    name = "ray"

    def __init__(self, ray_options: Mapping[str, Any] | None = None) -> None:
        self.cluster = Cluster(ray_options)
        self._registry = export_registry()
        self.patience = 0.0
        self.logs = HomeLogs()
        self.buffers: Buffers

    def capacity(self) -> int:
        self.cluster.connect()
        return self.cluster.capacity()

    def pack(self, index: int, factory: Any) -> Callable[[], Any]:
        """A function that has `log_path` and `relayed`, as the factories' do, is made to send its episodes home."""
        if hasattr(factory, "relayed") and factory.log_path is not None:
            self.logs.paths[index] = factory.log_path
            factory = factory.relayed(index)
        return ShippedFactory(factory)

    def start(self, slots: range, mode: AutoresetMode) -> Worker:
        self.cluster.connect()
        self.check_connected()
        kind = _actor_class(self.cluster.ray).options(**self.cluster.options)
        path = [os.path.abspath(entry) for entry in sys.path]
        return RayWorker(slots, kind.remote(slots, mode, self._registry, path, bool(self.logs.paths)), self)

    def attach(self, buffers: Buffers) -> None:
        self.buffers = buffers

    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        self.patience = seconds
        # Every call, not each actor's oldest: a pool then takes all that an actor has finished, in one go.
        calls = [call for worker in workers for call in worker.calls if call not in worker.arrived]
        if not all(worker.calls and worker.calls[0] not in worker.arrived for worker in workers):
            return
        self.check_connected(quick=True)
        ray, start = self.cluster.ray, time.monotonic()
        ready, rest = ray.wait(calls, timeout=seconds)
        if not ready:
            self.check_connected()
        elif rest:
            ready += ray.wait(rest, num_returns=len(rest), timeout=0)[0]
        arrived, waited = set(ready), time.monotonic() - start
        for worker in workers:
            worker.arrived.update(arrived.intersection(worker.calls))
            worker.silence += waited

    def check_connected(self, quick: bool = False) -> None:
        """Raise if Ray has been shut down. A `quick` check misses a shutdown that a new `ray.init` followed."""
        if not (self.cluster.ray.is_initialized() if quick else self.cluster.connected()):
            raise RuntimeError("ray.shutdown() ended these envs' actors. Close these envs, and make new ones.")

    def close(self) -> None:
        self.cluster.release()


@functools.cache
def _actor_class(ray: Any) -> Any:
    # Ray would report every step to its dashboard's store, which costs more than many a step does.
    return ray.remote(enable_task_events=False)(EnvShard)
