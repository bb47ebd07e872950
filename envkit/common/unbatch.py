"""Taking one env's share out of a vector env's batches and infos."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces


def row(space: spaces.Space, batch: Any, index: int) -> Any:
    """Return a copy of entry `index` of `batch`, a batch of values from the single-env `space`."""
    if isinstance(space, spaces.Dict):
        return {key: row(part, batch[key], index) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(row(part, column, index) for part, column in zip(space, batch, strict=True))
    value = batch[index]
    if hasattr(value, "detach"):  # A torch tensor.
        value = value.detach().cpu().numpy()
    return np.array(value) if isinstance(value, (np.ndarray, list)) else value


def info_row(infos: dict[str, Any], index: int) -> dict[str, Any]:
    """Return env `index`'s own info dict from infos in Gymnasium's layout.

    A key without a `_key` mask, as ALE and EnvPool give them, belongs to every env.
    """
    info = {}
    for key, values in infos.items():
        if isinstance(key, str) and key.startswith("_") and key[1:] in infos:
            continue
        mask = infos.get(f"_{key}")
        if mask is None or mask[index]:
            info[key] = info_row(values, index) if isinstance(values, dict) else values[index]
    return info
