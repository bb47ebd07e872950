"""The last `k` observations of one env, or of each env in a batch."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from envkit.checks import one_of, whole_number
from envkit.spaces import Path, assemble, assemble_space, bounds, cast, describe, is_array, leaves, pick

_MOST_BYTES = 2**32


class FrameStacker:
    """Keeps the last `k` frames, oldest first. Frames are copied in and stacks are copied out.

    With `n`, frames and stacks have a leading batch axis, and `rows` (a bool mask over it) chooses the envs that a call
    affects. Frames are always given as a full batch. The other arguments are `FrameStack`'s.

    Attributes:
        space: One env's stacked space. Zero padding widens its bounds to take in 0.
    """

    def __init__(
        self, space: Space[Any], k: int, axis: int | None = None, padding: str = "reset", n: int | None = None
    ) -> None:
        k = whole_number("k", k)
        zeros = one_of("padding", padding, ("reset", "zero")) == "zero"
        batch = () if n is None else (n,)
        self._parts = [
            _LatestText(path, leaf) if path and _is_text(leaf) else _BoxStack(path, leaf, k, axis, zeros, batch)
            for path, leaf in leaves(space)
        ]
        self.space = assemble_space(space, [part.space for part in self._parts])

    def reset(self, frames: Any, rows: np.ndarray | None = None) -> None:
        """Start new stacks that hold padding and then `frames`."""
        for part in self._parts:
            part.reset(pick(frames, part.path), rows)

    def push(self, frames: Any, rows: np.ndarray | None = None) -> None:
        """Drop the oldest frame and add `frames` as the newest."""
        for part in self._parts:
            part.push(pick(frames, part.path), rows)

    def stacked(self) -> Any:
        """Return a fresh copy of the stack, or of the whole batch of stacks."""
        return assemble(self.space, [part.stacked() for part in self._parts])

    def load(self, stacks: Any) -> None:
        """Go on from `stacks`, which `stacked` returned."""
        for part in self._parts:
            part.load(pick(stacks, part.path))

    def peek(self, row: int, frame: Any) -> Any:
        """Return the stack that env `row` would have after its single `frame`, and change nothing."""
        return assemble(self.space, [part.peek(row, pick(frame, part.path)) for part in self._parts])


class _LatestText:
    """A text part, which is not stacked: one text, or a tuple of them for a batch."""

    def __init__(self, path: Path, leaf: Space[Any]) -> None:
        self.path, self.space = path, leaf
        self._texts: Any = None

    def push(self, texts: Any, rows: np.ndarray | None = None) -> None:
        if rows is not None and self._texts is not None:
            texts = tuple(new if chosen else old for new, old, chosen in zip(texts, self._texts, rows, strict=True))
        self._texts = texts

    reset = load = push

    def stacked(self) -> Any:
        return self._texts

    def peek(self, row: int, text: str) -> str:
        return text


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
        self._name = name
        self.path, self._zeros, self._batch, self._shape, self._time = path, zeros, batch, shape, time
        self._frames = np.zeros((*batch, *low.shape), low.dtype)

        before_time = (slice(None),) * (len(batch) + time)
        self._newest: tuple[slice | int, ...] = (*before_time, -1)
        self._older, self._newer = (*before_time, slice(None, -1)), (*before_time, slice(1, None))

    def reset(self, frames: Any, rows: np.ndarray | None) -> None:
        chosen: Any = ... if rows is None else rows
        first = self._checked(frames, self._batch)[chosen]
        stacks = self._frames[chosen]
        stacks[self._older] = 0 if self._zeros else np.expand_dims(first, len(self._batch) + self._time)
        stacks[self._newest] = first
        if rows is not None:  # A mask gave a copy.
            self._frames[rows] = stacks

    def push(self, frames: Any, rows: np.ndarray | None) -> None:
        newest = self._checked(frames, self._batch)
        if rows is None:
            self._shift(self._frames, newest)
        else:
            self._frames[rows] = self._shift(self._frames[rows], newest[rows])

    def stacked(self) -> np.ndarray:
        return self._frames.reshape(self._batch + self.space.shape).copy()

    def load(self, stacks: np.ndarray) -> None:
        self._frames[...] = np.reshape(stacks, self._frames.shape)

    def peek(self, row: int, frame: Any) -> np.ndarray:
        stack = self._shift(self._frames[[row]], self._checked(frame, ())[None])
        return stack.reshape(self.space.shape)

    def _shift(self, stacks: np.ndarray, newest: np.ndarray) -> np.ndarray:
        stacks[self._older] = stacks[self._newer]
        stacks[self._newest] = newest
        return stacks

    def _checked(self, frames: Any, batch: tuple[int, ...]) -> np.ndarray:
        """Refuse what assignment would silently broadcast, round or wrap around."""
        array, dtype = np.asarray(frames), self._frames.dtype
        if array.shape != (shape := batch + self._shape):
            raise ValueError(f"The env's {self._name} has shape {array.shape}, but its space says {shape}.")
        return array if dtype.kind == "f" else cast(array, dtype, f"The env's {self._name}")


def _is_text(leaf: Space[Any]) -> bool:
    return leaf.dtype is not None and leaf.dtype.kind == "U"
