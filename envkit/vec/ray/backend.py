"""Shards in Ray actors: the caller's side.

A request goes out in one of Ray's calls with its rows of actions, and its result comes back with the rows that it
wrote. A call that has no result after a heartbeat says what the shard is doing, so a timeout follows each env.
"""

import contextlib
import functools
import os
import pickle
import signal
import sys
import time
import warnings
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import Any

from envkit.errors import EnvError, LogError
from envkit.logs.relay import LogCall, Receiver
from envkit.vec.engine.backend import Backend, Worker, WorkerLost
from envkit.vec.engine.commands import Activity, Command, Phase, Result, name_envs
from envkit.vec.engine.shard import Factory, ShardSpec
from envkit.vec.process import output
from envkit.vec.process.launcher import WorkerEnv, variables_for
from envkit.vec.process.program import Program
from envkit.vec.ray.actor import HEARTBEAT_SECONDS, EnvShard, Update, decode, encode
from envkit.vec.ray.cluster import Cluster
from envkit.vec.registry import pickle_factories

_QUIET_SECONDS = 2.0  # How long a busy actor may be silent before that counts as a hang.


class RayWorker(Worker):
    """One actor.

    Attributes:
        calls: Those under way, oldest first. There is one whenever `poll` has returned None.
    """

    def __init__(self, indices: range, actor: Any, backend: "RayBackend") -> None:
        super().__init__(indices)
        self._actor, self._backend, self._cluster = actor, backend, backend.cluster
        self.calls: deque[futures.Future[bytes]] = deque()
        self._last = Update(Activity(indices[0], Phase.IDLE))
        self._result: Result | None = None
        self._closing = False
        self._polled = time.monotonic()
        self._silence = 0.0  # How long the caller has waited for the actor since it last spoke, or since its creation.

    def send(self, command: Command | None) -> None:
        actions = self._backend.buffers.export(command.indices, False) if command and command.job == "step" else ()
        self._closing |= command is not None and command.job == "close"
        if self._actor is not None and self._cluster.connected():
            self.calls.append(self._actor.exchange.remote(encode((command, actions))).future())

    def poll(self) -> Result | None:
        while self._result is None:
            if self._last.ended or self._actor is None:
                raise WorkerLost(self._last.ended or "was ended")
            if not self.calls:
                self.send(None)
            if not (self.calls and self.calls[0].done()):
                self._note_silence()
                return None
            self._receive()
        result, self._result = self._result, None
        return result

    def activity(self) -> Activity:
        return self._last.activity

    def watch(self, longest_gap: float) -> float:
        """By the actor's clock, so that no env is blamed for its start or for a delay in the network."""
        return self._last.stalled + max(self._silence - _QUIET_SECONDS, 0.0) if self._last.pid else 0.0

    def stack(self) -> str:
        if self._last.pid and self._silence < _QUIET_SECONDS and self._cluster.connected():
            self.calls.append(self._actor.end.remote().future())
            with contextlib.suppress(WorkerLost):
                while self.calls and futures.wait([self.calls[0]], _QUIET_SECONDS).done:
                    self._receive()
        return self._last.stack

    def kill(self) -> None:
        actor, self._actor = self._actor, None
        if actor is None or not self._cluster.connected():
            return
        with contextlib.suppress(Exception):  # A cluster that is gone has no actor to end.
            # Ray ends a frozen actor only after a delay, and never if the cluster stops first, as ours may.
            if self._cluster.is_local and self._last.pid and self._silence > _QUIET_SECONDS:
                os.kill(self._last.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
            self._cluster.ray.kill(actor)

    def _receive(self) -> None:
        """Take the oldest call's update. If a log fails, the next `poll` has the result."""
        call = self.calls.popleft()
        if (error := call.exception()) is not None:
            raise self._lost(f"{type(error).__name__}: {' '.join(str(error).split())}")
        update: Update = decode(call.result())
        if update.result is not None and update.rows:
            self._backend.buffers.load(update.result.done, True, update.rows)
        self._last, self._result, self.last_output = update._replace(rows=()), update.result, update.last_output
        self._silence, self._polled = 0.0, time.monotonic()
        self._log(update.log_calls)

    def _log(self, calls: Sequence[LogCall]) -> None:
        """One log that cannot be written costs the others no row."""
        failed = None
        for call in calls:
            try:
                self._backend.logs.apply(call)
            except LogError as error:
                failed = failed or error
        if failed and not self._closing:
            raise failed
        if failed:
            warnings.warn(f"The last episodes were not logged: {failed}", RuntimeWarning, stacklevel=1)

    def _note_silence(self) -> None:
        before, self._polled = self._polled, time.monotonic()
        self._silence += min(self._polled - before, 4 * HEARTBEAT_SECONDS)  # After a longer gap, the caller was away.
        if (not self.calls or self._silence > HEARTBEAT_SECONDS) and not self._cluster.connected():
            raise self._lost("ray.shutdown() was called")
        if self._last.pid:
            return
        if self._closing:
            raise WorkerLost("had not started")
        if self._silence > (cluster := self._cluster).start_timeout:
            self._silence = 0.0  # Not a lost worker, which would be restarted in vain. It stays queued for a reset.
            raise EnvError(
                f"Ray did not start the actor for {name_envs(self.indices)} within {cluster.start_timeout:g} s. "
                f"{cluster.describe_room()} Use fewer workers, ask for less in ray_options (such as 'num_cpus': 0.5), "
                "or add nodes. If the cluster only needs longer, raise ray_options['start_timeout'].",
                self.indices[0],
            )

    def _lost(self, cause: str) -> WorkerLost:
        """Whichever env ran last is not known to be the cause."""
        ended = f"was lost with its Ray actor or node ({cause})"
        self._last = Update(Activity(self.indices[0], Phase.IDLE), ended=ended)
        return WorkerLost(ended)


class RayBackend(Backend):
    """Shards in actors. The caller's buffers are its own, and rows are copied in and out of them.

    Args:
        ray_options: The resources and placement of each actor, and `start_timeout`.

    Attributes:
        logs: The envs' log files, which the caller writes.
    """

    def __init__(
        self, factories: Sequence[Factory], ray_options: Mapping[str, Any] | None, worker_env: WorkerEnv
    ) -> None:
        pickled = pickle_factories(dict(enumerate(factories)))
        program = pickle.dumps((pickled, Program(pickled.values(), whole=True)))
        self._variables = functools.cache(lambda number: dict(variables_for(worker_env, number)))
        self._variables(0)  # Bad input must start nothing.
        self.cluster, self.logs = Cluster(ray_options), Receiver()
        self._program = self.cluster.ray.put(program)  # Once for each node, not for each actor.
        self._kind, self._path = self.cluster.ray.remote(EnvShard), list(map(os.path.abspath, sys.path))

    def start(self, number: int, shard: ShardSpec) -> Worker:
        if not self.cluster.connected():
            message = "ray.shutdown() ended these envs' actors. Close these envs, and make new ones."
            raise EnvError(message, shard.indices[0])
        kind = self._kind.options(**self.cluster.options_for(number), enable_task_events=False)
        return RayWorker(shard.indices, kind.remote(self._program, shard, self._variables(number), self._path), self)

    def wait(self, workers: Sequence[Any], seconds: float) -> None:
        if workers and all(worker.calls for worker in workers):
            futures.wait([worker.calls[0] for worker in workers], seconds, futures.FIRST_COMPLETED)

    def replay(self, records: Sequence[Any]) -> None:
        output.replay(records)

    def close(self) -> None:
        self.cluster.release()
