"""Batching infos in Gymnasium's layout: an array under each key, and a mask under `_key`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

# The numbers that Gymnasium batches in an array of their own type. NumPy's bool is not among them.
NUMBERS: frozenset[type] = frozenset({int, float, bool, *(np.dtype(code).type for code in "bBhHiIlLqQefd")})


def batch_infos(rows: Sequence[tuple[int, dict[str, Any]]], n: int) -> dict[str, Any]:
    """Batch `(row, info)` pairs as Gymnasium does, but with a dtype for each key that holds every env's value."""
    columns: dict[str, list[tuple[int, Any]]] = {}
    for row, info in rows:
        for key, value in info.items():
            if key in columns:
                columns[key].append((row, value))
            else:
                columns[key] = [(row, value)]
    infos: dict[str, Any] = {}
    for key, column in columns.items():
        if isinstance(key, str) and key[:1] == "_" and key[1:] in columns:
            key = f"env_{key}"  # It would be taken for the other key's mask.
        infos[key] = objects(column, n) if key == "final_obs" else _batch_column(column, n)
        infos[f"_{key}"] = mask(column, n)
    return infos


def objects(column: Iterable[tuple[int, Any]], n: int) -> np.ndarray:
    """An object array with each value in its row, and None elsewhere."""
    return _fill(np.empty(n, object), column)


def mask(column: Iterable[tuple[int, Any]], n: int) -> np.ndarray:
    """True in the rows that have a value."""
    result = np.zeros(n, np.bool_)
    for row, _ in column:
        result[row] = True
    return result


def _batch_column(column: list[tuple[int, Any]], n: int) -> Any:
    kind = type(column[0][1])
    kinds = {kind} if len(column) == 1 else {type(value) for _, value in column}
    try:
        if len(kinds) == 1:
            if kind in NUMBERS:
                return _fill(np.zeros(n, kind), column)
            if kind is dict:
                return batch_infos(column, n)
        if all(issubclass(kind, dict) for kind in kinds):
            return batch_infos(column, n)
        if kinds != {np.bool_} and all(kind in NUMBERS or issubclass(kind, _NUMPY) for kind in kinds):
            return _promote(column, n)
    except OverflowError:
        pass
    return objects(column, n)


_NUMPY = (np.number, np.bool_, np.ndarray)


def _promote(column: list[tuple[int, Any]], n: int) -> np.ndarray:
    """Numbers or arrays in their common dtype, unless that would change one of them or their shapes differ."""
    arrays = [np.asarray(value) for _, value in column]
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1 or (len(dtypes) > 1 and any(d.kind not in "biufc" for d in dtypes)):
        return objects(column, n)
    result = _fill(np.zeros((n, *arrays[0].shape), np.result_type(*dtypes)), column)
    for (row, _), array in zip(column, arrays, strict=True):
        if array.dtype.kind in "iu" and result.dtype.kind not in "iu" and result[row].tolist() != array.tolist():
            return objects(column, n)
    return result


def _fill(array: np.ndarray, column: Iterable[tuple[int, Any]]) -> np.ndarray:
    for row, value in column:
        array[row] = value
    return array
