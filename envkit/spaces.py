"""Spaces and their values, leaf by leaf: a leaf is a part that is neither a Dict nor a Tuple."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

Path = tuple[Any, ...]
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_NOT_IN_NUMPY = ("torch.bfloat", "torch.float8")


# From a class of space to what holds its values, or None for a leaf. `isinstance` is slow on these abstract classes.
_container: Callable[[type], type | None] = functools.lru_cache(
    lambda kind: dict if issubclass(kind, spaces.Dict) else tuple if issubclass(kind, spaces.Tuple) else None
)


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


def assemble(space: Any, parts: Iterable[Any]) -> Any:
    """Nest `parts`, given in the order of `leaves(space)`, in dicts and tuples as `space` is nested."""
    remaining, container = iter(parts), _container(type(space))
    if container is None:
        return next(remaining)
    inner = space.spaces.values() if container is dict else space.spaces
    values = [assemble(part, remaining) if _container(type(part)) else next(remaining) for part in inner]
    return dict(zip(space.spaces, values, strict=True)) if container is dict else tuple(values)


def assembler(space: Any) -> Callable[[Sequence[Any]], Any]:
    """`assemble` for one space. It is quicker if the space is a leaf, or a Dict of leaves."""
    if _container(type(space)) is None:
        return operator.itemgetter(0)
    if _container(type(space)) is dict and not any(_container(type(part)) for part in space.spaces.values()):
        keys = tuple(space.spaces)
        return lambda parts: dict(zip(keys, parts))  # noqa: B905 (it costs time)
    return functools.partial(assemble, space)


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


def split(space: Any, value: Any, name: str) -> list[Any]:
    """The leaves of one value or of a batch. Raises ValueError if its nesting is not the space's."""
    container = _container(type(space))
    if container is None:
        return [value]
    if container is tuple:
        if not isinstance(value, (tuple, list, np.ndarray)) or len(value) != len(space.spaces):
            raise ValueError(f"{name} must be a tuple with one entry for each part of {space}.")
    elif not isinstance(value, (dict, Mapping)) or not all(map(value.__contains__, space.spaces)):
        found = f"has the keys {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
        raise ValueError(f"{name} must be a dict with the keys {list(space.spaces)}, but it {found}.")
    parts = []
    for key, part in space.spaces.items() if container is dict else enumerate(space.spaces):
        if _container(type(part)):
            parts += split(part, value[key], f"{name}[{key!r}]")
        else:
            parts.append(value[key])
    return parts


def numbers(value: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """`value` as a numeric array of exactly this shape. Nothing is broadcast. bfloat16 and its like become float32."""
    try:
        if hasattr(value, "bfloat16") and str(value.dtype).startswith(_NOT_IN_NUMPY):
            value = value.float()
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{name} must be an array of shape {shape}, but it is not an array: {error}") from None
    if array.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, but it has the shape {array.shape}.")
    if array.dtype.kind not in "biuf":
        if array.dtype.kind == "V" and np.can_cast(array.dtype, np.float32):  # One of JAX's.
            return array.astype(np.float32)
        raise ValueError(f"{name} must hold real numbers, but it is {value!r:.80}, of dtype {array.dtype}.")
    return array


def any_true(flags: np.ndarray) -> bool:
    """`flags.any()` for an array of bools, but several times as fast."""
    return 1 in flags.tobytes()


def cast(array: np.ndarray, dtype: np.dtype[Any], name: str) -> np.ndarray:
    """`array` in `dtype`. Floats may be rounded; any other change of a value raises ValueError."""
    if array.dtype == dtype:
        return array
    result = _quiet_astype(array, dtype)
    if dtype.kind == "f" and not any_true(np.isinf(result)):
        return result
    changed = np.isinf(result) != np.isinf(array) if dtype.kind == "f" else result != array
    if any_true(changed):
        raise ValueError(f"{name} holds {array[changed].flat[0]}, which the space's dtype, {dtype}, cannot hold.")
    return result


_quiet_astype = np.errstate(all="ignore")(np.ndarray.astype)


def batch_of(space: Space[Any], values: Sequence[Any], name: str) -> Any:
    """Gymnasium's batch of these `values` of `space`, with a column for each leaf. Their dtypes are kept."""
    columns = zip(*(split(space, value, f"{name}[{i}]") for i, value in enumerate(values)), strict=True)
    parts = zip(named_leaves(space, name), columns, strict=True)
    return assemble(
        space, (numbers(col, (len(col), *leaf.shape), at) if is_array(leaf) else col for (at, leaf), col in parts)
    )


def bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of a space that `is_array`."""
    if isinstance(leaf, spaces.Box):
        return leaf.low, leaf.high
    low = np.full(leaf.shape, getattr(leaf, "start", 0), leaf.dtype)
    counts = 2 if isinstance(leaf, spaces.MultiBinary) else leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return low, np.asarray(low + (counts - 1), leaf.dtype)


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
