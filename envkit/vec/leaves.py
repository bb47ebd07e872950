"""Checks that a value has the nesting, shapes and dtypes of its space, leaf by leaf."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.common.nested import describe, leaves

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def is_array(space: spaces.Space[Any]) -> bool:
    """Whether values have one shape and dtype. The others (Text, Graph, ...) travel as pickles."""
    return isinstance(space, _ARRAY_SPACES)


def named_leaves(space: spaces.Space[Any], name: str) -> list[tuple[str, Any]]:
    """Each leaf space in order, with its name for error messages."""
    return [(describe(name, path), leaf) for path, leaf in leaves(space)]


def split(space: spaces.Space[Any], value: Any, name: str) -> list[Any]:
    """The leaves of one value or of a batch. Raises ValueError if its nesting is not the space's."""
    if isinstance(space, spaces.Dict):
        if not isinstance(value, Mapping) or any(key not in value for key in space.spaces):
            found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
            raise ValueError(f"{name} must be a dict with the keys {list(space.spaces)}, but it {found}.")
        return [leaf for key, part in space.spaces.items() for leaf in split(part, value[key], f"{name}[{key!r}]")]
    if isinstance(space, spaces.Tuple):
        if not isinstance(value, tuple | list | np.ndarray) or len(value) != len(space.spaces):
            raise ValueError(f"{name} must be a tuple with one entry for each part of {space}.")
        return [leaf for key, part in enumerate(space.spaces) for leaf in split(part, value[key], f"{name}[{key}]")]
    return [value]


def numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """`value` as a numeric array of exactly this shape. Nothing is broadcast."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array of shape {shape}, but it is not an array: {error}") from None
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, but it has the shape {array.shape}.")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, but it is {value!r:.80}.")
    return array


def cast(array: np.ndarray, dtype: np.dtype[Any], name: str) -> np.ndarray:
    """`array` in `dtype`. Floats may be rounded; any other change of a value raises ValueError."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        changed = np.isinf(result) != np.isinf(array) if dtype.kind == "f" else result != array
    if changed.any():
        raise ValueError(f"{name} holds {array[changed].flat[0]}, which the space's dtype, {dtype}, cannot hold.")
    return result
