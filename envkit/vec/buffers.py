"""The arrays that the caller and the shards share, laid out in one block of memory."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envkit.vec.actions import Actions
from envkit.vec.observations import Observations

_CACHE_LINE = 64


class Layout(NamedTuple):
    """All that two processes must agree on to read one block alike."""

    observation_space: spaces.Space[Any]
    action_space: spaces.Space[Any]
    n: int

    def size(self) -> int:
        """The bytes that the block needs."""
        return Buffers(self, None).size


class Buffers:
    """Views of a block, each with one row for every env. Without a block, it only works out `size`.

    Attributes:
        activity: What each shard is doing, in the row of its first env. See `envkit.vec.reports.activity`.
    """

    def __init__(self, layout: Layout, memory: Any) -> None:
        self.size = 0
        self._memory = memory
        self.observations = Observations(layout.observation_space, layout.n, self._carve)
        self.actions = Actions(layout.action_space, layout.n, self._carve)
        self.rewards = self._carve((layout.n,), np.float64)
        self.terminated = self._carve((layout.n,), np.bool_)
        self.truncated = self._carve((layout.n,), np.bool_)
        self.activity = self._carve((layout.n, _CACHE_LINE // 8), np.int64)

    def results(self) -> list[np.ndarray]:
        """Every array that a step or a reset writes."""
        return [*self.observations.arrays, self.rewards, self.terminated, self.truncated]

    def row(self, index: int) -> tuple[Any, bool, bool] | None:
        """One env's last observation and flags, or None before its first reset, if the space has no blank value."""
        if self.observations.has_parcels and self.observations.parcels[index] is None:
            return None
        return self.observations.row(index), bool(self.terminated[index]), bool(self.truncated[index])

    def set_row(self, index: int, row: tuple[Any, bool, bool] | None) -> None:
        """Put back what `row` returned."""
        if row is not None:
            observation, self.terminated[index], self.truncated[index] = row
            self.observations.write(index, observation)

    def release(self) -> None:
        """Drop the views, even if a traceback keeps this object. The block goes when the last view of it does."""
        for part in (self.observations, self.actions, self):
            vars(part).clear()

    def _carve(self, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        offset = self.size
        self.size += -(-math.prod(shape) * np.dtype(dtype).itemsize // _CACHE_LINE) * _CACHE_LINE
        if self._memory is None:
            return np.empty(0, dtype)
        return np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)
