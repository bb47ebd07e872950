"""Dict and Tuple spaces, and their values, seen as a flat list of leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from gymnasium import Space, spaces

Path = tuple[Any, ...]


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
