"""The batch of observations: shards write checked rows, and the caller reads them all."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.spaces import assemble, cast, is_array, named_leaves, numbers, split
from envkit.vec.parcels import seal, unseal

Carve = Callable[[tuple[int, ...], Any], np.ndarray]
_NAME = "The observation"


class Observations:
    """One array for each array leaf of the space, and one list of parcels for each other leaf.

    Attributes:
        arrays: The array leaves, each with a row for every env.
        parcels: For each env, its other leaves. They are not in shared memory, so reports carry them.
        has_parcels: Whether the space has such leaves.
    """

    def __init__(self, space: spaces.Space[Any], n: int, carve: Carve) -> None:
        self._space = space
        self._leaves = named_leaves(space, _NAME)
        self.arrays = [carve((n, *leaf.shape), leaf.dtype) for _, leaf in self._leaves if is_array(leaf)]
        self.parcels: list[Any] = [None] * n
        self.has_parcels = len(self.arrays) < len(self._leaves)
        self._flat = is_array(space)
        self._shape, self._dtype = (space.shape, space.dtype) if self._flat else (None, None)
        self._integers = range(0)
        if isinstance(space, spaces.Discrete):
            self._integers = range(int(space.start), int(space.start) + int(space.n))

    def write(self, index: int, value: Any) -> None:
        """Store one env's observation. Raises ValueError if it has another shape, or its dtype would change it."""
        kind = type(value)
        if (kind is np.ndarray and value.shape == self._shape and value.dtype == self._dtype) or (
            kind is int and value in self._integers
        ):
            self.arrays[0][index] = value
            return
        position, parcels = 0, []
        for (name, leaf), part in zip(self._leaves, split(self._space, value, _NAME), strict=True):
            if is_array(leaf):
                self.arrays[position][index] = cast(numbers(part, leaf.shape, name), leaf.dtype, name)
                position += 1
            else:
                parcels.append(seal(part, name))
        self.parcels[index] = parcels

    def row(self, index: int) -> Any:
        """A copy of one env's observation."""
        return self._join([array[index].copy() for array in self.arrays], lambda at: self._open(index, at))

    def batch(self, fresh: bool) -> Any:
        """Every env's observation, as a copy or as views."""
        if self._flat:
            return self.arrays[0].copy() if fresh else self.arrays[0].view()
        return self._stack([array.copy() if fresh else array.view() for array in self.arrays], range(len(self.parcels)))

    def take(self, indices: Sequence[int]) -> Any:
        """A copy of some envs' observations, as a batch."""
        return self._stack([array.take(indices, axis=0) for array in self.arrays], indices)

    def _stack(self, arrays: list[np.ndarray], indices: Sequence[int]) -> Any:
        return self._join(arrays, lambda at: tuple(self._open(index, at) for index in indices))

    def _open(self, index: int, position: int) -> Any:
        return copy.deepcopy(unseal(self.parcels[index][position]))

    def _join(self, arrays: list[Any], other: Callable[[int], Any]) -> Any:
        rest, positions = iter(arrays), iter(range(len(self._leaves)))
        return assemble(
            self._space, (next(rest) if is_array(leaf) else other(next(positions)) for _, leaf in self._leaves)
        )
