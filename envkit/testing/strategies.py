"""Hypothesis strategies for spaces and their elements. Importing this module needs the `testing` extra."""

from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space, spaces

from envkit.extras import require
from envkit.spaces import assemble, leaves

if TYPE_CHECKING:
    from hypothesis import strategies as st
else:
    st = require("hypothesis.strategies", "testing")

__all__ = ["action_sequences", "boxes", "elements", "nested"]

# Larger arrays are drawn whole, because Hypothesis is slow to draw and shrink many entries.
_MOST_ENTRIES = 32
_UNBOUNDED = 1000.0


def elements(space: Space[Any]) -> st.SearchStrategy[Any]:
    """Values of any `space`, often at its bounds. They are finite: an unbounded side extends by 1,000."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return st.tuples(*(elements(leaf) for _, leaf in leaves(space))).map(partial(assemble, space))
    if isinstance(space, spaces.Discrete):
        return st.integers(int(space.start), int(space.start) + int(space.n) - 1).map(np.dtype(space.dtype).type)
    if isinstance(space, spaces.Box):
        return _box_elements(space)
    return st.integers(0, 2**31 - 1).map(partial(_sample, deepcopy(space)))


def action_sequences(space: Space[Any], min_size: int = 1, max_size: int = 12) -> st.SearchStrategy[list[Any]]:
    """Lists of `elements(space)`, with lengths from `min_size` to `max_size`."""
    return st.lists(elements(space), min_size=min_size, max_size=max_size)


def boxes(
    dtypes: tuple[Any, ...] = (np.float32, np.float64, np.uint8, np.int64), min_axes: int = 1, max_axes: int = 3
) -> st.SearchStrategy[spaces.Box]:
    """Small bounded Boxes, of one of `dtypes` and with `min_axes` to `max_axes` axes.

    Their bounds differ from entry to entry, and often exclude 0.
    """
    shapes = st.lists(st.integers(1, 3), min_size=min_axes, max_size=max_axes).map(tuple)
    return st.builds(_box, st.sampled_from(dtypes), shapes, st.integers(0, 2**31 - 1))


def nested(parts: st.SearchStrategy[Space[Any]]) -> st.SearchStrategy[Space[Any]]:
    """Spaces from `parts`, alone or nested in Dicts and Tuples. Dict keys are not always in sorted order."""

    def containers(inner: st.SearchStrategy[Space[Any]]) -> st.SearchStrategy[Space[Any]]:
        lists = st.lists(inner, min_size=1, max_size=3)
        return lists.map(lambda some: spaces.Dict(list(zip("bac", some, strict=False)))) | lists.map(spaces.Tuple)

    return st.recursive(parts, containers, max_leaves=3)


def _sample(space: Space[Any], seed: int) -> Any:
    space.seed(seed)
    return space.sample()


def _box(dtype: Any, shape: tuple[int, ...], seed: int) -> spaces.Box:
    random, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    low = random.uniform(0 if kind == "u" else -50, 50, shape)
    high = low + random.uniform(2, 50, shape)
    return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)


def _box_elements(box: spaces.Box) -> st.SearchStrategy[np.ndarray]:
    low, high = box.low.astype(np.float64), box.high.astype(np.float64)
    low = np.where(low > -1e15, low, np.minimum(high, 0) - _UNBOUNDED)
    high = np.where(high < 1e15, high, np.maximum(low, 0) + _UNBOUNDED)

    def at(shares: Any) -> np.ndarray:
        share = np.reshape(shares, box.shape)
        value = (1 - share) * low + share * high
        value = value if box.low.dtype.kind == "f" else np.rint(value)
        return np.array(np.clip(np.asarray(value).astype(box.dtype), box.low, box.high))

    ends = st.sampled_from([0.0, 1.0])
    if low.size <= _MOST_ENTRIES:
        return st.lists(ends | st.floats(0, 1), min_size=low.size, max_size=low.size).map(at)
    spread = st.integers(0, 2**31 - 1).map(lambda seed: np.random.default_rng(seed).random(low.size))
    return (ends.map(partial(np.full, low.size)) | spread).map(at)
