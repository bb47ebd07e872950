"""Taking one env's share out of a vector env's infos. What is returned shares no array with the batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from envkit.spaces import detached


def info_row(infos: Mapping[str, Any], index: int | np.integer[Any]) -> dict[str, Any]:
    """Return env `index`'s own info dict from infos in Gymnasium's layout."""
    return {
        key: info_row(values, index) if isinstance(values, Mapping) else detached(values[index])
        for key, values, mask in _columns(infos)
        if mask is None or mask[index]
    }


def info_rows(infos: Mapping[str, Any], n: int) -> list[dict[str, Any]]:
    """Return the info dicts of all `n` envs, with Python's numbers for NumPy's. Much faster than `n` `info_row`s."""
    rows: list[dict[str, Any]] = [{} for _ in range(n)]
    for key, values, mask in _columns(infos):
        if isinstance(values, Mapping):
            column = info_rows(values, n)
        elif isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biuf":
            column = values.tolist()
        else:
            column = [detached(value) for value in values]
        for info, value, present in zip(rows, column, [True] * n if mask is None else mask.tolist(), strict=True):
            if present:
                info[key] = value
    return rows


def _columns(infos: Mapping[str, Any]) -> Iterator[tuple[str, Any, np.ndarray | None]]:
    """Yield each key that has an entry per env, with its values and mask. ALE and EnvPool give no masks."""
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key[:1] == "_" and key[1:] in infos
        if not is_mask and (isinstance(values, (Mapping, list, tuple)) or getattr(values, "shape", ()) != ()):
            yield key, values, infos.get(f"_{key}")
