"""Spaces and their values, leaf by leaf: a leaf is a part that is neither a Dict nor a Tuple."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Path = tuple[Any, ...]
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def leaves(space: Space[Any], path: Path = ()) -> Iterator[tuple[Path, Space[Any]]]:
    """Yield each part of `space` that is neither a Dict nor a Tuple, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def pick(value: Any, path: Path) -> Any:
    """Return the leaf of `value` at `path`."""
    for key in path:
        value = value[key]
    return value


def assemble(space: Space[Any], parts: Iterable[Any]) -> Any:
    """Nest `parts`, given in the order of `leaves(space)`, in dicts and tuples as `space` is nested."""
    remaining = iter(parts)
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, remaining) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, remaining) for part in space.spaces)
    return next(remaining)


def assemble_space(space: Space[Any], parts: Iterable[Space[Any]]) -> Space[Any]:
    """Return a space that is nested as `space` is, keys in the same order, with `parts` as its leaves."""
    remaining = iter(parts)
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, assemble_space(part, remaining)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([assemble_space(part, remaining) for part in space.spaces])
    return next(remaining)


def describe(name: str, path: Path) -> str:
    """Spell a leaf for an error message, such as `observation['arm'][0]`."""
    return name + "".join(f"[{key!r}]" for key in path)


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


def row(space: spaces.Space, batch: Any, index: int) -> Any:
    """Return entry `index` of `batch`, a batch of values from the single-env `space`."""
    return assemble(space, (detached(pick(batch, path)[index]) for path, _ in leaves(space)))


def copied(space: spaces.Space, value: Any) -> Any:
    """Copy a value of `space`, or a batch of them, giving each array its space's dtype."""
    return assemble(
        space,
        (
            pick(value, path) if leaf.shape is None else np.array(pick(value, path), leaf.dtype)
            for path, leaf in leaves(space)
        ),
    )


def detached(value: Any) -> Any:
    """`value`, sharing no memory with the batch that it came from."""
    if hasattr(value, "detach"):  # A torch tensor.
        value = value.detach().cpu().numpy()
    return value.copy() if isinstance(value, np.ndarray) else value
