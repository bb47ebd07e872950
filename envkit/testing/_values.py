"""Comparing, and overwriting, the nested values that envs return."""

import dataclasses
import reprlib
from collections.abc import Collection
from numbers import Number
from typing import Any

import numpy as np

_MOST_SHOWN = 12


def difference(first: Any, second: Any, ignore: Collection[str] = (), where: str = "") -> str | None:
    """Say where two values first differ, or return None if they are the same bit for bit. NaN equals NaN.

    Dict keys in `ignore` are passed over with their `_key` masks, and so is the wall-clock `t` of an `episode` info.
    """
    if dataclasses.is_dataclass(first) and type(first) is type(second):
        first, second = ({f.name: getattr(one, f.name) for f in dataclasses.fields(first)} for one in (first, second))
    if isinstance(first, dict) and isinstance(second, dict):
        skipped = {*ignore, *(["t"] if where.endswith("['episode']") else [])}
        skipped |= {f"_{key}" for key in skipped}
        if lone := (first.keys() ^ second.keys()) - skipped:
            return f"{where} has the keys {sorted(lone, key=str)} in only one of them"
        pairs = [(key, first[key], second[key]) for key in first if key not in skipped]
    elif _is_sequence(first) and _is_sequence(second):
        if len(first) != len(second):
            return f"{where} has {len(first)} items in one and {len(second)} in the other"
        pairs = [(index, *both) for index, both in enumerate(zip(first, second, strict=True))]
    elif _same(first, second):
        return None
    else:
        if _are_alike(first, second) and first.size > _MOST_SHOWN:
            place = np.argwhere((first != second) & ((first == first) | (second == second)))[0].tolist()
            where, first, second = f"{where}{place}", first[tuple(place)], second[tuple(place)]
        return f"{where} is {brief(first)} in one and {brief(second)} in the other"
    found = (difference(one, other, ignore, f"{where}[{key!r}]") for key, one, other in pairs)
    return next((text for text in found if text is not None), None)


def brief(value: Any) -> str:
    """Spell a value in about a line."""
    if isinstance(value, np.ndarray):
        text = np.array2string(value, threshold=_MOST_SHOWN, edgeitems=2, floatmode="unique")
        return f"{' '.join(text.split())} ({value.dtype}, shape {value.shape})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    return reprlib.repr(value.item() if isinstance(value, np.generic) else value)


def scribble(value: Any) -> None:
    """Change every writable array and empty every dict in `value`, as a caller who owns them may."""
    if isinstance(value, dict):
        scribble(list(value.values()))
        value.clear()
    elif _is_sequence(value):
        for item in value:
            scribble(item)
    elif isinstance(value, np.ndarray) and value.flags.writeable and value.dtype.kind in "biuf":
        value[...] = value == 0


def overwrite(old: Any, new: Any) -> Any:
    """Return `new`'s values in `old`'s arrays and dicts wherever they fit, as an env that reuses them does."""
    if _are_alike(old, new):
        old[...] = new
        return old
    if isinstance(old, dict) and isinstance(new, dict):
        items = {key: overwrite(old.get(key), item) for key, item in new.items()}
        old.clear()
        old.update(items)
        return old
    if type(old) is tuple and type(new) is tuple and len(old) == len(new):
        return tuple(map(overwrite, old, new))
    return new


def _are_alike(first: Any, second: Any) -> bool:
    arrays = isinstance(first, np.ndarray) and isinstance(second, np.ndarray)
    return arrays and (first.shape, first.dtype) == (second.shape, second.dtype)


def _is_sequence(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim > 0
    return isinstance(value, list | tuple)


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        one, other = np.asarray(first), np.asarray(second)
        return one.dtype == other.dtype and np.array_equal(one, other, equal_nan=one.dtype.kind in "fc")
    if isinstance(first, Number) and isinstance(second, Number):
        return bool(first == second or (first != first and second != second))
    if type(first) is type(second) and type(first).__eq__ is object.__eq__:
        return True  # Such objects equal only themselves, so copies of them cannot be compared.
    return bool(np.all(np.asarray(first == second)))
