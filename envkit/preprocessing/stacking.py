"""The last `k` observations of one env, or of each env in a batch."""

import math
from types import EllipsisType
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.checks import one_of, whole_number
from envkit.spaces import Path, assemble, assemble_space, bounds, cast, describe, is_array, leaves, pick

Rows = np.ndarray | int | EllipsisType
_MOST_BYTES = 2**32


class FrameStacker:
    """Keeps the last `k` frames, oldest first. Frames are copied in and stacks are copied out. Text is not stacked.

    With `n`, frames and stacks have a leading batch axis, and `rows` chooses envs: a mask goes with a full batch of
    frames, and an index with that env's own frame. The other arguments are `FrameStack`'s.

    Attributes:
        space: One env's stacked space. Zero padding widens its bounds to take in 0.
    """

    def __init__(
        self, space: Space[Any], k: int, axis: int | None = None, padding: str = "reset", n: int | None = None
    ) -> None:
        k, zeros = whole_number("k", k), one_of("padding", padding, ("reset", "zero")) == "zero"
        self._leaves, batch = dict(leaves(space)), () if n is None else (n,)
        arrays = {path: leaf for path, leaf in self._leaves.items() if not (path and np.dtype(leaf.dtype).kind == "U")}
        self._stacks = {path: _BoxStack(path, leaf, k, axis, zeros, batch) for path, leaf in arrays.items()}
        self._leaves |= {path: stack.space for path, stack in self._stacks.items()}
        self.space = assemble_space(space, self._leaves.values())

    def reset(self, frames: Any, rows: Rows = ...) -> None:
        """Start new stacks that hold padding and then `frames`."""
        for path, stack in self._stacks.items():
            stack.add(pick(frames, path), rows, first=True)

    def push(self, frames: Any, rows: Rows = ...) -> None:
        """Drop the oldest frame and add `frames` as the newest."""
        for path, stack in self._stacks.items():
            stack.add(pick(frames, path), rows, first=False)

    def stacked(self, frames: Any = None, rows: int | EllipsisType = ...) -> Any:
        """Return a fresh copy of the stacks, with the text of the latest `frames`."""
        parts = [
            self._stacks[path].stacked(rows) if path in self._stacks else None if frames is None else pick(frames, path)
            for path in self._leaves
        ]
        return assemble(self.space, parts)

    def load(self, stacks: Any) -> None:
        """Go on from `stacks`, which `stacked` returned."""
        for path, stack in self._stacks.items():
            stack.frames[...] = np.reshape(pick(stacks, path), stack.frames.shape)


class _BoxStack:
    """The frames of one array space. Time is an axis just before the joined one, so a stack is a mere reshape."""

    def __init__(
        self, path: Path, leaf: Space[Any], k: int, axis: int | None, zeros: bool, batch: tuple[int, ...]
    ) -> None:
        name = describe("observation", path)
        if not is_array(leaf):
            raise TypeError(
                "Only Box, Discrete, MultiDiscrete and MultiBinary observations can be stacked, "
                f"alone or in a Dict or Tuple, but {name} is {leaf}."
            )
        low, high = bounds(leaf)
        size = math.prod((*batch, k)) * low.nbytes
        if size > _MOST_BYTES:
            raise ValueError(f"k={k} is too large: the stacked {name} would take {size / 2**30:,.0f} GiB.")
        shape, rank = low.shape, low.ndim
        if axis is None or isinstance(leaf, spaces.Discrete):
            time, stacked_shape = 0, (k, *shape)
        elif rank == 0:
            raise ValueError(f"axis must be None, because {name} is a scalar and has no axis to join along.")
        else:
            time = whole_number(f"axis (for {name}, of shape {shape})", axis, -rank, rank - 1) % rank
            stacked_shape = (*shape[:time], k * shape[time], *shape[time + 1 :])
        low, high = (np.repeat(np.expand_dims(bound, time), k, axis=time) for bound in (low, high))
        if zeros and k > 1:
            low, high = np.minimum(low, np.zeros_like(low)), np.maximum(high, np.zeros_like(high))
        self.space: spaces.Box | spaces.MultiDiscrete
        if isinstance(leaf, spaces.Discrete):
            self.space = spaces.MultiDiscrete(high - low + 1, dtype=low.dtype.type, start=low)
        else:
            self.space = spaces.Box(low.reshape(stacked_shape), high.reshape(stacked_shape), dtype=low.dtype.type)
        self._name, self._zeros, self._batch, self._shape = name, zeros, batch, shape
        self.frames = np.zeros((*batch, *low.shape), low.dtype)
        self._stacked_shape, self._stride = batch + stacked_shape, math.prod(shape[time:])
        self._time_first = sorted(range(self.frames.ndim), key=lambda each: each != len(batch) + time)

    def add(self, frames: Any, rows: Rows, first: bool) -> None:
        """Refuses what assignment would silently broadcast, round or wrap around."""
        array, dtype, alone = np.asarray(frames), self.frames.dtype, isinstance(rows, int)
        if array.shape != (shape := self._shape if alone else self._batch + self._shape):
            raise ValueError(f"The env's {self._name} has shape {array.shape}, but its space says {shape}.")
        array = array if dtype.kind == "f" else cast(array, dtype, f"The env's {self._name}")
        by_time, newest = self.frames.transpose(self._time_first), array if alone else array[rows]
        if first:
            by_time[:-1, rows] = 0 if self._zeros else newest
        elif rows is ...:  # One move of the whole block, whatever the axis. What spills over lands in the newest frame.
            flat = self.frames.ravel()
            flat[: -self._stride] = flat[self._stride :]
        else:
            by_time[:-1, rows] = by_time[1:, rows]
        by_time[-1, rows] = newest

    def stacked(self, rows: int | EllipsisType) -> np.ndarray:
        return self.frames.reshape(self._stacked_shape)[rows].copy()
