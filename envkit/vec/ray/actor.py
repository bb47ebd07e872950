"""Shards in Ray actors: the actor's side, and the messages.

The shard runs in a child process of the actor, over buffers that the two share. Ray cannot say what a dead process
was doing or how it ended, and an actor cannot speak while an env holds the GIL. A parent can do both, so crashes
and hangs are reported exactly as on the subprocess back end.
"""

import os
import pickle
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from envkit.extras import require
from envkit.logs.relay import LogCall
from envkit.vec.engine.backend import WorkerLost
from envkit.vec.engine.commands import Activity, Command, Result
from envkit.vec.engine.shard import ShardSpec
from envkit.vec.memory.buffers import Buffers
from envkit.vec.process.backend import ProcessBackend
from envkit.vec.process.launcher import Launcher
from envkit.vec.serialization import Packed, unpack

HEARTBEAT_SECONDS = 0.1  # How often a busy actor says what its shard is doing.
_lz4 = require("lz4.block", "ray")


class Update(NamedTuple):
    """An actor's answer. It may say only that the shard is still at work.

    Attributes:
        stalled: How long the shard has been in this `activity`, by the actor's clock.
        rows: What a step or a reset wrote for the envs in `result.done`.
        ended: How the shard's process ended, if it has. `stack` and `last_output` come with it.
    """

    activity: Activity
    pid: int = 0
    log_calls: Sequence[LogCall] = ()
    last_output: Sequence[Any] = ()
    stalled: float = 0.0
    result: Result | None = None
    rows: Sequence[bytes] = ()
    ended: str = ""
    stack: str = ""


def encode(message: object) -> bytes:
    """Ray would send over 100 kB through its object store, which is slow next to a step."""
    return _lz4.compress(pickle.dumps(message, pickle.HIGHEST_PROTOCOL), mode="fast", acceleration=4)


def decode(payload: bytes) -> Any:
    return pickle.loads(_lz4.decompress(payload))


class EnvShard:
    """The actor. Each call returns an encoded `Update`.

    Args:
        program: The env functions and their `Program`, pickled.
        variables: The worker's environment variables.
        path: The caller's `sys.path`. It is searched after this machine's own.
    """

    def __init__(self, program: bytes, shard: ShardSpec, variables: Mapping[str, str], path: list[str]) -> None:
        sys.path += [entry for entry in path if entry not in sys.path]
        factories, loaded = pickle.loads(program)
        launcher = Launcher({0: {i: factories[i] for i in shard.indices}}, worker_env=variables, program=loaded)
        self._backend = ProcessBackend(launcher, 1, alone=False)
        if shard.buffers is not None:
            self._allocate(shard.buffers)
        self._worker: Any = self._backend.start(0, shard)
        threading.Thread(target=self._keep_watch, daemon=True).start()

    def exchange(self, order: bytes) -> bytes:
        """Pass on a command with its rows of actions, if there is one. Wait for the next result, or a heartbeat."""
        worker, (command, actions) = self._worker, decode(order)
        if command is not None:
            self._send(command, actions)
        deadline = time.monotonic() + HEARTBEAT_SECONDS
        try:
            while (result := worker.poll()) is None:
                if not worker.requests or (left := deadline - time.monotonic()) <= 0:
                    return self._update(stalled=worker.watch(2 * HEARTBEAT_SECONDS) if worker.requests else 0.0)
                self._backend.wait([worker], left)
        except WorkerLost as lost:  # Each later call says so again, as Ctrl-C may cost the caller this one.
            return self._update(ended=str(lost))
        worker.requests.popleft()
        return self._update(result=result, rows=self._buffers.export(result.done, True) if result.done else ())

    def end(self) -> bytes:
        """End a shard that is stuck, and say where it was."""
        stack = self._worker.stack()
        self._worker.kill()
        return self._update(ended="was ended", stack=stack)

    def _send(self, command: Command, actions: Sequence[bytes]) -> None:
        if command.job == "step":
            self._buffers.load(command.indices, False, actions)
        elif command.job == "attach":
            self._allocate(command.arguments[0])
        self._worker.requests.append(command)
        self._worker.send(command)

    def _allocate(self, packed: Packed) -> None:
        """The block has a row for every env in the cluster. It is sparse, so only this shard's rows take memory."""
        spec = unpack(packed)
        self._buffers = self._backend.allocate(spec, Buffers(spec, None).size)

    def _update(self, **news: Any) -> bytes:
        worker = self._worker
        calls, worker.episodes = worker.episodes, []
        return encode(Update(worker.activity(), os.getpid(), calls, worker.last_output, **news))

    def _keep_watch(self) -> None:
        """Time a pool's envs while the caller is away."""
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._worker.watch_if_busy(2 * HEARTBEAT_SECONDS)
