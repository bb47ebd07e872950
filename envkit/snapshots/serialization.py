"""Pickling the states of a stack without the silent losses of a plain pickle.

These are stored as references, and found again in the env that is restored: its layers, spaces and simulator, and
the classes and functions that cannot be imported. So a snapshot holds no code, and `isinstance` and `is` go on
working on a script's own classes. Arrays that share memory go on sharing it.
"""

from __future__ import annotations

import copy
import io
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from envkit.errors import SnapshotError
from envkit.snapshots import inspection, migration, randomness
from envkit.snapshots.savers import Saver

_PROTOCOL = 4
# Their custom pickling leaves out only what they can work out again.
_TRUSTED = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "pandas", "torch", "jax", "networkx"}) - {"__main__"}
_GLOBAL_GENERATORS = (np.random, random, np.random.rand.__self__, random.random.__self__)  # type: ignore[attr-defined]


def dump(states: list[dict[str, Any]], savers: list[Saver]) -> bytes:
    """Pickle each layer's state, or say which attribute of which layer stands in the way."""
    try:
        first = _Pickler(savers)
        data = first.dumps(states)
        shared = {root for root, arrays in first.arrays.items() if len(arrays) > 1}
        return _Pickler(savers, shared).dumps(states) if shared else data
    except Exception as error:
        place, cause = _culprit(states, savers) or ("the env", error)
        raise SnapshotError(
            f"Cannot save {place} exactly: {str(cause).rstrip('.')}. If it has no bearing on results, name it in the "
            "class's envkit_ignores. Otherwise define envkit_snapshot and envkit_restore."
        ) from error


def load(data: bytes, savers: list[Saver]) -> list[dict[str, Any]]:
    """A fresh copy of each layer's state, whose references lead into the stack of `savers`."""
    try:
        return _Unpickler(data, savers).load()
    except SnapshotError:
        raise
    except Exception as error:
        raise SnapshotError(
            f"The snapshot is damaged, or needs code that is not installed here ({type(error).__name__}: {error})."
        ) from error


def _culprit(states: list[dict[str, Any]], savers: list[Saver]) -> tuple[str, Exception] | None:
    for saver, state in zip(reversed(savers), reversed(states), strict=True):
        for name, value in {**state["attributes"], **state["state"], "envkit_snapshot()": state["own"]}.items():
            try:
                _Pickler(savers).dumps(value)
            except Exception as error:
                return f"{saver.name}.{name}", error
    return None


class _Builder:
    """Stands for one of `_Unpickler`'s methods, so that the format names no function of envkit's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        """Never called. `pickle` insists on a callable."""


class _Pickler(pickle.Pickler):
    def __init__(self, savers: list[Saver], shared: set[int] | None = None) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._savers, self._shared = savers, shared or set()
        # The innermost layer that has an object names it.
        self._anchors = {
            id(anchor): ("anchor", depth, name)
            for depth, saver in enumerate(savers)
            for name, anchor in saver.anchors().items()
        }
        self.arrays: dict[int, list[np.ndarray]] = {}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> tuple[Any, ...] | None:
        if type(obj) is _Builder:
            return ("builder", obj.name)
        return self._anchors.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if any(obj is generator for generator in _GLOBAL_GENERATORS):
            raise TypeError("it is the random generator of the whole process, not the env's own np_random")
        if type(obj) is np.ndarray:
            return self._reduce_array(obj)
        if isinstance(obj, type):
            if inspection.is_local(obj) and obj.__module__ != "builtins":
                return _Builder("class"), (inspection.module_of(obj), obj.__qualname__)
        elif isinstance(obj, FunctionType):
            return _reduce_function(obj)
        elif isinstance(obj, CellType):
            with suppress(ValueError):  # The cell is empty.
                return _Builder("cell"), (), (obj.cell_contents,), None, None, _Builder("fill")
            return _Builder("cell"), ()
        elif isinstance(obj, ModuleType):
            return _Builder("module"), (obj.__name__,)
        elif inspection.package(type(obj)) not in _TRUSTED:
            _refuse_lossy(obj)
        return NotImplemented

    def _reduce_array(self, array: np.ndarray) -> Any:
        root = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        if array.size == 0 or array.dtype.hasobject or not root.flags.forc:
            return NotImplemented
        if root.base is not None and not isinstance(root.base, bytes):
            for place, memory in self._memory:
                if 0 <= (offset := _address(array) - _address(memory)) < memory.nbytes:
                    return _Builder("view"), (place, array.shape, array.dtype, offset, array.strides)
        self.arrays.setdefault(id(root), []).append(array)
        if id(root) in self._shared and root is not array:
            return np.ndarray, (array.shape, array.dtype, root, _address(array) - _address(root), array.strides)
        return NotImplemented

    @cached_property
    def _memory(self) -> list[tuple[tuple[int, str], np.ndarray]]:
        return [((depth, name), a) for depth, saver in enumerate(self._savers) for name, a in saver.memory().items()]


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _reduce_function(function: FunctionType) -> Any:
    if inspection.package(function) not in _TRUSTED:
        randomness.refuse_in_function(function)
    if not inspection.is_local(function):
        return NotImplemented
    name = (inspection.module_of(function), function.__qualname__, inspection.fingerprint(function.__code__))
    values = (function.__closure__, function.__defaults__, function.__kwdefaults__)
    return _Builder("function"), (*name, *values), vars(function) or None


def _refuse_lossy(obj: Any) -> None:
    """Raise if `obj` would pickle without complaint and come back as something else."""
    kind: Any = type(obj)
    if any(inspection.package(base) == "Box2D" for base in kind.__mro__):
        raise TypeError("Box2D does not expose its contact and solver state, so a copy of its world would drift")
    if isinstance(obj, EzPickle):
        raise TypeError(f"{kind.__name__} pickles only its constructor's arguments, and would come back fresh")
    randomness.refuse_in_class(kind)
    methods = [getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")]
    custom = any(isinstance(m, FunctionType) and inspection.package(m) not in _TRUSTED for m in methods)
    if custom and hasattr(obj, "__dict__"):
        # A shallow copy goes through the same methods, and shares every attribute that they pass on.
        twin = vars(copy._reconstruct(obj, None, *obj.__reduce_ex__(_PROTOCOL)))  # type: ignore[attr-defined]
        for name, value in vars(obj).items():
            if not callable(value) and not (name in twin and _same(value, twin[name])):
                raise TypeError(f"pickling a {kind.__name__} loses its {name!r}")


def _same(first: Any, second: Any) -> bool:
    if first is second:
        return True
    with suppress(Exception):
        return pickle.dumps(first) == pickle.dumps(second) or bool(first == second)
    return False


class _Unpickler(migration.Unpickler):
    def __init__(self, data: bytes, savers: list[Saver]) -> None:
        super().__init__(io.BytesIO(data))
        self._savers = savers

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] == "anchor":
            return self._savers[pid[1]].anchors()[pid[2]]
        builders: dict[str, Callable[..., Any]] = {
            "class": self._class,
            "function": self._function,
            "view": self._view,
            "cell": CellType,
            "fill": lambda cell, contents: setattr(cell, "cell_contents", *contents),
            "module": lambda name: __import__(name) and sys.modules[name],
        }
        return builders[pid[1]]

    def _class(self, module: str, qualname: str) -> type:
        for found in self._candidates(module, qualname):
            if isinstance(found, type) and found.__qualname__ == qualname and _may_be_from(found, module):
                return found
        raise SnapshotError(
            f"The snapshot holds a {qualname} from {module}, but this env knows no such class. Define it first."
        )

    def _function(self, module: str, qualname: str, digest: str, cells: Any, defaults: Any, keywords: Any) -> Any:
        for found in self._candidates(module, qualname):
            for code in inspection.codes(found.__code__) if isinstance(found, FunctionType) else ():
                if inspection.fingerprint(code) != digest or not _may_be_from(found, module):
                    continue
                if code is found.__code__ and not (cells or defaults or keywords):
                    return found
                function = FunctionType(code, found.__globals__, None, defaults, cells)
                function.__kwdefaults__, function.__qualname__ = keywords, qualname
                return function
        raise SnapshotError(
            f"The snapshot holds the function {qualname} from {module}, but this env has none with the same code. "
            "Build the env with the same function, under the same version of Python."
        )

    def _view(self, place: tuple[int, str], shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
        return np.ndarray(shape, dtype, self._savers[place[0]].memory()[place[1]], offset, strides)

    def _candidates(self, module: str, qualname: str) -> Iterator[Any]:
        # The env's own come first: in a worker, a script's classes are copies that no module holds.
        yield from inspection.reachable([saver.layer for saver in self._savers], module)
        yield from inspection.reachable([inspection.lookup(module, qualname.partition(".")[0])], module)


def _may_be_from(thing: Any, module: str) -> bool:
    return module in ("__main__", inspection.module_of(thing))
