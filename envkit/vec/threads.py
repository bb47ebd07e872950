"""Shards in threads of the caller, one for each env, for envs that mostly wait."""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue

import numpy as np

from envkit.vec.engine.backend import Backend, Worker
from envkit.vec.engine.commands import Command, Result
from envkit.vec.engine.shard import Factory, Link, Shard, ShardSpec
from envkit.vec.memory.states import DONE, GO, Envs, States


class ThreadWorker(Worker):
    """One thread. It is a daemon, so that a stuck env cannot keep the program from ending.

    Attributes:
        inbox: Commands, and None for each step that is flagged.
    """

    def __init__(self, spec: ShardSpec, backend: "ThreadBackend") -> None:
        super().__init__(spec.indices)
        self.inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._backend = backend
        self._results: deque[Result] = deque()
        link = Link(self.posted, lambda _: backend.buffers, self._answer, backend.states, backend.finish)
        # The env follows the caller's settings. Before NumPy 2, the context does not hold those of np.seterr.
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(np.errstate(**np.geterr())(self._serve), Shard(spec, backend.factories, link)),
            name=f"envkit-env-{spec.indices[0]}",
            daemon=True,
        )
        self._thread.start()

    def send(self, command: Command) -> None:
        self.inbox.put(command)

    def poll(self) -> Result | None:
        return self._results.popleft() if self._results else None

    def kill(self) -> None:
        """A thread cannot be killed. A busy one closes its env when that returns."""
        self.inbox.put(Command("close", self.indices))
        if not self.requests and not self.activity().phase:
            self._thread.join(0.1)

    def _serve(self, shard: Shard) -> None:
        command = None
        while command is None or command.job != "close":
            if (command := self.inbox.get()) is None:
                shard.step_flagged(self.indices)
            else:
                shard.run(command)

    def _answer(self, result: Result) -> None:
        self._results.append(result)
        self._backend.wake()


class ThreadBackend(Backend):
    """Every env in a thread of its own, over the caller's own buffers."""

    states: States
    shares_objects = True

    def __init__(self, factories: Sequence[Factory]) -> None:
        self.factories, self.states = dict(enumerate(factories)), States(len(factories))
        self._inboxes: dict[int, SimpleQueue[Command | None]] = {}
        self._bell: SimpleQueue[None] = SimpleQueue()

    def start(self, number: int, shard: ShardSpec) -> Worker:
        worker = ThreadWorker(shard, self)
        self._inboxes[shard.indices[0]] = worker.inbox
        return worker

    def flag(self, envs: Envs) -> None:
        self.states.set(envs, GO)
        for index in envs:
            self._inboxes[index].put(None)

    def join(self, seconds: float) -> int:
        while not (news := self.states.news()) and self._sleep(seconds):
            pass
        return news

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        self._sleep(seconds)

    def wake(self) -> None:
        if self._bell.empty():
            self._bell.put(None)

    def finish(self, envs: range) -> None:
        self.states.bytes[envs.start] = DONE
        if self.states.enough():
            self.wake()

    def _sleep(self, seconds: float) -> bool:
        with contextlib.suppress(Empty):
            self._bell.get(timeout=seconds)
            return True
        return False
