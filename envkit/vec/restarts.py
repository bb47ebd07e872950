"""The memory that `on_error="restart"` needs: what to rebuild, from where, and when to give up."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envkit.vec.buffers import Buffers, Layout
from envkit.vec.parcels import seal
from envkit.vec.reports import Failure, Report

MAX_FAILURES = 5


class Restarts:
    """Bookkeeping for restarts.

    Attributes:
        seeds: Each env's last explicit seed, from which its restart seeds derive.
        counts: How often each env has been restarted since then.
        attributes: What `set_attr` gave each env. A rebuilt env gets it again.
    """

    def __init__(
        self, factories: Sequence[Callable[[], Any]], seeds: Sequence[int | None], layout: Layout, next_step: bool
    ) -> None:
        self._factories, self._next_step = factories, next_step
        self.seeds = list(seeds)
        self.counts = [0] * layout.n
        self.attributes: list[dict[str, Any]] = [{} for _ in factories]
        self._total = 0
        self._in_a_row: dict[int, int] = {}
        # The last good rows. A worker that dies leaves the shared ones half written.
        self._good = Buffers(layout, np.zeros(layout.size(), np.uint8))

    def reseed(self, seeds: dict[int, int | None]) -> None:
        """Note the seeds of an explicit reset."""
        for index, seed in seeds.items():
            if seed is not None:
                self.seeds[index], self.counts[index] = seed, 0

    def keep(self, method: str, report: Report, buffers: Buffers) -> None:
        """Remember the rows of a job that wrote some."""
        good, done = self._good, report.done
        for index in [index for index in self._in_a_row if method == "step" and index in done]:
            only_reset = self._next_step and (good.terminated[index] or good.truncated[index])
            if index not in report.restarted and not only_reset:
                del self._in_a_row[index]
        rows: Any = slice(done.start, done.stop) if type(done) is range else list(done)
        for target, source in zip(good.results(), buffers.results(), strict=True):
            target[rows] = source[rows]
        if good.observations.has_parcels:
            for index in done:
                good.observations.parcels[index] = buffers.observations.parcels[index]

    def allow(self, failure: Failure, lost: Sequence[int]) -> bool:
        """Count a failure, and warn that the envs in `lost` restart. False if it is time to give up."""
        count = self._in_a_row[failure.index_] = self._in_a_row.get(failure.index_, 0) + 1
        if count >= MAX_FAILURES:
            del self._in_a_row[failure.index_]
            return False
        self._total += 1  # In the text, so that Python does not hide a warning as a repeat.
        which = f"env {lost[0]}" if len(lost) == 1 else f"envs {lost[0]} to {lost[-1]}, which share a worker"
        warnings.warn(f"Restarting {which} (restart {self._total}). {failure.as_error()}", RuntimeWarning, stacklevel=1)
        return True

    def order(self, index: int) -> tuple[Any, int | None, Any]:
        """What a shard needs to rebuild an env: the recipe, a new seed and the last good row."""
        self.counts[index] += 1
        seed = self.seeds[index]
        if seed is not None:
            seed = int(np.random.SeedSequence(seed, spawn_key=(index, self.counts[index])).generate_state(1)[0])
        return (self._factories[index], dict(self.attributes[index])), seed, seal(self._good.row(index), "The row")
