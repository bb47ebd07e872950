"""Reading infos in Gymnasium's batched layout, where each `key` has a mask `_key`.

What is returned shares no array with the batch.
"""

from collections.abc import Mapping
from functools import lru_cache
from itertools import compress
from typing import Any, SupportsIndex

import numpy as np

from envkit.spaces import detached

NUMBERS = "biuf"
Keys = tuple[str, ...]


def info_row(infos: Mapping[str, Any], index: SupportsIndex, as_python: str = "", skip: Keys = ()) -> dict[str, Any]:
    """Return env `index`'s info, without the keys `skip`. Scalars of the dtype kinds `as_python` become Python's."""
    info = {}
    for name, key, mask in _columns(skip, *infos):
        if mask is None or infos[mask][index]:
            values = infos[key]
            if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in as_python:
                info[name] = values.item(index)
            elif isinstance(values, (dict, Mapping)):
                info[name] = info_row(values, index, as_python)
            elif _has_rows(values):
                info[name] = detached(values[index])
    return info


def info_rows(infos: Mapping[str, Any], n: int, skip: Keys = ()) -> list[dict[str, Any]]:
    """Return the info dicts of all `n` envs, with Python's numbers for NumPy's. Much faster than `n` `info_row`s."""
    everyone = range(n)
    rows: list[dict[str, Any]] = [{} for _ in everyone]
    for name, key, mask in _columns(skip, *infos):
        values = infos[key]
        if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in NUMBERS:
            column = values.tolist()
        elif isinstance(values, (dict, Mapping)):
            column = info_rows(values, n)
        elif _has_rows(values):
            column = [detached(value) for value in values]
        else:
            continue
        for index in everyone if mask is None else compress(everyone, infos[mask].tolist()):
            rows[index][name] = column[index]
    return rows


def _has_rows(values: Any) -> bool:
    return isinstance(values, (list, tuple)) or getattr(values, "shape", ()) != ()


@lru_cache(maxsize=256)
def _columns(skip: Keys, *keys: Any) -> tuple[tuple[Any, Any, str | None], ...]:
    """Tell columns from masks. For each column: the env's name for it, its key, and its mask's key.

    An env's keys may start with `_` too, so a key is a mask only if it belongs to a column. An env's `_x` is batched
    as `env__x` where it would collide with the mask of its `x`. ALE and EnvPool give no masks.
    """
    masks = set()
    for key in sorted(keys, key=lambda key: len(str(key))):
        if key not in masks:
            masks.add(f"_{key}")
    names = {f"env_{mask}": mask for mask in masks}
    columns = (key for key in keys if key not in masks and key not in skip)
    return tuple((names.get(key, key), key, f"_{key}" if f"_{key}" in keys else None) for key in columns)
