"""Infos on their way from single envs to Gymnasium's batched layout: `key` arrays with `_key` masks."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from envkit.vec.parcels import seal

# An info of plain numbers is a Record of ((keys, type codes), bytes). Any other is (None, a parcel).
Record = tuple[tuple[tuple[str, ...], str] | None, Any]

# Each number type's code. The first three are Python's own types; the others are NumPy's, and `struct`'s too.
_TYPES: dict[str, Any] = {"N": int, "F": float, "?": bool} | {code: np.dtype(code).type for code in "bBhHiIlLqQefd"}
_CODES = {kind: code for code, kind in _TYPES.items()}
_STORED = str.maketrans({"N": np.dtype(int).char, "F": "d"})


def checked(info: Any) -> dict[str, Any]:
    if not isinstance(info, dict):
        raise TypeError(f"The info must be a dict, but it is {info!r:.80}.")
    return info


def record(info: dict[str, Any]) -> Record:
    """A private copy of an info, in a form that is quick to send and to batch.

    Pickling NumPy scalars one by one would cost a fifth of a MuJoCo step, so numbers are packed as a C struct.
    """
    values = checked(info).values()
    packer = _packer(*info, *map(type, values))
    if packer is not None:
        try:
            return packer[0], packer[1](*values)
        except struct.error:  # An int that needs more than 64 bits.
            pass
    return None, seal(info, "The info")


def batch_records(records: Sequence[tuple[int, Record]], n: int) -> dict[str, Any]:
    """Batch `(row, record)` pairs, in row order, whose parcels are already open."""
    signature = records[0][1][0]
    if signature is not None and len(records) == n and all([entry[0] == signature for _, entry in records]):  # noqa: C419
        table = np.frombuffer(b"".join([entry[1] for _, entry in records]), _table_dtype(signature[1]))
        everyone = _all_true(n)
        infos: dict[str, Any] = {}
        for key, field in zip(signature[0], table.dtype.names or (), strict=False):
            infos[key], infos["_" + key] = table[field].copy(), everyone.copy()
        return infos
    return batch_infos([(row, _unpack(entry)) for row, entry in records], n)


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
            if kind in _CODES:
                return _fill(np.zeros(n, kind), column)
            if kind is dict:
                return batch_infos(column, n)
        if all(issubclass(kind, dict) for kind in kinds):
            return batch_infos(column, n)
        if kinds != {np.bool_} and all(kind in _CODES or issubclass(kind, _NUMPY) for kind in kinds):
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


def _unpack(entry: Record) -> dict[str, Any]:
    signature, payload = entry
    if signature is None:
        return payload
    keys, codes = signature
    values = struct.unpack(codes.translate(_STORED), payload)
    return {key: _TYPES[code](value) for key, code, value in zip(keys, codes, values, strict=True)}


@functools.lru_cache(maxsize=16)
def _all_true(n: int) -> np.ndarray:
    return np.ones(n, np.bool_)


@functools.lru_cache(maxsize=256)
def _packer(*keys_then_types: Any) -> tuple[tuple[tuple[str, ...], str], Any] | None:
    count = len(keys_then_types) // 2
    keys, kinds = keys_then_types[:count], keys_then_types[count:]
    if not all(type(key) is str for key in keys) or "final_obs" in keys or not all(kind in _CODES for kind in kinds):
        return None
    codes = "".join(_CODES[kind] for kind in kinds)
    return (keys, codes), struct.Struct(codes.translate(_STORED)).pack


@functools.lru_cache(maxsize=256)
def _table_dtype(codes: str) -> np.dtype[Any]:
    """The dtype with `struct`'s native layout, which aligns each field but does not pad the end."""
    stored = codes.translate(_STORED)
    offsets = [struct.calcsize(stored[: at + 1]) - struct.calcsize(code) for at, code in enumerate(stored)]
    names = [f"f{at}" for at in range(len(stored))]
    return np.dtype({"names": names, "formats": list(stored), "offsets": offsets, "itemsize": struct.calcsize(stored)})
