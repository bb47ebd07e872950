"""What a back end must provide, and what it may ask of an env function."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Phase, Rebuild, Request, Result
from envkit.vec.shard import ShardSpec

Factory = Callable[[], Any]


class EnvFactory(ABC):
    """An env function that can describe its env, as those of `make_vec` do. Any other callable works as well."""

    log_path: str | None

    @abstractmethod
    def __call__(self) -> Any:
        """Build the env."""

    @abstractmethod
    def is_builtin(self) -> bool:
        """Whether nothing of the user's is inside, so that the env is the same in the caller as in a worker."""


class WorkerLost(Exception):
    """A worker ended. The message says how, as in "was killed by SIGKILL"."""


class Worker(ABC):
    """The caller's handle on one shard, which answers requests in the order they were sent.

    Attributes:
        indices: Its envs.
        requests: Those that it has not answered, oldest first.
        rebuilds: The orders that go with each request until one is answered.
    """

    def __init__(self, indices: Sequence[int]) -> None:
        self.indices = indices
        self.requests: deque[Request] = deque()
        self.rebuilds: dict[int, Rebuild] = {}
        self._last_seen: Any = None
        self._stalled = 0.0

    @abstractmethod
    def send(self, request: Request) -> None:
        """Queue a request. This never blocks, and a lost worker shows only in `poll`."""

    @abstractmethod
    def poll(self) -> Result | None:
        """The next result, if there is one, with its rows in the buffers. May raise `WorkerLost`."""

    @abstractmethod
    def activity(self) -> tuple[int, Phase]:
        """The env that the shard is running and in which phase, or the last that it posted before it was lost."""

    @abstractmethod
    def kill(self) -> None:
        """End the shard now. This raises nothing, and may be repeated."""

    def stack(self) -> str:
        """The Python lines that the shard is in, if it can be made to say."""
        return ""

    def stalled(self, elapsed: float) -> float:
        """How long the shard has been doing one thing, given the seconds since this was last asked."""
        seen = self.requests[0].ticket if self.requests else None, self.activity()
        self._stalled, self._last_seen = self._stalled + elapsed if seen == self._last_seen else 0.0, seen
        return self._stalled


class Backend(ABC):
    """Starts workers, gives them memory and waits for them.

    Attributes:
        broadcasts: Whether `broadcast` and `join` can do a step with no message.
        lends: Whether it pays to have shards fill slabs. See `envkit.vec.lending`.
    """

    broadcasts = lends = survives_fork = False

    def prepare(self, factories: Sequence[Factory]) -> list[Factory]:
        """The env functions in the form in which they are sent. Raises `Unpicklable` before anything has started."""
        return list(factories)

    @abstractmethod
    def start(self, number: int, shard: ShardSpec) -> Worker:
        """Start a worker, or replace a lost one. It may still be starting when this returns."""

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        """The caller's buffers, zeroed. Called once, before any shard attaches."""
        return Buffers(spec, np.zeros(size, np.uint8))

    def broadcast(self, ticket: int, dtypes: str, slab: int) -> None:
        """Have every shard do `Shard.step_all`."""
        raise NotImplementedError

    def join(self, seconds: float) -> bool:
        """Wait for that step. If not every shard finished with nothing to say, each result comes through `poll`."""
        raise NotImplementedError

    @abstractmethod
    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        """Return when one of these busy workers may have something for `poll`, or after `seconds`."""

    def note_caller_away(self) -> None:  # noqa: B027
        """The caller has its results, and goes back to its own work."""

    def note_caller_back(self) -> None:  # noqa: B027
        """The caller is about to send requests."""

    def close(self) -> None:  # noqa: B027
        """Release what the back end holds. Its workers have been ended."""
