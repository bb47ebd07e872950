"""What `on_error="restart"` has to remember: how to rebuild each env, and when to give up."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from envkit.vec.buffers import Buffers
from envkit.vec.commands import Failure, Rebuild, name_envs
from envkit.vec.serialization import Packed, pack

MAX_FAILURES = 5


class Restarts(NamedTuple):
    """The rows of a step or a reset that come from restarted envs.

    Attributes:
        restarted: The row is its env's first result since a restart.
        placeholder: The row is no real transition. It repeats the last good observation, pays 0 and is truncated.
    """

    restarted: np.ndarray
    placeholder: np.ndarray


class RestartPolicy:
    """Decides on restarts, and keeps what they need.

    Attributes:
        seeds: Each env's last explicit seed, from which its restart seeds derive.
        counts: How often each env has been restarted since then.
        attributes: What `set_attr` gave each env. A rebuilt env gets it again.
    """

    def __init__(self, seeds: Sequence[int | None], buffers: Buffers, next_step: bool) -> None:
        self._buffers, self._next_step = buffers, next_step
        self.seeds = list(seeds)
        self.counts = [0] * len(seeds)
        self.attributes: list[dict[str, Packed]] = [{} for _ in seeds]
        self._serials, self._total = itertools.count(), 0
        self._in_a_row: dict[int, int] = {}
        self._unreported: dict[int, bool] = {}
        # The last good rows. A worker that dies leaves the shared ones half written.
        spec = buffers.spec._replace(slabs=0)
        self._good = Buffers(spec, np.zeros(Buffers(spec, None).size, np.uint8))

    def reseed(self, seeds: dict[int, int | None]) -> None:
        """Note the seeds of an explicit reset."""
        for index, seed in seeds.items():
            if seed is not None:
                self.seeds[index], self.counts[index] = seed, 0

    def note_results(self, indices: Sequence[int], stepped: bool, restarted: dict[int, bool]) -> None:
        """Remember the rows of envs that have just finished a step or a reset."""
        good, buffers = self._good, self._buffers
        self._unreported.update(restarted)
        for index in [index for index in self._in_a_row if stepped and index in indices and index not in restarted]:
            if not (self._next_step and good.flags[:, good.spec.rows([index])].any()):  # Else it was only reset.
                del self._in_a_row[index]
        rows = buffers.spec.rows(indices)
        part = slice(rows.start, rows.stop) if type(rows) is range else list(rows)
        good.flags[:, part] = buffers.flags[:, part]
        for target, source in zip(good.observations.arrays, buffers.observations.arrays, strict=True):
            target[part] = source[part]
        if objects := buffers.observations.objects:
            good.observations.objects.update({row: objects[row] for row in rows if row in objects})

    def report(self, indices: Sequence[int]) -> Restarts | None:
        """The restarts in a batch of these envs, if there are any. Each is reported once."""
        if not self._unreported or not any(index in self._unreported for index in indices):
            return None
        found = [self._unreported.pop(index, None) for index in indices]
        flags = [[each is not None for each in found], [bool(each) for each in found]]
        return Restarts(*np.repeat(flags, self._good.spec.rows_per_env, axis=1))

    def forget(self) -> None:
        """Drop restarts whose results the caller will never see."""
        self._unreported.clear()

    def allow(self, failure: Failure, lost: Sequence[int]) -> bool:
        """Count a failure, and warn that the envs in `lost` restart. False if it is time to give up."""
        count = self._in_a_row[failure.index] = self._in_a_row.get(failure.index, 0) + 1
        if count >= MAX_FAILURES:
            del self._in_a_row[failure.index]
            failure.summary += f" (Gave up after {MAX_FAILURES} failures in a row.)"
            return False
        self._total += 1  # In the text, so that Python does not hide a warning as a repeat.
        which = f"env {lost[0]}" if len(lost) == 1 else f"{name_envs(lost)}, which share a worker"
        warnings.warn(f"Restarting {which} (restart {self._total}). {failure.as_error()}", RuntimeWarning, stacklevel=1)
        return True

    def rebuild(self, index: int, options: Packed) -> Rebuild:
        """The order to replace one env, with a new seed."""
        self.counts[index] += 1
        seed = self.seeds[index]
        if seed is not None:
            seed = int(np.random.SeedSequence(seed, spawn_key=(index, self.counts[index])).generate_state(1)[0])
        row = pack(self._good.get_row(index), "The observation")
        return Rebuild(next(self._serials), seed, dict(self.attributes[index]), options, row)
