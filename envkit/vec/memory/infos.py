"""Batching infos in Gymnasium's layout: an array under each key, and a mask under `_key`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

# The numbers that Gymnasium batches in an array of their own type. NumPy's bool is not among them.
NUMBERS: frozenset[type] = frozenset({int, float, bool, *(np.dtype(code).type for code in "bBhHiIlLqQefd")})
_Column = list[tuple[int, Any]]


def batch_infos(rows: Sequence[tuple[int, dict[str, Any]]], n: int) -> dict[str, Any]:
    """Batch `(row, info)` pairs as Gymnasium does, but with a dtype for each key that holds every env's value."""
    columns: dict[str, _Column] = {}
    for row, info in rows:
        for key, value in info.items():
            columns.setdefault(key, []).append((row, value))
    infos: dict[str, Any] = {}
    for key, column in columns.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in columns:
            key = f"env_{key}"  # It would be taken for the other key's mask.
        try:
            batch = None if key == "final_obs" else _typed(column, n)
        except OverflowError:
            batch = None
        infos[key] = _fill(np.empty(n, object), column) if batch is None else batch
        infos[f"_{key}"] = mask = np.zeros(n, bool)
        for row, _ in column:
            mask[row] = True
    return infos


def _typed(column: _Column, n: int) -> Any:
    """Dicts as a batch, and numbers or arrays in their common dtype. None if that would change one of them."""
    kinds = {type(value) for _, value in column}
    if len(kinds) == 1 and kinds <= NUMBERS:
        return _fill(np.zeros(n, type(column[0][1])), column)
    if all(issubclass(kind, dict) for kind in kinds):
        return batch_infos(column, n)
    if kinds == {np.bool_} or not all(issubclass(kind, (np.number, np.bool_, np.ndarray)) for kind in kinds - NUMBERS):
        return None
    arrays = [np.asarray(value) for _, value in column]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1 or (len(dtypes) > 1 and any(d.kind not in "biufc" for d in dtypes)):
        return None
    dtype = arrays[0].dtype if len(dtypes) == 1 else np.result_type(*dtypes)  # That alone would change a byte order.
    result = _fill(np.zeros((n, *arrays[0].shape), dtype), column)
    for (row, _), array in zip(column, arrays, strict=True):
        if array.dtype.kind in "iu" and result.dtype.kind not in "iu" and result[row].tolist() != array.tolist():
            return None
    return result


def _fill(array: np.ndarray, column: _Column) -> np.ndarray:
    for row, value in column:
        array[row] = value
    return array
