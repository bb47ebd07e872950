"""The batch of actions: the caller checks and writes it, and shards read their rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.spaces import assemble, cast, is_array, named_leaves, numbers, split
from envkit.vec.observations import Carve
from envkit.vec.parcels import seal, unseal

_NAME = "actions"


class Actions:
    """Shared rows for the array leaves of the action space.

    Continuous actions reach the env in the dtype that the caller used, as they do in Gymnasium's `SyncVectorEnv`:
    rounding float64 to the space's float32 would change the trajectory. So each row has room for the widest
    dtype, and `write` returns the *codes* that `read` needs to make sense of it.

    Attributes:
        arrays: The raw bytes of each array leaf, with a row for every env.
    """

    def __init__(self, space: spaces.Space[Any], n: int, carve: Carve) -> None:
        self._space = space
        self._flat = is_array(space)
        named = named_leaves(space, _NAME)
        self._arrays = [_ArrayLeaf(name, leaf, n, carve) for name, leaf in named if is_array(leaf)]
        self._others = [(name, leaf) for name, leaf in named if not is_array(leaf)]
        self._is_array = [is_array(leaf) for _, leaf in named]
        self.arrays = [leaf.raw for leaf in self._arrays]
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
            The dtype codes, and each env's leaves that are not arrays (None if the space has none).
        """
        size = self._n if full or indices is None else len(indices)
        pick = indices if full else None
        if self._flat:
            return self._arrays[0].write(actions, size, pick, indices), None
        parts = list(zip(split(self._space, actions, _NAME), self._is_array, strict=True))
        arrays = zip(self._arrays, (part for part, array in parts if array), strict=True)
        codes = "".join([leaf.write(part, size, pick, indices) for leaf, part in arrays])
        if not self._others:
            return codes, None
        parcels: dict[int, Any] = {index: [] for index in (range(size) if indices is None else indices)}
        for (name, space), part in zip(self._others, (part for part, array in parts if not array), strict=True):
            if not isinstance(part, tuple | list | np.ndarray) or len(part) != size:
                raise ValueError(f"{name} must be a tuple of {size} actions, one for each env.")
            for position, index in enumerate(parcels):
                action = part[index if full else position]
                if not _fits(space, action):
                    raise ValueError(f"{name} holds {action!r} for env {index}, which is not in {space}.")
                parcels[index].append(seal(action, name))
        return codes, parcels

    def read(self, indices: Sequence[int], codes: str, parcels: dict[int, Any] | None) -> Any:
        """Private copies of these envs' actions, in order. An env may keep or change its action."""
        if self._flat:
            return self._arrays[0].read(indices, codes)
        columns = [leaf.read(indices, code) for leaf, code in zip(self._arrays, codes, strict=True)]
        actions = []
        for position, index in enumerate(indices):
            arrays, others = iter(columns), iter(parcels[index] if parcels else ())
            parts = (next(arrays)[position] if array else unseal(next(others)) for array in self._is_array)
            actions.append(assemble(self._space, parts))
        return actions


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
    def __init__(self, name: str, space: Any, n: int, carve: Carve) -> None:
        self._name, self._space = name, space
        self._shape, self._dtype = space.shape, space.dtype
        self._continuous = space.dtype.kind == "f"
        self.raw = carve((n, math.prod(space.shape) * max(8, space.dtype.itemsize)), np.uint8)
        self._views: dict[str, np.ndarray] = {}
        self._bounds: tuple[Any, Any] | None = None  # A Box has none: envs clip, or expect to be exceeded.
        if isinstance(space, spaces.Discrete):
            self._bounds = int(space.start), int(space.start) + int(space.n) - 1
        elif isinstance(space, spaces.MultiDiscrete):
            self._bounds = space.start, space.start + (space.nvec - 1)
        elif isinstance(space, spaces.MultiBinary):
            self._bounds = 0, 1

    def write(self, actions: Any, size: int, pick: Sequence[int] | None, indices: Sequence[int] | None) -> str:
        batch, shape = actions, (size, *self._shape)
        if not (type(batch) is np.ndarray and batch.shape == shape and batch.dtype == self._dtype):
            batch = numbers(batch, shape, self._name)
        if pick is not None:
            batch = batch.take(pick, axis=0)
        if self._continuous:
            if batch.dtype.itemsize > 8:
                batch = cast(batch, self._dtype, self._name)
            if np.count_nonzero(batch != batch):
                self._refuse(batch, batch != batch, indices, "An action must not be NaN.")
        else:
            batch = cast(batch, self._dtype, self._name)
            if self._bounds is not None and not self._within(batch, *self._bounds):
                low, high = self._bounds
                self._refuse(batch, (batch < low) | (batch > high), indices, f"It must be in {self._space}.")
        code = batch.dtype.char
        self._view(code)[... if indices is None else indices] = batch
        return code

    def read(self, indices: Sequence[int], code: str) -> np.ndarray:
        if type(indices) is range:
            return self._view(code)[indices.start : indices.stop].copy()
        return self._view(code).take(indices, axis=0)

    def _within(self, batch: np.ndarray, low: Any, high: Any) -> bool:
        if self._shape or not batch.size:
            return not np.count_nonzero((batch < low) | (batch > high))
        values = batch.tolist()  # Python's min and max beat NumPy's on a few dozen numbers.
        return bool(low <= min(values) and max(values) <= high)

    def _refuse(self, batch: np.ndarray, bad: np.ndarray, indices: Sequence[int] | None, rule: str) -> None:
        row = int(np.argwhere(bad)[0][0])
        raise ValueError(f"{self._name} holds {batch[row]} for env {row if indices is None else indices[row]}. {rule}")

    def _view(self, code: str) -> np.ndarray:
        if code not in self._views:
            width = math.prod(self._shape) * np.dtype(code).itemsize
            self._views[code] = self.raw[:, :width].view(code).reshape(len(self.raw), *self._shape)
        return self._views[code]
