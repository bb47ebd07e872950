"""Copies of values that leave an env, taken at once so that the env cannot change them afterwards.

Every back end uses the same copies, so a value that cannot cross to another process fails on all of them alike.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from envkit.vec import pickling

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
_IMMUTABLE = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_SCALARS})


class Pickled(bytes):
    """A value that is not plain data, as its pickle."""


class _NotPlain(Exception):
    pass


def seal(value: Any, name: str) -> Any:
    """An independent copy of `value` that the standard `pickle` can always carry."""
    try:
        return _copy(value)
    except (_NotPlain, RecursionError):
        pass
    try:
        return Pickled(pickling.dumps(value))
    except Exception as error:
        raise TypeError(f"{name} cannot be pickled ({error}). Put only data in it.") from error


def unseal(parcel: Any) -> Any:
    """The value that `seal` was given."""
    return pickling.loads(parcel) if type(parcel) is Pickled else parcel


def is_plain(value: Any) -> bool:
    """Whether `value` is made only of numbers, text, arrays and containers, so that loading it imports nothing."""
    try:
        _copy(value)
    except (_NotPlain, RecursionError):
        return False
    return True


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict and _IMMUTABLE.issuperset(map(type, value)):
        return {key: item if type(item) in _IMMUTABLE else _copy(item) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([_copy(item) for item in value])
    raise _NotPlain
