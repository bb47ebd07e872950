"""The batch of actions: the caller checks and writes it, and shards read their rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from numpy import ndarray

from envkit.spaces import any_true, assembler, cast, is_array, named_leaves, numbers, split
from envkit.vec.gymnasium_api import NoBatchError
from envkit.vec.memory.observations import Allocate
from envkit.vec.serialization import Packed, pack, unpack

_NAME = "actions"
_NO_DTYPE: np.dtype[Any] = np.dtype([("none", bool)])


class Actions:
    """Shared rows for the array leaves of the action space.

    An action reaches the env as it does in Gymnasium's `SyncVectorEnv`: with the keys in the batched space's order,
    and in the dtype that the caller used, since rounding float64 to the space's float32 would change the trajectory.
    So each row has room for the widest dtype, and says which one it holds.

    Attributes:
        arrays: All that holds the array leaves, each with a row for every env.
        objects: Each row's other leaves, packed.
        all_arrays: Whether there are none of those.
        absent: With `several_agents`, the rows whose actions are ignored, and so may be out of range or NaN.
        write: Takes a batch, the `rows` that will move or None for all, and whether the batch is `full` or has only
            those rows. Stores them, or raises ValueError. Other rows are neither checked nor written.
        read: Takes rows, and gives private copies of their actions.
    """

    def __init__(self, space: spaces.Space[Any], n: int, allocate: Allocate, several_agents: bool = False) -> None:
        self._space, self._n = _in_batched_order(space), n
        self._assemble = assembler(self._space)
        self.absent: Any = np.zeros(n, np.bool_) if several_agents else None
        self._named = named_leaves(self._space, _NAME)
        self._leaves = [
            _ArrayLeaf(name, leaf, n, allocate, self.absent) if is_array(leaf) else None for name, leaf in self._named
        ]
        self.arrays = [array for leaf in self._leaves if leaf for array in (leaf.raw, leaf.codes)]
        self.objects: dict[int, list[Packed]] = {}
        self.all_arrays = all(self._leaves)
        only = self._leaves[0] if is_array(space) else None
        self.write: Any = only.write if only else self._write_nested
        self.read: Any = only.read if only else self._read_nested

    def _write_nested(self, actions: Any, rows: np.ndarray | None = None, full: bool = True) -> None:
        size = self._n if full or rows is None else len(rows)
        moving = () if self.all_arrays else range(size) if rows is None else rows.tolist()
        objects: dict[int, list[Packed]] = {row: [] for row in moving}
        for (name, space), leaf, part in zip(self._named, self._leaves, split(self._space, actions, _NAME)):  # noqa: B905
            if leaf:
                leaf.write(part, rows, full)
                continue
            if not isinstance(part, tuple | list | np.ndarray) or len(part) != size:
                raise ValueError(f"{name} must be a tuple of {size} actions, one for each env.")
            for position, row in enumerate(moving):
                action = part[row if full else position]
                if (self.absent is None or not self.absent[row]) and not _fits(space, action):
                    raise ValueError(f"{name} holds {action!r} for env {row}, which is not in {space}.")
                objects[row].append(pack(action, name))
        self.objects.update(objects)

    def _read_nested(self, rows: Sequence[int]) -> list[Any]:
        others = zip(*map(self.objects.__getitem__, rows), strict=True) if self.objects else iter(())
        columns = [leaf.read(rows) if leaf else map(unpack, next(others)) for leaf in self._leaves]
        return [self._assemble(parts[1:]) for parts in zip(rows, *columns, strict=True)]


def _in_batched_order(space: Any) -> Any:
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_in_batched_order(part) for part in space.spaces])
    if not isinstance(space, spaces.Dict):
        return space
    keys = spaces.Dict([(key, spaces.Discrete(1)) for key in space.spaces])
    keys.sort_keys = getattr(space, "sort_keys", True)
    return spaces.Dict([(key, _in_batched_order(space[key])) for key in batch_space(keys).spaces])  # type: ignore


def _fits(space: Any, action: Any) -> bool:
    """As `contains`, but lenient about a Box's bounds and dtype and a Text's content. Other spaces are not checked."""
    if isinstance(space, spaces.Text):
        return isinstance(action, str)
    if isinstance(space, spaces.OneOf):
        is_pair = isinstance(action, tuple) and len(action) == 2 and action[0] in range(len(space.spaces))
        return is_pair and _fits(space.spaces[int(action[0])], action[1])
    if isinstance(space, spaces.Sequence) and not space.stack:
        return isinstance(action, tuple | list) and all(_fits(space.feature_space, item) for item in action)
    if isinstance(space, spaces.Box):
        return np.shape(action) == space.shape
    return not isinstance(space, spaces.Discrete) or action in space


class _ArrayLeaf:
    """One array of the action.

    Attributes:
        raw: Each row's bytes.
        codes: The character of each row's dtype.
    """

    def __init__(self, name: str, space: Any, n: int, allocate: Allocate, absent: np.ndarray | None) -> None:
        self._name, self._space, self._absent = name, space, absent
        self._shape, self._whole, self._dtype = space.shape, (n, *space.shape), np.dtype(space.dtype.str)
        self._continuous = space.dtype.kind == "f"
        self._is_index = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        self.raw = allocate((n, math.prod(space.shape) * max(8, space.dtype.itemsize)), np.uint8)
        self.codes = allocate((n,), np.uint8)
        self._common = allocate((1,), np.uint8).data  # The code of every row, or 0 if they may differ.
        self._usual = _NO_DTYPE  # Its dtype.
        self._views: dict[int, np.ndarray] = {}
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

    def write(self, actions: Any, rows: np.ndarray | None = None, full: bool = True) -> None:
        """An array like the last one, with values that are quick to check, takes a shortcut."""
        if type(actions) is ndarray and actions.dtype == self._usual and (rows is None or not full):
            fits = actions.shape == (self._whole if rows is None else (len(rows), *self._shape))
            if fits and (1 not in np.isnan(actions).tobytes() if self._continuous else self._surely_valid(actions)):
                self._views[self._common[0]][... if rows is None else rows] = actions
                return
        shape = self._whole if full or rows is None else (len(rows), *self._shape)
        if type(actions) is not np.ndarray and isinstance(actions, (int, float, np.number)):
            raise NoBatchError(
                f"{self._name} must have the shape {shape}, with one action for each env, but it is {actions!r}."
            )
        batch = numbers(actions, shape, self._name)
        if full and rows is not None:
            batch = batch.take(rows, 0)
        if batch.itemsize > 8 or (self._is_index and batch.dtype.kind not in "iu"):  # Envs index with the latter.
            batch = cast(batch, self._dtype, self._name)
        if self._continuous:
            if any_true(np.isnan(batch)):
                self._refuse(batch, batch != batch, rows, "An action must not be NaN.")
        elif not self._surely_valid(batch):
            exact = cast(batch, self._dtype, self._name)
            if self._bounds and any_true(outside := (exact < self._bounds[0]) | (exact > self._bounds[1])):
                self._refuse(exact, outside, rows, f"It must be in {self._space}.")
        code, place = ord(batch.dtype.char), ... if rows is None else rows
        (self._views[code] if code in self._views else self._view(code))[place] = batch
        if code != self._common[0]:
            self._usual, self._common[0] = _NO_DTYPE, 0
            self.codes[place] = code
            if self.codes.tobytes().count(code) == len(self.codes):
                self._common[0], self._usual = code, np.dtype(chr(code))

    def read(self, rows: Sequence[int]) -> Any:
        if not (code := self._common[0]):
            code, *others = set(self.codes[rows,].tolist())
            if others:
                return [self.read([row])[0] for row in rows]
        view = self._views[code] if code in self._views else self._view(code)
        return view[rows.start : rows.stop : rows.step].copy() if type(rows) is range else view[rows,]

    def _surely_valid(self, batch: np.ndarray) -> bool:
        return batch.size <= 128 and self._valid.issuperset((batch.ravel() if self._shape else batch).tolist())

    def _refuse(self, batch: np.ndarray, bad: np.ndarray, rows: np.ndarray | None, rule: str) -> None:
        for at in np.argwhere(bad)[:, 0].tolist():
            row, unit = at if rows is None else rows[at], "env" if self._absent is None else "row"
            if self._absent is None or not self._absent[row]:
                raise ValueError(f"{self._name} holds {batch[at]} for {unit} {row}. {rule}")

    def _view(self, code: int) -> np.ndarray:
        width = math.prod(self._shape) * np.dtype(chr(code)).itemsize
        self._views[code] = view = self.raw[:, :width].view(chr(code)).reshape(self._whole)
        return view
