"""The arrays that the caller and the shards share, laid out in one block of memory."""

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envkit.vec.memory.actions import Actions
from envkit.vec.memory.info_columns import USED_BYTES, InfoColumns
from envkit.vec.memory.observations import Observations

Objects = dict[int, dict[int, Any]]  # By position in `Buffers.columns`, then by row.
_CACHE_LINE = 64


class BufferSpec(NamedTuple):
    """All that two processes must agree on to read one block alike.

    Attributes:
        agents: The rows of each env: None for one, else one for each agent.
        slabs: How many spare batches of observations there are to lend.
    """

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    n: int
    agents: tuple[Any, ...] | None = None
    slabs: int = 0

    @property
    def rows_per_env(self) -> int:
        return 1 if self.agents is None else len(self.agents)

    def rows(self, indices: Sequence[int]) -> Sequence[int]:
        """The rows of these envs."""
        if self.agents is None:
            return indices
        count = len(self.agents)
        if type(indices) is range and indices.step == 1:
            return range(indices.start * count, indices.stop * count)
        return [index * count + agent for index in indices for agent in range(count)]


class Buffers:
    """Views of a block, each with one row for every env. Without a block, it only works out the sizes.

    Attributes:
        size: The bytes that the block needs.
        observation_bytes: Those of one batch of observations.
        final_observations: With `final_infos`, the last step of an episode that same-step autoreset has ended.
            Between steps, `final_infos` takes the values of a call that was flagged.
        slabs: Whole pages with room for a copy of `observations`. See `lending`.
    """

    def __init__(self, spec: BufferSpec, memory: Any) -> None:
        self.spec, self.size = spec, 0
        self._memory = memory
        n = spec.n * spec.rows_per_env
        self.observations = Observations(spec.observation_space, n, self._allocate)
        self.observation_bytes = self.size
        self.final_observations = Observations(spec.observation_space, n, self._allocate)
        self.actions = Actions(spec.action_space, n, self._allocate, spec.agents is not None)
        self.rewards = self._allocate((n,), np.float64)
        self.flags = self._allocate((2, n), np.bool_)
        self.terminated, self.truncated = self.flags[:1].reshape(-1), self.flags[1:].reshape(-1)
        self.infos = InfoColumns(n, self._allocate, spec.rows_per_env)
        self.final_infos = InfoColumns(n, self._allocate, spec.rows_per_env)
        self.columns: Any = (self.observations, self.final_observations, self.infos, self.final_infos)
        if spec.slabs:
            self.size = _round_up(self.size, mmap.PAGESIZE)
        slab_bytes = _round_up(self.observation_bytes, mmap.PAGESIZE)
        self.slabs = [self._allocate((slab_bytes,), np.uint8) for _ in range(spec.slabs)]

    def slab_arrays(self, slab: np.ndarray) -> list[np.ndarray]:
        """Views of a slab that match `observations.arrays`."""
        arrays, offset = [], 0
        for array in self.observations.arrays:
            arrays.append(np.ndarray(array.shape, array.dtype, slab, offset))
            offset += _round_up(array.nbytes, _CACHE_LINE)
        return arrays

    def take_objects(self) -> Objects:
        """Remove what was written since last time but is not in shared memory, to send it to the caller."""
        objects = {position: dict(column.objects) for position, column in enumerate(self.columns) if column.objects}
        for position in objects:
            self.columns[position].objects.clear()
        return objects

    def put_objects(self, objects: Objects) -> None:
        for position, rows in objects.items():
            self.columns[position].objects.update(rows)

    def get_row(self, index: int) -> tuple[Any, Any, Any] | None:
        """One env's last observation and flags, with lists for several agents. None if it has no observation yet."""
        rows = self.spec.rows([index])
        if not self.observations.has(rows[0]):
            return None
        row: Any = self.observations.rows(rows), *self.flags[:, rows].tolist()
        return (row[0][0], row[1][0], row[2][0]) if self.spec.agents is None else row

    def set_row(self, index: int, row: tuple[Any, Any, Any] | None) -> None:
        """Put back what `get_row` returned."""
        if row is not None:
            rows = list(self.spec.rows([index]))
            observations, self.terminated[rows], self.truncated[rows] = row
            for at, observation in zip(rows, [observations] if self.spec.agents is None else observations, strict=True):
                self.observations.write(at, observation)

    def export(self, indices: Sequence[int], results: bool) -> list[bytes]:
        """These envs' actions, or what their step or reset wrote, for buffers that share no memory with these."""
        return [array[rows].tobytes() for array, rows in self._parts(indices, results)]

    def load(self, indices: Sequence[int], results: bool, parts: Sequence[bytes]) -> None:
        """Store what `export` returned."""
        for (array, rows), part in zip(self._parts(indices, results), parts, strict=True):
            array[rows] = np.ndarray((len(rows), *array.shape[1:]), array.dtype, part)

    def _parts(self, indices: Sequence[int], results: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Arrays with an index into each. It is lazy, because the later ones depend on what the earlier ones hold."""
        rows = np.array(self.spec.rows(indices), int)
        for array in (self.terminated, self.truncated, self.rewards) if results else self.actions.arrays:
            yield array, rows
        if results:
            yield from _rows_of(self.observations, self.infos, rows)
            if len(ended := rows[self.terminated[rows] | self.truncated[rows]]):
                yield from _rows_of(self.final_observations, self.final_infos, ended)

    def release(self) -> None:
        """Drop the views, even if a traceback keeps this object. The block goes when the last view of it does."""
        for part in (*getattr(self, "columns", ()), getattr(self, "actions", self), self):
            vars(part).clear()

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        offset, dtype = self.size, np.dtype(np.dtype(dtype).str)  # NumPy's own instance: unpickling makes another.
        self.size += _round_up(math.prod(shape) * dtype.itemsize, _CACHE_LINE)
        if self._memory is None:
            return np.empty(0, dtype)
        return np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)


def _rows_of(observations: Observations, infos: InfoColumns, rows: np.ndarray) -> Iterator[Any]:
    yield from ((array, rows) for array in (*observations.arrays, infos.ids))
    yield infos.table[:, : max(layout & USED_BYTES for layout in infos.ids[rows].tolist())], rows


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
