"""What a back end must provide, and what it may ask of an env function."""

import itertools
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from envkit.vec.engine.commands import Activity, Command, Phase, Result
from envkit.vec.engine.shard import ShardSpec
from envkit.vec.memory.buffers import Buffers, BufferSpec
from envkit.vec.memory.states import SENT, Envs, States


class EnvFactory(ABC):
    """An env function that can describe its env, as those of `make_vec` do. Any other callable works as well."""

    @abstractmethod
    def __call__(self) -> Any:
        """Build the env."""

    @abstractmethod
    def is_builtin(self) -> bool:
        """Whether nothing of the user's is inside, so that the env is the same in the caller as in a worker."""


class WorkerLost(Exception):
    """A worker ended. The message says how, as in "was killed by SIGKILL"."""


class Worker(ABC):
    """The caller's handle on one shard, which answers commands in the order they were sent.

    Attributes:
        indices: Its envs.
        posted: The words of its `Activity`.
        requests: The commands that it has not answered, oldest first.
        last_output: After `kill`, what its envs printed that no result has carried.
    """

    last_output: Sequence[Any] = ()

    def __init__(self, indices: range, posted: Any = None) -> None:
        self.indices, self.posted = indices, posted or [indices[0], 0, 0]
        self.requests: deque[Command] = deque()
        self._tickets = itertools.count(1)
        self._watched: tuple[Activity | None, float, float] = None, 0.0, 0.0

    def ask(self, command: Command) -> None:
        """Send a command that is to be answered."""
        self.requests.append(command := Command(*command[:-1], next(self._tickets)))  # type: ignore[call-arg]
        self.send(command)

    @abstractmethod
    def send(self, command: Command) -> None:
        """This never blocks, and a lost worker shows only in `poll`."""

    @abstractmethod
    def poll(self) -> Result | None:
        """The next result, if there is one, with its rows in the buffers. May raise `WorkerLost`."""

    @abstractmethod
    def kill(self) -> None:
        """End the shard now. This raises nothing, and may be repeated."""

    def activity(self) -> Activity:
        """What the shard is doing, or the last that it posted before it was lost. Any thread may ask."""
        index, phase, count = self.posted
        return Activity(index, Phase(phase), count)

    def stack(self) -> str:
        """The Python lines that the shard is in, if it can be made to say."""
        return ""

    def watch(self, longest_gap: float) -> float:
        """For how long the shard has been seen doing one thing. A long gap counts little: the job was suspended."""
        (before, looked, seconds), seen, now = self._watched, self.activity(), time.monotonic()
        seconds = seconds + min(now - looked, longest_gap) if seen == before else 0.0
        self._watched = seen, now, seconds
        return seconds

    def watch_if_busy(self, longest_gap: float) -> None:
        """Keep that clock going while the caller is away. An idle shard may only be waiting for the caller."""
        if self.activity().phase:
            self.watch(longest_gap)


class Backend(ABC):
    """Starts workers, gives them memory, wakes them and waits for them.

    Attributes:
        states: The envs' states, if the shards can see them. Then `flag` and `join` do steps, with no message.
            Otherwise a `Command` names the envs that are to go, and its `Result` those that are done.
        lends: Whether it pays to have shards fill slabs. See `lending`.
        shares_objects: Whether every shard has the caller's own `Buffers`, and so the actions that are no arrays.
        hint: Advice to go with an env's error, if that comes before any step has worked.
    """

    buffers: Buffers
    states: States | None = None
    lends = shares_objects = survives_fork = False
    hint = ""

    @abstractmethod
    def start(self, number: int, shard: ShardSpec) -> Worker:
        """Start a worker, or replace a lost one. It may still be starting when this returns."""

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        """The caller's buffers, zeroed. Called once, before any shard attaches."""
        self.buffers = Buffers(spec, np.zeros(size, np.uint8))
        return self.buffers

    def flag(self, envs: Envs) -> None:
        """Set these envs' states to GO, and wake their shards."""
        raise NotImplementedError

    def join(self, seconds: float) -> int:
        """Wait for `States.news`, and return it. Without flags there is always a message to wait for."""
        return SENT

    @abstractmethod
    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """Return when one of these busy workers may have something for `poll`, at `States.enough`, or in `seconds`."""

    def replay(self, output: Sequence[Any]) -> None:  # noqa: B027
        """Pass on what envs in other processes printed, logged and warned."""

    def close(self) -> None:  # noqa: B027
        """Release what the back end holds. Its workers have been ended."""
