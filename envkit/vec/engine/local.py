"""A shard in the caller's own thread."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence

from envkit.vec.engine.backend import Backend, Worker
from envkit.vec.engine.commands import Command, Result
from envkit.vec.engine.shard import Factory, Link, Shard, ShardSpec
from envkit.vec.memory.states import DONE, GO, SENT, Envs, Share, States


class LocalWorker(Worker):
    """Does its work when the caller comes to wait, by which time the other workers have been given theirs."""

    def __init__(self, spec: ShardSpec, factories: Mapping[int, Factory], backend: Backend) -> None:
        super().__init__(spec.indices)
        self._queue: deque[Command] = deque()
        self._results: deque[Result] = deque()
        states = backend.states
        self._share = share = states and Share(states, spec.indices)
        link = Link(self.posted, lambda _: backend.buffers, self._results.append, states, share and share.finish)
        self.shard = Shard(spec, factories, link._replace(in_caller=True))

    def step_flagged(self) -> int:
        """Step the envs that are flagged. Returns SENT if a message is due, and else DONE."""
        if self._share and (envs := self._share.flagged()):
            self.shard.step_flagged(envs)
        return SENT if self.requests or self._results else DONE

    def send(self, command: Command) -> None:
        if command.job == "close":
            self._queue.clear()
        self._queue.append(command)

    def poll(self) -> Result | None:
        if not self._results:
            if self._queue:
                self.shard.run(self._queue.popleft())
            else:
                self.step_flagged()
        return self._results.popleft() if self._results else None

    def kill(self) -> None:
        with contextlib.suppress(Exception):
            self.shard.run(Command("close", self.indices))


class LocalBackend(Backend):
    """Every env in the caller."""

    states: States
    shares_objects = survives_fork = True

    def __init__(self, factories: Sequence[Factory]) -> None:
        self._factories, self.states = dict(enumerate(factories)), States(len(factories))

    def start(self, number: int, shard: ShardSpec) -> Worker:
        self.worker = LocalWorker(shard, self._factories, self)
        return self.worker

    def flag(self, envs: Envs) -> None:
        self.states.set(envs, GO)

    def join(self, seconds: float) -> int:
        return self.worker.step_flagged()

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """There is nobody to wait for."""
