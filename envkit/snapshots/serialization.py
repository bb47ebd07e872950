"""Pickling the states of a stack without the silent losses of a plain pickle.

These are stored as references, and found again in the env that is restored: its layers, spaces and simulator, and
the classes and functions that cannot be imported. So a snapshot holds no code, and `isinstance` and `is` go on
working on a script's own classes. `constants` does the same for a module's objects, and `memory` for shared memory.
"""

from __future__ import annotations

import copy
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from envkit.errors import SnapshotError
from envkit.seeding import named_generators
from envkit.snapshots import constants, displays, inspection, memory
from envkit.snapshots.references import Unpickler
from envkit.snapshots.savers import Saver

_PROTOCOL = 4

States = list[dict[str, Any]]
Refills = list[tuple[Any, Any]]


def dump(states: States, savers: list[Saver]) -> tuple[bytes, set[str]]:
    """Pickle each layer's state, or say which attribute of which layer stands in the way.

    Returns:
        The pickle, and the packages of the objects in it.
    """
    try:
        if savers[-1].isolated:  # The layers outside the isolation still draw from the caller's generators.
            _Pickler(savers, False).dumps([states[i] for i, saver in enumerate(savers) if not saver.isolated])
        data, held = _dumps((states, []), savers)
        kinds = dict.fromkeys([*(type(saver.layer) for saver in savers), *map(type, held.values())])
        roots = [*kinds, *(thing for thing in held.values() if isinstance(thing, (type, FunctionType)))]
        if table := constants.table(roots, held):
            data, _ = _dumps((states, table), savers)
    except Exception as error:
        place, cause = _culprit(states, savers, error)
        raise SnapshotError(
            f"Cannot save {place} exactly: {str(cause).rstrip('.')}. If it has no bearing on results, name it in the "
            "class's envkit_ignores. Otherwise define envkit_snapshot and envkit_restore."
        ) from error
    return data, set(map(inspection.package, kinds))


def load(data: bytes, savers: list[Saver]) -> tuple[States, Refills]:
    """A fresh copy of each layer's state, whose references lead into the stack of `savers`.

    Returns:
        The states, and the arguments of `constants.refill` for the module-level objects that have changed since.
    """
    try:
        loaded = Unpickler(data, savers).load()
        states, table = (loaded, []) if isinstance(loaded, list) else loaded  # Format 1 has no table.
        return _with_constants(states, table, savers) if table else (states, [])
    except SnapshotError:
        raise
    except Exception as error:
        raise SnapshotError(
            f"The snapshot is damaged, or needs code that is not installed here ({type(error).__name__}: {error})."
        ) from error


def _dumps(value: Any, savers: list[Saver], replaced: Mapping[int, Any] = {}) -> tuple[bytes, dict[int, Any]]:
    """The pickle, and every object in it by its id. A second pass is made only if some of them share memory."""
    first = _Pickler(savers, savers[-1].isolated, replaced)
    data = first.dumps(value)
    held = {id(thing): thing for _, thing in sorted(first.memo.copy().values(), key=lambda entry: entry[0])}
    sharing = memory.Sharing(held.values(), _fixed_memory(savers, held))
    if sharing.blocks:
        data = _Pickler(savers, savers[-1].isolated, replaced, sharing).dumps(value)
    return data, held


def _fixed_memory(savers: list[Saver], held: dict[int, Any]) -> Iterator[tuple[Any, np.ndarray]]:
    for depth, saver in enumerate(savers):
        yield from (((depth, name), array) for name, array in saver.memory().items())
    for struct in filter(_is_mujoco_struct, held.values()):
        yield from (((struct, name), array) for name, array in memory.arrays(struct).items())


def _is_mujoco_struct(thing: Any) -> bool:
    return type(thing).__name__ in ("MjModel", "MjData") and inspection.package(type(thing)) == "mujoco"


def _with_constants(states: States, table: list[Any], savers: list[Saver]) -> tuple[States, Refills]:
    """Copy `states` once more, with the objects that are in this process in place of the stored ones in `table`."""
    here = {root: constants.named_by(root) for root in {root for root, _, _ in table}}
    originals, changed = {}, []
    for root, key, stored in table:
        thing = here[root].get(key, stored)
        if thing is stored or type(thing) is not type(stored):
            continue
        if not _same(thing, stored, lambda value: _Pickler(savers, True).dumps(value)):
            if not constants.can_refill(key, thing, stored):
                continue
            changed.append((stored, constants.contents(stored)))
        originals[id(stored)] = thing
    data, _ = _dumps((states, changed), savers, {key: index for index, key in enumerate(originals)})
    return Unpickler(data, savers, list(originals.values())).load()


def _culprit(states: States, savers: list[Saver], error: Exception) -> tuple[str, Exception]:
    for saver, state in zip(reversed(savers), reversed(states), strict=True):
        for name, value in {**state["attributes"], **state["state"], "envkit_snapshot()": state["own"]}.items():
            pickler = _Pickler(savers, saver.isolated)
            try:
                pickler.dumps(value)
            except Exception as cause:
                return f"{saver.name}.{name}", cause
            if isinstance(error, memory.Unsupported) and id(error.member) in pickler.memo.copy():
                return f"{saver.name}.{name}", error
    return "the env", error


class _Builder:
    """Stands for one of `Unpickler`'s builders, so that the format names no function of envkit's."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        """Never called. `pickle` insists on a callable."""


class _Pickler(pickle.Pickler):
    """One pass over a value.

    Args:
        savers: The stack.
        isolated: Whether `np.random` and `random` are the env's own.
        replaced: The ids of objects that stand for one of the unpickler's `originals`, with its index.
        sharing: The memory that several arrays share.
    """

    def __init__(
        self,
        savers: list[Saver],
        isolated: bool,
        replaced: Mapping[int, int] = {},
        sharing: memory.Sharing | None = None,
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self._isolated, self._sharing = isolated, sharing
        # The innermost layer that has an object names it. The list keeps each id in use.
        self._anchored = [(depth, *anchor) for depth, saver in enumerate(savers) for anchor in saver.anchors().items()]
        self._anchors: dict[int, Any] = {id(anchor): ("anchor", depth, name) for depth, name, anchor in self._anchored}
        self._anchors |= replaced
        named = named_generators(saver.streams for saver in savers if saver.streams)
        self._generators = {id(generator): name for name, generator in named.items()}

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is _Builder:
            return ("builder", obj.name)
        return self._anchors.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._generators:
            if not self._isolated:
                raise TypeError("it is the random generator of the whole process. Build the env with envkit.make_env")
            return _Builder("generator"), (self._generators[id(obj)],)
        if isinstance(obj, np.ndarray) or memory.is_tensor(obj):
            return self._reduce_array(obj)
        if isinstance(obj, type):
            if inspection.is_local(obj) and obj.__module__ != "builtins":
                return _Builder("class"), (inspection.module_of(obj), obj.__qualname__)
            return NotImplemented
        if isinstance(obj, FunctionType):
            return _reduce_function(obj, self._isolated)
        if isinstance(obj, CellType):
            with suppress(ValueError):  # The cell is empty.
                return _Builder("cell"), (), (obj.cell_contents,), None, None, _Builder("fill")
            return _Builder("cell"), ()
        if isinstance(obj, ModuleType):
            return _Builder("module"), (obj.__name__,)
        if inspection.package(type(obj)) in inspection.TRUSTED:
            return NotImplemented
        if displays.is_surface(obj):
            return _Builder("surface"), (displays.save_surface(obj),)
        if _is_mujoco_struct(obj) and type(obj).__name__ == "MjData":  # Its pickle holds a model of its own.
            return _Builder("MjData"), (obj.model, pickle.dumps(obj, _PROTOCOL))
        if isinstance(obj, (gymnasium.Space, gymnasium.Env)) and not self._isolated:
            _ = obj.np_random
        _refuse_lossy(obj, self._isolated)
        return NotImplemented

    def _reduce_array(self, array: Any) -> Any:
        block = self._sharing and self._sharing.block_of(array)
        own = vars(array) if hasattr(array, "__dict__") and inspection.package(type(array)) != "numpy" else None
        if not block or (block.place is None and array is block.owner):
            if own and type(array).__reduce__ is np.ndarray.__reduce__:  # That would drop a subclass's attributes.
                return _Builder("subclass"), (array.view(np.ndarray), type(array), own)
            return NotImplemented
        if memory.is_tensor(array):
            return _Builder("tensor"), (array.numpy(),)
        if type(array) is not np.ndarray:
            return _Builder("subclass"), (array.view(np.ndarray), type(array), own)
        whole = block.place or block.owner
        offset = memory.address(array) - block.start
        return _Builder("view" if block.place else "part"), (whole, array.shape, array.dtype, offset, array.strides)


def _reduce_function(function: FunctionType, isolated: bool) -> Any:
    if not inspection.is_local(function):
        return NotImplemented
    name = (inspection.module_of(function), function.__qualname__, inspection.fingerprint(function.__code__))
    values = (function.__closure__, function.__defaults__, function.__kwdefaults__)
    return _Builder("function"), (*name, *values), vars(function) or None


def _refuse_lossy(obj: Any, isolated: bool) -> None:
    """Raise if `obj` would pickle without complaint and come back as something else."""
    kind: Any = type(obj)
    if "Box2D" in map(inspection.package, kind.__mro__):
        raise TypeError("Box2D does not expose its contact and solver state, so a copy of its world would drift")
    if inspection.is_a(obj, "dm_control.mujoco.engine", "Physics"):
        raise TypeError(f"a copy of a {kind.__name__} recomputes its solver's state, and would drift")
    if isinstance(obj, EzPickle):
        raise TypeError(f"{kind.__name__} pickles only its constructor's arguments, and would come back fresh")
    methods = [getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")]
    custom = any(isinstance(m, FunctionType) and inspection.package(m) not in inspection.TRUSTED for m in methods)
    if custom and hasattr(obj, "__dict__"):
        # A shallow copy goes through the same methods, and shares every attribute that they pass on.
        twin = vars(copy._reconstruct(obj, None, *obj.__reduce_ex__(_PROTOCOL)))  # type: ignore[attr-defined]
        for name, value in vars(obj).items():
            if not callable(value) and not (name in twin and _same(value, twin[name], pickle.dumps)):
                raise TypeError(f"pickling a {kind.__name__} loses its {name!r}")


def _same(first: Any, second: Any, dumps: Callable[[Any], bytes]) -> bool:
    if first is second:
        return True
    with suppress(Exception):
        return dumps(first) == dumps(second) or (first == second) is True
    return False
