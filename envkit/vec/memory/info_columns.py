"""Infos in shared memory, so that the caller batches them with a few array operations, whatever the number of envs.

An info's *layout* is its keys and the types of its values. Each row holds the layout as JSON and then the values as a
C struct, and `ids` holds a hash of the layout. So rows describe themselves, and a layout may change at any step.
An info with no such layout (text, lists, objects) is pickled into its row. One too large for that is kept as an object.
"""

from __future__ import annotations

import functools
import hashlib
import json
import math
import pickle
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from envkit.errors import EnvError
from envkit.vec.memory.infos import NUMBERS, batch_infos
from envkit.vec.memory.observations import Allocate
from envkit.vec.serialization import Packed, pack, unpack

ROW_BYTES = 1984
EMPTY, OBJECT, PICKLED = 0, -(2**12), -(2**13)  # Ids with a meaning of their own. A layout's is positive.
USED_BYTES = 2**12 - 1  # The bits of an id that count its row's bytes.
_TYPES: dict[str, Any] = {f"{kind.__module__}.{kind.__name__}": kind for kind in (*NUMBERS, np.bool_)}
_NAMES = {kind: name for name, kind in _TYPES.items()}
_STRUCT_CODES = {np.dtype(code).str: code for code in "?bBhHiIqQefd"}
_BOOL_OBJECTS = np.empty(2, object)
_BOOL_OBJECTS[0], _BOOL_OBJECTS[1] = np.False_, np.True_
_NESTED: Any = object()
_Writer = tuple[int, bytes, Callable[..., None]]  # A layout's id, its header, and its struct's `pack_into`.


class _Field(NamedTuple):
    """One number or array of a layout: its type, and its value in every row."""

    kind: type
    column: np.ndarray


class _Key(NamedTuple):
    """How to batch one key: the layouts that have it, and their columns and common dtype, or the keys nested in it."""

    name: str
    mask_name: str
    layouts: tuple[int, ...]
    columns: list[np.ndarray]
    nested: list[_Key] | None
    dtype: Any


class InfoColumns:
    """One info for each row.

    Attributes:
        ids: Each row's layout.
        table: Each row's bytes.
        objects: The infos of the rows whose id is `OBJECT`.
    """

    def __init__(self, n: int, allocate: Allocate, rows_per_env: int) -> None:
        self.ids = allocate((n,), np.int64)
        self.table = allocate((n, ROW_BYTES), np.uint8)
        self.objects: dict[int, Packed] = {}
        self._rows_per_env, self._most = rows_per_env, 256 + 2 * n  # The size at which each cache is emptied.
        self._ids, self._bytes = self.ids.data, self.table.reshape(-1).data
        self._seen: set[int] = set()
        self._writers: dict[tuple[Any, ...], _Writer | None] = {}
        self._readers: dict[int, tuple[Callable[..., tuple[Any, ...]], Any]] = {}
        self._plans: dict[tuple[int, ...], list[_Key] | None] = {}
        self._everyone, self._all_empty = np.ones(len(self.ids), np.bool_), bytes(self.ids.nbytes)

    def write(self, row: int, info: dict[str, Any], name: str = "The info") -> None:
        """Store a copy of one info."""
        if not isinstance(info, dict) or not info:
            if info:
                raise TypeError(f"The info must be a dict, but it is {info!r:.80}.")
            self._ids[row] = EMPTY
            return
        values: Any = info.values()
        writer = self._writers.get(layout := (*info, *map(type, values)), False)
        if type(writer) is not tuple:
            if writer is False:
                writer = self._new_writer(layout)
            if (
                writer is _NESTED
                and (writer := self._writers.get(layout := _flatten(info, values := []), False)) is False
            ):
                writer = self._new_writer(layout)
        if writer:
            self._ids[row], header, pack_into = writer
            try:
                pack_into(self._bytes, row * ROW_BYTES, header, *values)
                return
            except struct.error:  # An int that needs more than 64 bits.
                pass
        packed = pack(info, name)
        if len(data := pickle.dumps(packed, pickle.HIGHEST_PROTOCOL)) <= ROW_BYTES:
            self._ids[row], self._bytes[row * ROW_BYTES : row * ROW_BYTES + len(data)] = PICKLED | len(data), data
        else:
            self._ids[row], self.objects[row] = OBJECT, packed

    def batch(self, rows: np.ndarray | None = None, only: np.ndarray | None = None) -> dict[str, Any]:
        """The infos of `rows`, by default all, in Gymnasium's layout. `only` masks those to include."""
        if rows is None and self._ids.tobytes() == self._all_empty:
            return {}
        ids = self.ids if rows is None else self.ids[rows]
        if only is not None:
            ids = ids * only
        if self._all_empty.startswith(raw := ids.tobytes()):
            return {}
        alike = raw == raw[:8] * len(ids)
        layouts = (ids.item(0),) if alike else tuple(dict.fromkeys(ids.tolist()))
        if layouts not in self._plans and min(layouts) >= EMPTY and len(layouts) <= 3 + len(ids) // 32:
            firsts = [(ids == layout).argmax() for layout in layouts]
            self._plan(layouts, firsts if rows is None else rows[firsts].tolist())
        if (plan := self._plans.get(layouts)) is not None:
            if alike:
                return _copy_columns(plan, rows, self._everyone if rows is None else self._everyone[: len(rows)])
            try:
                return _merge_columns(plan, {(layout,): ids == layout for layout in layouts if layout}, rows)
            except OverflowError:
                pass
        filled, places = ids.nonzero()[0].tolist(), range(len(ids)) if rows is None else rows.tolist()
        del ids  # A traceback from here must not keep the shared memory alive.
        return batch_infos(
            [(at, self._read(places[at], places[at] // self._rows_per_env)) for at in filled], len(places)
        )

    def batch_few(self, rows: np.ndarray | None, only: np.ndarray, places: list[int], few: list[int]) -> dict[str, Any]:
        """The same as `batch`, but quicker for a few rows that are alike. `only` marks `places`, the rows `few`."""
        layouts = tuple({self._ids[row] for row in few[:9]})
        if len(few) > 8 or len(layouts) > 1 or layouts[0] < EMPTY:
            return self.batch(rows, only)
        plan = self._plans[layouts] if layouts in self._plans else self._plan(layouts, few[:1])
        return self.batch(rows, only) if plan is None else _copy_rows(plan, list(zip(places, few, strict=True)), only)

    def values(self, key: str, n: int) -> tuple[Any, ...]:
        """What each of the first `n` rows holds under `key`, its only one."""
        layout = self._ids[0]
        if layout > EMPTY and (raw := self.ids[:n].tobytes()) == raw[:8] * n:
            (plan,) = self._plans.get((layout,)) or self._plan((layout,), [0])  # type: ignore[misc]
            if plan.columns and plan.columns[0].ndim > 1:
                return tuple(plan.columns[0][:n].copy())
        return tuple([self._read(row, row)[key] for row in range(n)])

    def _new_writer(self, layout: tuple[Any, ...]) -> _Writer | None:
        """None at a layout's first use: if an env's keys keep changing, pickling is quicker."""
        nested = dict in layout or np.ndarray in layout
        if len(self._seen) > self._most:
            self._seen.clear()
        if not nested and hash(layout) not in self._seen:
            self._seen.add(hash(layout))
            return None
        return self._keep(self._writers, layout, _NESTED if nested else _writer(layout))

    def _keep(self, cache: dict[Any, Any], key: Any, value: Any) -> Any:
        if len(cache) > self._most:
            cache.clear()
        cache[key] = value
        return value

    def _plan(self, layouts: tuple[int, ...], rows: Sequence[Any]) -> list[_Key] | None:
        """How to batch rows with these layouts, or None if they disagree, so that it must be done row by row.

        Each layout is read from its entry in `rows`, which is in the batch. In a pool, others may be half written.
        """
        fields = {layout: self._fields(row) for layout, row in zip(layouts, rows, strict=True) if layout != EMPTY}
        return self._keep(self._plans, layouts, _merge(fields))

    def _header(self, row: int) -> bytes:
        return self.table[row].tobytes().partition(b"\0")[0]

    def _fields(self, row: int) -> dict[str, Any]:
        """The `_Field`s of a row's layout, nested as its info is."""
        offset = len(header := self._header(row)) + 1

        def fields(description: Any) -> Any:
            nonlocal offset
            if isinstance(description, dict):
                return {key: fields(part) for key, part in description.items()}
            kind, dtype, shape = _parse(description)
            start, offset = offset, offset + dtype.itemsize * math.prod(shape)
            return _Field(kind, self.table[:, start:offset].view(dtype).reshape(len(self.table), *shape))

        return fields(json.loads(header))

    def _read(self, row: int, index: int) -> dict[str, Any]:
        """One row's info, as env `index` returned it."""
        layout, start = self._ids[row], row * ROW_BYTES
        if layout < EMPTY:
            data = self._bytes[start : start + (layout & USED_BYTES)].tobytes()
            return unpack_from(index, self.objects[row] if layout == OBJECT else pickle.loads(data))
        if (reader := self._readers.get(layout)) is None:
            description = json.loads(header := self._header(row))
            unpacker = struct.Struct(f"={len(header) + 1}x" + "".join(_struct_codes(description)))
            reader = self._keep(self._readers, layout, (unpacker.unpack_from, description))
        return _rebuild(reader[1], iter(reader[0](self._bytes, start)))


def unpack_from(index: int, packed: Packed) -> Any:
    """A value from env `index`. If it cannot be loaded here, the `EnvError` names that env."""
    try:
        return unpack(packed)
    except Exception as error:
        raise EnvError(f"Env {index} returned a value that cannot be unpickled: {error!r}", index) from error


def _writer(layout: tuple[Any, ...]) -> _Writer | None:
    """None if an info with these keys and kinds has no columns."""
    try:
        description = _describe(layout)
    except KeyError:
        return None
    header = json.dumps(description, separators=(",", ":")).encode() + b"\0"
    packer = struct.Struct(f"={len(header)}s" + "".join(_struct_codes(description)))
    if packer.size > ROW_BYTES:
        return None
    digest = int.from_bytes(hashlib.blake2b(header, digest_size=8).digest(), "little")
    return digest >> 13 << 12 | packer.size, header, packer.pack_into


def _flatten(info: dict[str, Any], values: list[Any]) -> tuple[Any, ...]:
    """Append the numbers and arrays of a nested info to `values`, and return its keys and then its kinds."""
    kinds: list[Any] = []
    for value in info.values():
        kind = type(value)
        if kind is dict:
            kinds.append(_flatten(value, values))
        elif kind is not np.ndarray:
            kinds.append(kind)
            values.append(value)
        elif value.nbytes <= ROW_BYTES and value.dtype.kind in "biufc":
            kinds.append((np.ndarray, value.dtype, value.shape))
            values.append(value.tobytes())
        else:
            kinds.append(None)
    return (*info, *kinds)


def _describe(kind: Any) -> Any:
    """What `_flatten` returned, as data for JSON. Raises KeyError for what has no column."""
    if type(kind) is not tuple:
        return _NAMES[kind]
    if len(kind) % 2:
        return kind[1].str, kind[2]
    keys, kinds = kind[: len(kind) // 2], kind[len(kind) // 2 :]
    if "final_obs" in keys or not all(type(key) is str for key in keys):
        raise KeyError
    return dict(zip(keys, map(_describe, kinds), strict=True))


def _rebuild(description: dict[str, Any], values: Iterator[Any]) -> dict[str, Any]:
    """The inverse of `_flatten`."""
    info = {}
    for key, part in description.items():
        if type(part) is str:
            info[key] = _TYPES[part](next(values))
        elif type(part) is dict:
            info[key] = _rebuild(part, values)
        else:
            info[key] = np.frombuffer(next(values), part[0]).reshape(part[1]).copy()
    return info


def _parse(description: Any) -> tuple[type, np.dtype[Any], Sequence[int]]:
    if isinstance(description, str):
        return _TYPES[description], np.dtype(_TYPES[description]), ()
    return np.ndarray, np.dtype(description[0]), description[1]


def _struct_codes(description: Any) -> Iterator[str]:
    if isinstance(description, dict):
        for part in description.values():
            yield from _struct_codes(part)
    else:
        kind, dtype, shape = _parse(description)
        yield f"{dtype.itemsize * math.prod(shape)}s" if kind is np.ndarray else _STRUCT_CODES[dtype.str]


def _merge(layouts: dict[int, dict[str, Any]]) -> list[_Key] | None:
    keys = dict.fromkeys(key for fields in layouts.values() for key in fields)
    plan = []
    for key in keys:
        parts = {layout: fields[key] for layout, fields in layouts.items() if key in fields}
        shapes = {None if isinstance(part, dict) else part.column.shape for part in parts.values()}
        if len(shapes) > 1 or f"_{key}" in keys:
            return None
        if None not in shapes:
            columns = [part.column for part in parts.values()]
            dtype = object if all(part.kind is np.bool_ for part in parts.values()) else np.result_type(*columns)
            plan.append(_Key(key, f"_{key}", tuple(parts), columns, None, dtype))
        elif (nested := _merge(parts)) is not None:
            plan.append(_Key(key, f"_{key}", tuple(parts), [], nested, None))
        else:
            return None
    return plan


def _copy_columns(plan: list[_Key], rows: np.ndarray | None, mask: np.ndarray) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    for name, mask_name, _, columns, nested, dtype in plan:
        if nested is not None:
            infos[name] = _copy_columns(nested, rows, mask)
        else:
            batch = columns[0].copy() if rows is None else columns[0][rows]
            infos[name] = _BOOL_OBJECTS[batch.view(np.uint8)] if dtype is object else batch
        infos[mask_name] = mask.copy()
    return infos


def _copy_rows(plan: list[_Key], pairs: list[tuple[int, int]], mask: np.ndarray) -> dict[str, Any]:
    infos: dict[str, Any] = {}
    for name, mask_name, _, columns, nested, dtype in plan:
        if nested is not None:
            infos[name] = _copy_rows(nested, pairs, mask)
        else:
            column = columns[0]
            shape = len(mask) if column.ndim == 1 else (len(mask), *column.shape[1:])
            infos[name] = batch = (np.empty if dtype is object else np.zeros)(shape, dtype)
            for place, row in pairs:
                batch[place] = column[row]
        infos[mask_name] = mask.copy()
    return infos


def _merge_columns(plan: list[_Key], masks: dict[Any, np.ndarray], rows: np.ndarray | None) -> dict[str, Any]:
    """`masks` says which rows have each layout. It gains the unions that keys need.

    Raises:
        OverflowError: An integer shares its key with floats, which cannot hold it.
    """
    infos: dict[str, Any] = {}
    for name, mask_name, layouts, columns, nested, dtype in plan:
        if layouts not in masks:
            masks[layouts] = functools.reduce(np.logical_or, [masks[layout,] for layout in layouts])
        present = masks[layouts]
        if nested is not None:
            infos[name] = _merge_columns(nested, masks, rows)
        else:
            shape = (len(present), *columns[0].shape[1:])
            infos[name] = batch = (np.empty if dtype is object else np.zeros)(shape, dtype)
            for layout, column in zip(layouts, columns, strict=True):
                chosen = masks[layout,]
                values = column[chosen if rows is None else rows[chosen]]
                batch[chosen] = _BOOL_OBJECTS[values.view(np.uint8)] if dtype is object else values
                if values.dtype != dtype and values.dtype.kind in "iu" and batch[chosen].tolist() != values.tolist():
                    raise OverflowError
        infos[mask_name] = present.copy()
    return infos
