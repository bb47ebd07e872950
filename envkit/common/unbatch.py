"""Taking one env's share out of a vector env's batches and infos. What is returned shares no array with the batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from envkit.common.nested import assemble, leaves, pick


def row(space: spaces.Space, batch: Any, index: int) -> Any:
    """Return entry `index` of `batch`, a batch of values from the single-env `space`."""
    return assemble(space, (_detached(pick(batch, path)[index]) for path, _ in leaves(space)))


def copied(space: spaces.Space, value: Any) -> Any:
    """Copy a value of `space`, or a batch of them, giving each array its space's dtype."""
    return assemble(
        space,
        (
            pick(value, path) if leaf.shape is None else np.array(pick(value, path), leaf.dtype)
            for path, leaf in leaves(space)
        ),
    )


def info_row(infos: Mapping[str, Any], index: int | np.integer[Any]) -> dict[str, Any]:
    """Return env `index`'s own info dict from infos in Gymnasium's layout."""
    return {
        key: info_row(values, index) if isinstance(values, Mapping) else _detached(values[index])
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
            column = [_detached(value) for value in values]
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


def _detached(value: Any) -> Any:
    if hasattr(value, "detach"):  # A torch tensor.
        value = value.detach().cpu().numpy()
    return value.copy() if isinstance(value, np.ndarray) else value
