"""The batch of observations: shards write checked rows, and the caller reads them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from envkit.spaces import assemble, cast, is_array, named_leaves, numbers, split
from envkit.vec.serialization import Packed, pack, unpack_copy

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
_NAME = "The observation"
_ARRAYS = frozenset({np.ndarray, *np.sctypeDict.values()})


class _Leaf(NamedTuple):
    """A part of the space, with its rows if it is an array. `integers` are those that are known to fit."""

    name: str
    array: np.ndarray | None = None
    shape: Any = None
    dtype: Any = None
    integers: range = range(0)

    @classmethod
    def of(cls, name: str, space: Any, n: int, allocate: Allocate) -> _Leaf:
        if not is_array(space):
            return cls(name)
        array = allocate((n, *space.shape), space.dtype)
        first, count = (int(space.start), int(space.n)) if isinstance(space, spaces.Discrete) else (0, 0)
        return cls(name, array, space.shape, array.dtype, range(first, first + count))


class Observations:
    """One shared array for each array leaf of the space. Other leaves, such as Text, are packed and sent.

    Attributes:
        arrays: The array leaves, each with a row for every env.
        objects: Each row's other leaves.
        flat: The only array, if the space is not nested.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate) -> None:
        self._space, self._n = space, n
        self._leaves = [_Leaf.of(name, leaf, n, allocate) for name, leaf in named_leaves(space, _NAME)]
        self.arrays = [leaf.array for leaf in self._leaves if leaf.array is not None]
        self.objects: dict[int, list[Packed]] = {}
        self.flat = self.arrays[0] if is_array(space) else None
        self._is_int = isinstance(space, spaces.Discrete) and space.dtype == np.int64

    def write(self, row: int, value: Any) -> None:
        """Store one observation. Raises ValueError if it has another shape, or the space's dtype would change it."""
        objects = []
        parts = split(self._space, value, _NAME) if self.flat is None else (value,)
        for (name, array, shape, dtype, integers), part in zip(self._leaves, parts):  # noqa: B905 (it costs time)
            kind = type(part)
            if array is None:
                objects.append(pack(part, name))
            elif part in integers if kind is int else kind in _ARRAYS and part.shape == shape and part.dtype == dtype:
                array[row] = part
            else:
                array[row] = cast(numbers(part, shape, name), dtype, name)
        if objects:
            self.objects[row] = objects

    def has(self, row: int) -> bool:
        """False before the first reset, if the space has no blank value."""
        return len(self.arrays) == len(self._leaves) or row in self.objects

    def row(self, row: int) -> Any:
        """A copy of one observation. That of an ordinary Discrete is an int, as envs return it."""
        if self.flat is not None:
            return self.flat.item(row) if self._is_int else self.flat[row].copy()
        return self._join([array[row].copy() for array in self.arrays], map(unpack_copy, self.objects.get(row, ())))

    def batch(self, copy: bool) -> Any:
        """Every row, as a copy or as views."""
        if self.flat is not None:
            return self.flat.copy() if copy else self.flat.view()
        return self.nest([array.copy() if copy else array.view() for array in self.arrays])

    def take(self, rows: Sequence[int]) -> Any:
        """A copy of some rows, as a batch."""
        return self.nest([array.take(rows, axis=0) for array in self.arrays], rows)

    def nest(self, arrays: list[np.ndarray], rows: Sequence[int] | None = None) -> Any:
        """A batch with these array leaves, and with the other leaves of `rows`, by default of all."""
        if self.flat is not None:
            return arrays[0]
        others = [self.objects[row] for row in (range(self._n) if rows is None else rows)] if self.objects else []
        return self._join(arrays, (tuple(map(unpack_copy, column)) for column in zip(*others, strict=True)))

    def _join(self, arrays: Iterable[Any], others: Iterable[Any]) -> Any:
        if len(self.arrays) == len(self._leaves):
            return assemble(self._space, arrays)
        sources = iter(arrays), iter(others)
        return assemble(self._space, (next(sources[leaf.array is None]) for leaf in self._leaves))
