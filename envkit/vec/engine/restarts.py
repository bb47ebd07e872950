"""What `on_error="restart"` has to remember: how to rebuild each env, and when to give up."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.vec.engine.commands import Failure, name_envs
from envkit.vec.engine.shard import Replacement
from envkit.vec.memory.buffers import Buffers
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


class Settings:
    """What the caller has given each env. It is kept without restarts too: a snapshot may go on in envs with them.

    Attributes:
        seeds: The last explicit seed, from which the seeds of restarts derive.
        counts: The restarts since then.
        options: The default reset options.
        attributes: The values from `set_attr`.
        statistics: Those of frozen normalisers.
        started: Whether the envs have been reset, and `mode` is the autoreset mode that they then got.
    """

    def __init__(self, seeds: Sequence[int | None], options: Sequence[Packed]) -> None:
        self.seeds, self.counts, self.options = list(seeds), [0] * len(seeds), list(options)
        self.attributes: list[dict[str, Packed]] = [{} for _ in seeds]
        self.statistics: dict[int, Packed] = {}
        self.started = False
        self.mode: AutoresetMode | None = None

    def replacement(self, index: int, buffers: Buffers) -> Replacement:
        """How to replace one env, with a new seed."""
        self.counts[index] += 1
        seed = self.seeds[index]
        if seed is not None:
            seed = int(np.random.SeedSequence(seed, spawn_key=(index, self.counts[index])).generate_state(1)[0])
        attributes, row = dict(self.attributes[index]), pack(buffers.get_row(index), "The observation")
        return Replacement(
            self.mode, seed, self.options[index], row, attributes, self.statistics.get(index), self.started
        )


class RestartPolicy:
    """Decides on restarts, and keeps the last good rows, since a failure leaves the shared ones half written.

    Attributes:
        unreported: The envs whose result is their first since a restart, and whether it is a placeholder.
        resetting: The envs whose result will come from an explicit reset.
    """

    def __init__(self, buffers: Buffers) -> None:
        self._buffers, self._total = buffers, 0
        self._in_a_row: dict[int, int] = {}
        self.unreported: dict[int, bool] = {}
        self.resetting: set[int] = set()
        spec = buffers.spec._replace(slabs=0)
        self._good = Buffers(spec, np.zeros(Buffers(spec, None).size, np.uint8))

    def keep(self, envs: Sequence[int]) -> None:
        """Keep the rows of these envs as they are."""
        _copy_rows(self._buffers, self._good, envs)

    def roll_back(self, envs: Sequence[int]) -> None:
        _copy_rows(self._good, self._buffers, envs)

    def report(self, envs: Sequence[int], shown: Sequence[int], next_step: bool) -> Restarts | None:
        """Note that the caller has these envs' results. Returns any restarts, in a batch of the envs `shown`."""
        good = self._good
        for index in [index for index in self._in_a_row if index in envs and index not in self.unreported]:
            if not (index in self.resetting or (next_step and good.flags[:, good.spec.rows([index])].any())):
                del self._in_a_row[index]  # It has made a real step.
        if self.resetting:
            self.resetting.difference_update(envs)
        self.keep(envs)
        if not self.unreported or self.unreported.keys().isdisjoint(envs):
            return None
        taken = {index: self.unreported.pop(index, None) for index in envs}
        found = list(map(taken.get, shown))
        flags = [[each is not None for each in found], [bool(each) for each in found]]
        return Restarts(*np.repeat(flags, good.spec.rows_per_env, axis=1))

    def allow(self, failure: Failure, lost: Sequence[int]) -> bool:
        """Count a failure, and warn that the envs in `lost` restart. False if it is time to give up."""
        count = self._in_a_row[failure.index] = self._in_a_row.get(failure.index, 0) + 1
        if count >= MAX_FAILURES:
            del self._in_a_row[failure.index]
            failure.summary += f" (Gave up after {MAX_FAILURES} failures in a row.)"
            return False
        self._total += 1  # In the text, so that Python does not hide a warning as a repeat.
        which = name_envs(lost) + ", which share a worker" * (len(lost) > 1)
        warnings.warn(f"Restarting {which} (restart {self._total}). {failure.as_error()}", RuntimeWarning, stacklevel=1)
        return True


def _copy_rows(source: Buffers, target: Buffers, envs: Sequence[int]) -> None:
    rows = source.spec.rows(envs)
    part = slice(rows.start, rows.stop, rows.step) if type(rows) is range else np.array(rows, int)
    target.flags[:, part] = source.flags[:, part]
    for array, original in zip(target.observations.arrays, source.observations.arrays, strict=True):
        array[part] = original[part]
    if objects := source.observations.objects:
        target.observations.objects.update({row: objects[row] for row in rows if row in objects})
