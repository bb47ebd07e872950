"""Infos in shared memory, so that the caller batches them with a few array operations, whatever the number of envs.

An info's *layout* is its keys and then the kinds of its values: a number's type, `(ndarray, dtype, shape)`, or a
dict's own layout. Each row holds the layout as a pickle and then the values as a C struct, and `ids` holds a hash of
it. So rows describe themselves, and a layout may change at any step. An info with no such layout (text, lists,
objects) is pickled into its row. One too large for that is kept as an object.
"""

import contextlib
import hashlib
import io
import math
import pickle
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy import array, bool_, ndarray, zeros  # Python looks up `np.name` slowly.

from envkit.errors import EnvError
from envkit.vec.memory.infos import NUMBERS, batch_infos
from envkit.vec.memory.observations import Allocate
from envkit.vec.serialization import Packed, pack, unpack

ROW_BYTES = 1984
EMPTY, OBJECT, PICKLED = 0, -(2**12), -(2**13)  # Ids with a meaning of their own. A layout's is positive.
USED_BYTES = 2**12 - 1  # The bits of an id that count its row's bytes.
_CODES = {kind: code for kind in (*NUMBERS, bool_) for code in "?bBhHiIqQefd" if np.dtype(code) == kind}
_BOOL_OBJECTS = np.fromiter([np.False_, np.True_], object)  # Gymnasium batches NumPy's bools as objects.
_INT, _FLOAT = np.dtype(np.int64), np.dtype(np.float64)
_NESTED: Any = object()
_Layout = tuple[Any, ...]


class _Field(NamedTuple):
    """One key of a layout: the type of its value, and that value in every row or, for a dict, the fields in it."""

    key: str
    mask_key: str
    kind: Any
    column: Any


class InfoColumns:
    """One info for each row: its layout in `ids`, its bytes in `table`, or else the info in `objects`."""

    def __init__(self, n: int, allocate: Allocate, rows_per_env: int) -> None:
        self.ids = allocate((n,), np.int64)
        self.table = allocate((n, ROW_BYTES), np.uint8)
        self.objects: dict[int, Packed] = {}
        self._rows_per_env, self._most = rows_per_env, 256 + 2 * n  # The size at which each cache is emptied.
        self._ids, self._bytes = self.ids.data, self.table.reshape(-1).data
        self._seen: dict[int, bool] = {}
        self._writers: dict[_Layout, Any] = {}  # The id, the header and the struct's `pack_into`, if there is one.
        self._layouts: dict[int, list[_Field]] = {}
        self._everyone, self._all_empty = np.ones(len(self.ids), bool_), bytes(self.ids.nbytes)

    def write(self, row: int, info: dict[str, Any], name: str = "The info") -> None:
        """Store a copy of one info."""
        if not isinstance(info, dict) or not info:
            if info:
                raise TypeError(f"The info must be a dict, but it is {info!r:.80}.")
            self._ids[row] = EMPTY
            return
        values: Any = info.values()
        writer = self._writers.get(layout := (*info, *map(type, values))) or self._new_writer(layout)
        if writer is _NESTED:
            writer = self._writers.get(layout := _flatten(info, values := [])) or self._new_writer(layout)
        if writer is not PICKLED:
            self._ids[row], header, pack_into = writer
            try:
                return pack_into(self._bytes, row * ROW_BYTES, header, *values)
            except struct.error:  # An int that needs more than 64 bits.
                pass
        packed = pack(info, name)
        if len(data := pickle.dumps(packed, pickle.HIGHEST_PROTOCOL)) <= ROW_BYTES:
            self._ids[row], self._bytes[row * ROW_BYTES : row * ROW_BYTES + len(data)] = PICKLED | len(data), data
        else:
            self._ids[row], self.objects[row] = OBJECT, packed

    def batch(self, rows: ndarray | None = None, only: ndarray | None = None) -> dict[str, Any]:
        """The infos of `rows`, by default all, in Gymnasium's layout. `only` masks those to include."""
        ids = self.ids if rows is None else self.ids[rows]
        if self._all_empty.startswith(raw := (ids if only is None else (ids := ids * only)).tobytes()):
            return {}
        n, first = len(ids), 0 if rows is None else rows.item(0)
        if raw == raw[:8] * n and self._ids[first] > EMPTY:
            return _copy(self._fields(first), rows, self._everyone if rows is None else self._everyone[:n])
        if min(layouts := dict.fromkeys(ids.tolist())) >= EMPTY:
            if len(layouts) > 2 + n // 8 and (infos := self.batch_few(n, *_filled(ids, rows))):
                return infos
            infos = {}
            for layout in filter(None, layouts):
                (places,) = (mask := ids == layout).nonzero()
                source = places if rows is None else rows[places]
                if not _add(infos, self._fields(source.item(0)), mask, places, source):
                    break
            else:
                return infos
        pairs = zip(*_filled(ids, rows), strict=True)
        del ids  # A traceback from here must not keep the shared memory alive.
        return batch_infos([(place, self._read(row, row // self._rows_per_env)) for place, row in pairs], n)

    def batch_few(self, n: int, places: list[int], rows: list[int]) -> dict[str, Any] | None:
        """A batch with `rows` in these places. It is quicker for a few, but None unless they hold only like numbers."""
        infos: dict[str, Any] = {}
        for place, row in zip(places, rows):  # noqa: B905 (it costs time)
            if self._ids[row] and (self._ids[row] < EMPTY or not _add_numbers(infos, self._fields(row), n, place, row)):
                return None
        return infos

    def values(self, key: str, n: int) -> tuple[Any, ...]:
        """What each of the first `n` rows holds under `key`, its only one."""
        if self._ids[0] > EMPTY and (raw := self._ids[:n].tobytes()) == raw[:8] * n:
            (field,) = self._fields(0)
            if field.kind is array and field.column.ndim > 1:
                return tuple(field.column[:n].copy())
        return tuple([self._read(row, row)[key] for row in range(n)])

    def _new_writer(self, layout: _Layout) -> Any:
        """`PICKLED` if the layout has no columns, and at its first use: an env's keys may keep changing."""
        if dict in layout or ndarray in layout:
            return self._keep(self._writers, layout, _NESTED)
        if hash(layout) not in self._seen:
            self._keep(self._seen, hash(layout), True)
            return PICKLED
        with contextlib.suppress(KeyError):
            codes, header = _codes(layout), pickle.dumps(layout)
            if (packer := struct.Struct(f"={len(header)}s{codes}")).size <= ROW_BYTES:
                digest = int.from_bytes(hashlib.blake2b(header, digest_size=8).digest(), "little")
                return self._keep(self._writers, layout, (digest >> 13 << 12 | packer.size, header, packer.pack_into))
        return self._keep(self._writers, layout, PICKLED)

    def _keep(self, cache: dict[Any, Any], key: Any, value: Any) -> Any:
        if len(cache) > self._most:
            cache.clear()
        cache[key] = value
        return value

    def _fields(self, row: int) -> list[_Field]:
        """Those of a row's layout. The row must be in the batch: in a pool, others may be half written."""
        if (known := self._layouts.get(self._ids[row])) is not None:
            return known
        file = io.BytesIO(self.table[row].tobytes())

        def field(key: str, kind: Any) -> _Field:
            if type(kind) is tuple and not len(kind) % 2:
                return _Field(key, f"_{key}", dict, [field(*item) for item in _items(kind)])
            dtype, shape = kind[1:] if type(kind) is tuple else (np.dtype(kind), ())
            part = slice(file.tell(), file.seek(dtype.itemsize * math.prod(shape), io.SEEK_CUR))
            column = self.table[:, part].view(dtype.str).reshape(len(self.table), *shape)
            return _Field(key, f"_{key}", array if type(kind) is tuple else kind, column)

        return self._keep(self._layouts, self._ids[row], field("", pickle.load(file)).column)

    def _read(self, row: int, index: int) -> dict[str, Any]:
        """One row's info, as env `index` returned it."""
        if (layout := self._ids[row]) > EMPTY:
            return _row(self._fields(row), row)
        data = self._bytes[row * ROW_BYTES : row * ROW_BYTES + (layout & USED_BYTES)].tobytes()
        return unpack_from(index, self.objects[row] if layout == OBJECT else pickle.loads(data))


def unpack_from(index: int, packed: Packed) -> Any:
    """A value from env `index`. If it cannot be loaded here, the `EnvError` names that env."""
    try:
        return unpack(packed)
    except Exception as error:
        raise EnvError(f"Env {index} returned a value that cannot be unpickled: {error!r}", index) from error


def _flatten(info: dict[str, Any], values: list[Any]) -> _Layout:
    """Append the numbers and arrays of a nested info to `values`, and return its layout."""
    kinds: list[Any] = []
    for value in info.values():
        kind = type(value)
        if kind is dict:
            kinds.append(_flatten(value, values))
        elif kind is not ndarray:
            kinds.append(kind)
            values.append(value)
        elif value.nbytes <= ROW_BYTES and value.dtype.kind in "biufc":
            kinds.append((ndarray, value.dtype, value.shape))
            values.append(value.tobytes())
        else:
            kinds.append(None)
    return (*info, *kinds)


def _items(layout: _Layout) -> Iterable[tuple[Any, Any]]:
    return zip(layout, layout[len(layout) // 2 :], strict=False)


def _codes(kind: Any) -> str:
    """The struct codes of a kind. Raises KeyError if it has none, or keys for which `batch_infos` has rules."""
    if type(kind) is not tuple:
        return _CODES[kind]
    if len(kind) % 2:
        return f"{kind[1].itemsize * math.prod(kind[2])}s"
    if any(type(key) is not str or key[:1] == "_" or key == "final_obs" for key, _ in _items(kind)):
        raise KeyError
    return "".join(_codes(inner) for _, inner in _items(kind))


def _filled(ids: ndarray, rows: ndarray | None) -> tuple[list[int], list[int]]:
    """The places in a batch that have an info, and their rows."""
    (places,) = ids.nonzero()
    return places.tolist(), (places if rows is None else rows[places]).tolist()


def _row(fields: list[_Field], row: int) -> dict[str, Any]:
    return {key: _row(column, row) if kind is dict else kind(column[row]) for key, _, kind, column in fields}


def _copy(fields: list[_Field], rows: ndarray | None, mask: ndarray) -> dict[str, Any]:
    """The batch of rows that all have these fields."""
    infos: dict[str, Any] = {}
    for key, mask_key, kind, column in fields:
        batch: Any = _copy(column, rows, mask) if kind is dict else column.copy() if rows is None else column[rows]
        infos[key], infos[mask_key] = _BOOL_OBJECTS.take(batch) if kind is bool_ else batch, mask.copy()
    return infos


def _add_numbers(infos: dict[str, Any], fields: list[_Field], n: int, place: int, row: int) -> bool:
    batch: Any
    for key, mask_key, kind, column in fields:
        if kind is array or kind is bool_:
            return False
        if key not in infos:
            infos[key] = batch = {} if kind is dict else zeros(n, column.dtype)
            infos[mask_key] = zeros(n, bool)
        elif (type(batch := infos[key]) is dict) != (kind is dict) or (
            kind is not dict and batch.dtype != column.dtype
        ):
            return False
        if kind is not dict:
            batch[place] = column[row]
        elif not _add_numbers(batch, column, n, place, row):
            return False
        infos[mask_key][place] = True
    return True


def _add(infos: dict[str, Any], fields: list[_Field], mask: ndarray, places: Any, rows: Any) -> bool:
    """Add `rows` to a batch, in the `places` that `mask` marks. False if they disagree with what is there."""
    for key, mask_key, kind, column in fields:
        if kind is dict:
            if type(batch := infos.setdefault(key, {})) is not dict or not _add(batch, column, mask, places, rows):
                return False
        else:
            shape = len(mask), *column.shape[1:]
            dtype = _BOOL_OBJECTS.dtype if kind is bool_ else column.dtype
            if (batch := infos.get(key)) is None:
                batch = np.empty(shape, dtype) if kind is bool_ else zeros(shape, dtype)
            elif type(batch) is dict or batch.shape != shape:
                return False
            elif batch.dtype != dtype:  # The commonest mixture is floats, with integers that floats hold exactly.
                whole = column[rows] if dtype == _INT else batch
                if {batch.dtype, dtype} != {_INT, _FLOAT} or max(map(abs, whole.ravel().tolist()), default=0) > 2**53:
                    return False
                batch = batch.astype(_FLOAT, copy=False)
            batch[places] = _BOOL_OBJECTS.take(column[rows]) if kind is bool_ else column[rows]
            infos[key] = batch
        infos[mask_key] = infos[mask_key] | mask if mask_key in infos else mask.copy()
    return True
