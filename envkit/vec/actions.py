"""The batch of actions: the caller checks and writes it, and shards read their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.spaces import assemble, cast, is_array, named_leaves, numbers, split
from envkit.vec.gymnasium_api import NoBatchError
from envkit.vec.observations import Allocate
from envkit.vec.serialization import pack, unpack

_NAME = "actions"


class Actions:
    """Shared rows for the array leaves of the action space.

    Continuous actions reach the env in the dtype that the caller used, as they do in Gymnasium's `SyncVectorEnv`:
    rounding float64 to the space's float32 would change the trajectory. So each row has room for the widest
    dtype, and `write` returns the *dtypes* that `read` needs to make sense of it.

    Attributes:
        arrays: The raw bytes of each array leaf, with a row for every env.
        write_all: A shortcut for `write` of every env's action, which returns the dtypes. None if a leaf is no array.
        read: Takes indices and what `write` returned, and gives private copies of those envs' actions, in order.
        absent: With `several_agents`, the rows whose actions are ignored, and so may be out of range or NaN.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate, several_agents: bool = False) -> None:
        self._space = space
        self.absent: Any = np.zeros(n, np.bool_) if several_agents else None
        self._flat = is_array(space)
        named = named_leaves(space, _NAME)
        self._arrays = [_ArrayLeaf(name, leaf, n, allocate, self.absent) for name, leaf in named if is_array(leaf)]
        self._others = [(name, leaf) for name, leaf in named if not is_array(leaf)]
        self._is_array = [is_array(leaf) for _, leaf in named]
        self.arrays = [leaf.raw for leaf in self._arrays]
        self.write_all: Any = self._arrays[0].write if self._flat else None if self._others else self._write_arrays
        self.read: Any = self._arrays[0].read if self._flat else self._read_nested
        self._n = n

    def write(
        self, actions: Any, indices: Sequence[int] | None = None, full: bool = True
    ) -> tuple[str, dict[int, Any] | None]:
        """Check and store actions, or raise ValueError.

        Args:
            actions: A batch of actions.
            indices: The envs that will move, or None for all. Other envs' rows are neither checked nor written.
            full: Whether the batch has a row for every env, or only one for each of `indices`.

        Returns:
            A dtype character for each array leaf, and each env's leaves that are not arrays (or None).
        """
        size = self._n if full or indices is None else len(indices)
        pick = indices if full else None
        if self._flat:
            return self._arrays[0].write(actions, pick, indices), None
        parts = list(zip(split(self._space, actions, _NAME), self._is_array, strict=True))
        arrays = zip(self._arrays, (part for part, array in parts if array), strict=True)
        dtypes = "".join([leaf.write(part, pick, indices) for leaf, part in arrays])
        if not self._others:
            return dtypes, None
        objects: dict[int, Any] = {index: [] for index in (range(size) if indices is None else indices)}
        for (name, space), part in zip(self._others, (part for part, array in parts if not array), strict=True):
            if not isinstance(part, tuple | list | np.ndarray) or len(part) != size:
                raise ValueError(f"{name} must be a tuple of {size} actions, one for each env.")
            for position, index in enumerate(objects):
                action = part[index if full else position]
                if (self.absent is None or not self.absent[index]) and not _fits(space, action):
                    raise ValueError(f"{name} holds {action!r} for env {index}, which is not in {space}.")
                objects[index].append(pack(action, name))
        return dtypes, objects

    def _read_nested(self, indices: Sequence[int], dtypes: str, objects: Any) -> list[Any]:
        arrays = (leaf.read(indices, code) for leaf, code in zip(self._arrays, dtypes, strict=True))
        others = (map(unpack, column) for column in zip(*map(objects.get, indices) if objects else (), strict=True))
        columns: list[Any] = [next(arrays if is_array else others) for is_array in self._is_array]
        return [assemble(self._space, row[1:]) for row in zip(indices, *columns, strict=True)]

    def _write_arrays(self, actions: Any) -> str:
        return "".join(map(_ArrayLeaf.write, self._arrays, split(self._space, actions, _NAME)))


def _fits(space: Any, action: Any) -> bool:
    """As `contains`, but as lenient as arrays are about a Box's bounds and dtype. Other spaces are not checked."""
    if isinstance(space, spaces.OneOf):
        is_pair = isinstance(action, tuple) and len(action) == 2 and action[0] in range(len(space.spaces))
        return is_pair and _fits(space.spaces[int(action[0])], action[1])
    if isinstance(space, spaces.Sequence) and not space.stack:
        return isinstance(action, tuple | list) and all(_fits(space.feature_space, item) for item in action)
    if isinstance(space, spaces.Box):
        return np.shape(action) == space.shape
    return not isinstance(space, spaces.Text | spaces.Discrete) or action in space


class _ArrayLeaf:
    def __init__(self, name: str, space: Any, n: int, allocate: Allocate, absent: np.ndarray | None) -> None:
        self._name, self._space, self._absent = name, space, absent
        self._shape, self._dtype = space.shape, np.dtype(space.dtype.str)
        self._continuous = space.dtype.kind == "f"
        self.raw = allocate((n, math.prod(space.shape) * max(8, space.dtype.itemsize)), np.uint8)
        self._whole, self._code = (n, *space.shape), self._dtype.char
        self._views: dict[str, np.ndarray] = {}
        self._bounds: tuple[Any, Any] | None = None  # A Box has none: envs clip, or expect to be exceeded.
        if isinstance(space, spaces.Discrete):
            self._bounds = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            self._bounds = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, spaces.MultiBinary):
            self._bounds = 0, 1
        # Values that are valid anywhere in an action. A set checks a few dozen numbers faster than NumPy does.
        low, high = self._bounds if self._bounds and math.prod(space.shape) else (0, -1)
        self._valid = frozenset(range(int(np.max(low)), int(np.min(high)) + 1)[:1024])

    def write(self, actions: Any, pick: Sequence[int] | None = None, indices: Sequence[int] | None = None) -> str:
        """Store the rows `pick` of a whole batch, or else all that is given, as the rows `indices`."""
        shape = self._whole if indices is None or pick is not None else (len(indices), *self._shape)
        if type(actions) is not np.ndarray and isinstance(actions, (int, float, np.number)):
            raise NoBatchError(
                f"{self._name} must have the shape {shape}, with one action for each env, but it is {actions!r}."
            )
        batch, code = numbers(actions, shape, self._name), self._code
        if pick is not None:
            batch = batch.take(pick, axis=0)
        if self._continuous:
            if batch.itemsize > 8:
                batch = cast(batch, self._dtype, self._name)
            if 1 in np.isnan(batch).tobytes():  # Quicker than `any`.
                self._refuse(batch, batch != batch, indices, "An action must not be NaN.")
            code = batch.dtype.char
        elif batch.size > 128 or not self._valid.issuperset((batch.ravel() if self._shape else batch).tolist()):
            batch = cast(batch, self._dtype, self._name)
            if self._bounds is not None:
                outside = (batch < self._bounds[0]) | (batch > self._bounds[1])
                if 1 in outside.tobytes():
                    self._refuse(batch, outside, indices, f"It must be in {self._space}.")
        view = self._views[code] if code in self._views else self._view(code)
        view[... if indices is None else list(indices)] = batch
        return code

    def read(self, indices: Sequence[int], code: str, objects: None = None) -> np.ndarray:
        view = self._views[code] if code in self._views else self._view(code)
        return view[indices.start : indices.stop].copy() if type(indices) is range else view.take(indices, axis=0)

    def _refuse(self, batch: np.ndarray, bad: np.ndarray, indices: Sequence[int] | None, rule: str) -> None:
        for at in np.argwhere(bad)[:, 0].tolist():
            row, unit = at if indices is None else indices[at], "env" if self._absent is None else "row"
            if self._absent is None or not self._absent[row]:
                raise ValueError(f"{self._name} holds {batch[at]} for {unit} {row}. {rule}")

    def _view(self, code: str) -> np.ndarray:
        width = math.prod(self._shape) * np.dtype(code).itemsize
        self._views[code] = view = self.raw[:, :width].view(code).reshape(len(self.raw), *self._shape)
        return view
