"""A shard in the caller's own thread."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence

from envkit.vec.engine.backend import Backend, Worker
from envkit.vec.engine.commands import Activity, Command, Phase, Request, Result
from envkit.vec.engine.shard import Factory, Link, Shard, ShardSpec
from envkit.vec.memory.buffers import Buffers
from envkit.vec.memory.states import DONE, GO, SENT, Envs, States
from envkit.vec.serialization import Packed


class LocalWorker(Worker):
    """Does its work when the caller comes to wait, by which time the other workers have been given theirs."""

    def __init__(
        self,
        spec: ShardSpec,
        factories: Mapping[int, Factory],
        open_buffers: Callable[[Packed], Buffers],
        states: States | None,
    ) -> None:
        super().__init__(spec.indices)
        self._states = states
        self._queue: deque[Request] = deque()
        self._results: deque[Result] = deque()
        link = Link([0, 0, 0], open_buffers, self._results.append, states, states and states.finish, in_caller=True)
        self.shard = Shard(spec, factories, link)

    def step_flagged(self) -> None:
        if self._states and (envs := self._states.flagged(self.indices)):
            self.shard.step_flagged(envs)

    def send(self, request: Request) -> None:
        if request.command.job == "close":
            self._queue.clear()
        self._queue.append(request)

    def poll(self) -> Result | None:
        if not self._results:
            if self._queue:
                self.shard.run(self._queue.popleft())
            else:
                self.step_flagged()
        return self._results.popleft() if self._results else None

    def activity(self) -> Activity:
        return Activity(self.indices[0], Phase.IDLE)

    def kill(self) -> None:
        with contextlib.suppress(Exception):
            self.shard.run(Request(0, Command("close", self.indices)))


class LocalBackend(Backend):
    """Every env in the caller."""

    states: States
    shares_objects = survives_fork = True

    def __init__(self, factories: Sequence[Factory]) -> None:
        self._factories, self.states = dict(enumerate(factories)), States(len(factories))
        self._all_go = bytes([GO]) * len(factories)

    def start(self, number: int, shard: ShardSpec) -> Worker:
        self.worker = LocalWorker(shard, self._factories, lambda spec: self.buffers, self.states)
        return self.worker

    def flag(self, envs: Envs) -> None:
        self.states.set(envs, GO)

    def join(self, seconds: float) -> int:
        states = self.states
        if states.bytes.startswith(self._all_go):  # type: ignore[union-attr]
            return DONE if self.worker.shard.step_flagged(states.everyone) else SENT
        self.worker.step_flagged()
        return states.news()

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """There is nobody to wait for."""
