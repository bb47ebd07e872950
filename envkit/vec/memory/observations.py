"""The batch of observations: shards write checked rows, and the caller reads them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy import ndarray

from envkit.spaces import assembler, cast, is_array, leaves, named_leaves, numbers, split
from envkit.vec.serialization import Packed, pack, unpack_copy

Allocate = Callable[[tuple[int, ...], Any], np.ndarray]
_NAME = "The observation"
_ARRAYS = frozenset({np.ndarray, *np.sctypeDict.values()})


class _Leaf:
    """A part of the space, with a row for every env if it is an array."""

    def __init__(self, name: str, space: Any, n: int, allocate: Allocate) -> None:
        self._name, self._shape, self._dtype = name, space.shape, space.dtype
        self.array = allocate((n, *space.shape), space.dtype) if is_array(space) else None
        first, count = (int(space.start), int(space.n)) if isinstance(space, spaces.Discrete) else (0, 0)
        self._integers = range(first, first + count)

    def write(self, row: int, value: Any) -> Packed:
        """Store an array's value. Any other is returned, packed."""
        if self.array is None:
            return pack(value, self._name)
        if type(value) in _ARRAYS:
            fits = value.shape == self._shape and value.dtype == self._dtype
        else:
            fits = type(value) is int and value in self._integers
        self.array[row] = value if fits else cast(numbers(value, self._shape, self._name), self._dtype, self._name)
        return None


class Observations:
    """One shared array for each array leaf of the space. Other leaves, such as Text, are packed.

    Attributes:
        arrays: The array leaves, each with a row for every env.
        objects: Each row's other leaves.
        flat: The only array, if the space is not nested.
        write: Stores one row. Raises ValueError if it has another shape, or the space's dtype would change it.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate) -> None:
        self._space, self._n, self._assemble = space, n, assembler(space)
        self._leaves = [_Leaf(name, leaf, n, allocate) for name, leaf in named_leaves(space, _NAME)]
        self.arrays = [leaf.array for leaf in self._leaves if leaf.array is not None]
        self.objects: dict[int, list[Packed]] = {}
        self.flat = self.arrays[0] if is_array(space) else None
        self._all_arrays = len(self.arrays) == len(self._leaves)
        self._is_int = isinstance(space, spaces.Discrete) and space.dtype == np.int64
        self.write: Callable[[int, Any], Any] = self._leaves[0].write if is_array(space) else self._write_nested
        paths = [path for path, _ in leaves(space)]
        if isinstance(space, spaces.Dict) and self._all_arrays and all(len(path) == 1 for path in paths):
            by_key = {key: leaf for (key,), leaf in zip(paths, self._leaves, strict=True)}
            self._vectors = {key: leaf for key, leaf in by_key.items() if is_vectors(leaf.array)}
            self._others = [(key, leaf.write) for key, leaf in by_key.items() if key not in self._vectors]
            self._views: dict[int, list[tuple[Any, memoryview]]] = {}
            self.write = self._write_dict

    def has(self, row: int) -> bool:
        """False before the first reset, if the space has no blank value."""
        return self._all_arrays or row in self.objects

    def rows(self, rows: Sequence[int]) -> list[Any]:
        """Copies of single observations. That of an ordinary Discrete is an int, as envs return it."""
        if (flat := self.flat) is not None:
            return [flat.item(row) for row in rows] if self._is_int else [flat[row].copy() for row in rows]
        if self._all_arrays and self.arrays:
            return list(map(self._assemble, zip(*[array.take(rows, 0) for array in self.arrays], strict=True)))
        return [
            self._join([array[row].copy() for array in self.arrays], map(unpack_copy, self.objects.get(row, ())))
            for row in rows
        ]

    def batch(self, copy: bool) -> Any:
        """Every row, as a copy or as views."""
        if self.flat is not None:
            return self.flat.copy() if copy else self.flat.view()
        return self.nest(list(map(ndarray.copy if copy else ndarray.view, self.arrays)))

    def take(self, rows: np.ndarray) -> Any:
        """A copy of some rows, as a batch."""
        if self.flat is not None:
            return self.flat.take(rows, 0)
        return self.nest([array.take(rows, 0) for array in self.arrays], rows)

    def nest(self, arrays: list[np.ndarray], rows: Iterable[int] | None = None) -> Any:
        """A batch with these array leaves, and with the other leaves of `rows`, by default of all."""
        if self._all_arrays:
            return self._assemble(arrays)
        others = [self.objects[row] for row in (range(self._n) if rows is None else rows)]
        count = len(self._leaves) - len(self.arrays)
        return self._join(arrays, (tuple([unpack_copy(row[at]) for row in others]) for at in range(count)))

    def _join(self, arrays: Iterable[Any], others: Iterable[Any]) -> Any:
        sources = iter(arrays), iter(others)
        return self._assemble([next(sources[leaf.array is None]) for leaf in self._leaves])

    def _write_nested(self, row: int, value: Any) -> None:
        parts = split(self._space, value, _NAME)
        packed = [leaf.write(row, part) for leaf, part in zip(self._leaves, parts, strict=True)]
        if not self._all_arrays:
            self.objects[row] = [part for leaf, part in zip(self._leaves, packed, strict=True) if leaf.array is None]

    def _write_dict(self, row: int, value: Any) -> None:
        """The same as `_write_nested`, but quicker, for a Dict of arrays."""
        if row not in self._views:
            self._views[row] = [(key, leaf.array[row].data) for key, leaf in self._vectors.items()]  # type: ignore
        try:
            for key, view in self._views[row]:
                try:
                    view[:] = value[key]
                except (ValueError, TypeError, BufferError):
                    self._vectors[key].write(row, value[key])
            for key, write in self._others:
                write(row, value[key])
        except (LookupError, TypeError):
            self._write_nested(row, value)  # It says what is wrong.


def is_vectors(array: np.ndarray | None) -> bool:
    """Whether a memoryview of each row can take it. That is quick, and refuses another shape or dtype."""
    return array is not None and array.ndim == 2 and array.dtype.isnative
