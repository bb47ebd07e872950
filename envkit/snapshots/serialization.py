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
from functools import cache, lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from envkit.errors import SnapshotError
from envkit.seeding import named_generators
from envkit.snapshots import constants, displays, inspection, memory
from envkit.snapshots.ale_screens import Unpainted
from envkit.snapshots.memory import Sharing
from envkit.snapshots.references import Unpickler
from envkit.snapshots.savers import Saver, make_generator

_PROTOCOL = 4

States = list[dict[str, Any]]
Refills = list[tuple[Any, Any]]


def dump(states: States, savers: list[Saver]) -> tuple[bytes, tuple[type, ...]]:
    """Return a pickle of the states, and the types of its objects. An error names the attribute in the way."""
    try:
        data, pickler = _dumps((states, []), savers)
        if pickler.needs_streams and not savers[0].streams:  # They do not serve the layers outside them.
            outside = _Pickler(savers, inside=False)
            outside.dumps([state for state, saver in zip(states, savers, strict=True) if not saver.streams])
            if outside.needs_streams and pickler.isolated:  # It has made the generators that were missing.
                data, pickler = _dumps((states, []), savers)
        kinds = (*(type(saver.layer) for saver in savers), *pickler.reducers)
        if table := constants.table(kinds, pickler.code, pickler.held):
            data, _ = _dumps((states, table), savers)
    except Exception as error:
        place, cause = _culprit(states, savers, error)
        raise SnapshotError(
            f"Cannot save {place} exactly: {str(cause).rstrip('.')}. If it has no bearing on results, name it in the "
            "class's envkit_ignores. Otherwise define envkit_snapshot and envkit_restore."
        ) from error
    return data, kinds


def load(data: bytes, savers: list[Saver]) -> tuple[States, Refills]:
    """Return a copy of the states that refers to `savers`, and the arguments of each `constants.refill` to make."""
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


def _dumps(value: Any, savers: list[Saver], replaced: Mapping[int, Any] = {}) -> tuple[bytes, _Pickler]:
    """The pickle, and the pass that found what is in it. A second one is made only if some arrays share memory."""
    first = _Pickler(savers, replaced)
    data = first.dumps(value)
    if first.has_views:
        held = {id(thing): thing for _, thing in sorted(first.memo.copy().values(), key=lambda entry: entry[0])}
        sharing = Sharing(held.values(), _fixed_memory(savers, held))
        if sharing.blocks:
            data = _Pickler(savers, replaced, sharing).dumps(value)
    return data, first


def _fixed_memory(savers: list[Saver], held: dict[int, Any]) -> Iterator[tuple[Any, np.ndarray]]:
    for depth, saver in enumerate(savers):
        yield from (((depth, name), array) for name, array in saver.memory().items())
    for struct in held.values():
        if type(struct).__name__ in ("MjModel", "MjData") and inspection.package(type(struct)) == "mujoco":
            yield from (((struct, name), array) for name, array in memory.arrays(struct).items())


def _with_constants(states: States, table: list[Any], savers: list[Saver]) -> tuple[States, Refills]:
    """Copy `states` once more, with the objects that are in this process in place of the stored ones in `table`."""
    here = {root: constants.named_by(root) for root in {root for root, _, _ in table}}
    originals, changed = {}, []
    for root, key, stored in table:
        thing = here[root].get(key, stored)
        if thing is stored or type(thing) is not type(stored):
            continue
        if not _same(thing, stored, lambda value: _Pickler(savers).dumps(value)):
            if not constants.can_refill(key, thing, stored):
                continue
            changed.append((stored, constants.contents(stored)))
        originals[id(stored)] = thing
    data, _ = _dumps((states, changed), savers, {key: index for index, key in enumerate(originals)})
    return Unpickler(data, savers, list(originals.values())).load()


def _culprit(states: States, savers: list[Saver], error: Exception) -> tuple[str, Exception]:
    for saver, state in zip(reversed(savers), reversed(states), strict=True):
        for name, value in {**state["attributes"], "envkit_snapshot()": state["own"]}.items():
            pickler = _Pickler(savers, inside=bool(saver.streams))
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
        self.reference = ("builder", name)

    def __call__(self) -> None:
        """Never called. `pickle` insists on a callable."""


_builder = cache(_Builder)
Reducer = Callable[["_Pickler", Any], Any]


class _Pickler(pickle.Pickler):
    """One pass over a value.

    Args:
        replaced: The ids of objects that stand for one of the unpickler's `originals`, with its index.
        inside: Whether the value belongs to a layer inside the stack's `IsolateRNG`, if it has one.
    """

    def __init__(
        self, savers: list[Saver], replaced: Mapping[int, int] = {}, sharing: Sharing | None = None, inside: bool = True
    ) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, _PROTOCOL)
        self.reducers: dict[type, Reducer | None] = {}  # For each type met so far. None if pickle needs no help.
        self.code: list[Any] = []  # The classes and functions met so far.
        self.has_views = False  # Whether any object may share memory.
        self.needs_streams = False  # Whether any is, or has yet to be seeded from, a global generator.
        streams = savers[-1].streams if inside else ()
        self.isolated, self.sharing = bool(streams), sharing
        self._generators = {id(generator): name for name, generator in named_generators(streams).items()}
        self._anchored = [saver.anchors() for saver in savers]  # This keeps each id in use.
        # The innermost layer that has an object names it.
        self._references: dict[int, Any] = {
            id(anchor): ("anchor", depth, name)
            for depth, anchors in enumerate(self._anchored)
            for name, anchor in anchors.items()
        }
        self._references |= constants.words(type(savers[-1].layer))  # type: ignore[arg-type]
        self._references |= replaced

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def held(self) -> set[int]:
        """The ids of the objects that were stored by value."""
        return self.memo.copy().keys() - self._references.keys()

    def persistent_id(self, obj: Any) -> Any:
        return obj.reference if type(obj) is _Builder else self._references.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._generators:
            if not self.isolated:
                raise TypeError(
                    "it is the random generator of the whole process. Draw from the env's np_random, or build the env "
                    "with envkit.make_env, which gives it global generators of its own"
                )
            self.needs_streams = True
            return _builder("generator"), (self._generators[id(obj)],)
        kind: Any = type(obj)
        if kind not in self.reducers:
            self.reducers[kind] = _reducer(kind)
        reduce = self.reducers[kind]
        return NotImplemented if reduce is None else reduce(self, obj)


@lru_cache(maxsize=1024)
def _reducer(kind: Any) -> Reducer | None:
    """Choose how objects of a type are stored. Raise if they would pickle quietly and come back as something else."""
    packages = set(map(inspection.package, kind.__mro__))
    if kind in _EXACT_TYPES:
        return _EXACT_TYPES[kind]
    if issubclass(kind, np.ndarray) or inspection.derives(kind, "torch", "Tensor"):
        return _reduce_array
    if issubclass(kind, type):
        return _reduce_class
    if issubclass(kind, ModuleType):
        return lambda _, module: (_builder("module"), (module.__name__,))
    if "_ctypes" in packages:
        return _note_view
    if inspection.package(kind) in inspection.TRUSTED:
        return None
    if "pygame" in packages and kind.__name__ == "Surface":
        return lambda _, surface: (_builder("surface"), (displays.save_surface(surface),))
    if "mujoco" in packages and kind.__name__ == "MjData":  # Its pickle holds a model of its own.
        return lambda _, data: (_builder("MjData"), (data.model, pickle.dumps(data, _PROTOCOL)))
    if "Box2D" in packages:
        raise TypeError("Box2D does not expose its contact and solver state, so a copy of its world would drift")
    if inspection.derives(kind, "dm_control.mujoco.engine", "Physics"):
        raise TypeError(f"a copy of a {kind.__name__} recomputes its solver's state, and would drift")
    if issubclass(kind, EzPickle):
        raise TypeError(f"{kind.__name__} pickles only its constructor's arguments, and would come back fresh")
    if issubclass(kind, (gymnasium.Space, gymnasium.Env)) and not issubclass(kind, gymnasium.Wrapper):
        return _reduce_sampler
    return _refuse_lossy if _pickles_itself(kind) else None


def _reduce_array(pickler: _Pickler, array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        if not memory.is_tensor(array):
            return NotImplemented
        pickler.has_views = True
    elif array.base is not None and type(array.base) is not bytes:  # An unpickled array may own its data as bytes.
        pickler.has_views = True
    block = pickler.sharing and pickler.sharing.block_of(array)
    own = getattr(array, "__dict__", None) if inspection.package(type(array)) != "numpy" else None
    if not block or (block.place is None and array is block.owner):
        if own and type(array).__reduce__ is np.ndarray.__reduce__:  # That would drop a subclass's attributes.
            return _builder("subclass"), (array.view(np.ndarray), type(array), own)
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.isbuiltin == 1
        if is_plain and array.dtype.char in "?bBhHiIfd":  # Their names mean the same types on every system.
            return _builder("array"), (array.tobytes(), array.dtype.str, array.shape)
        return NotImplemented
    if memory.is_tensor(array):
        return _builder("tensor"), (array.numpy(),)
    if type(array) is not np.ndarray:
        return _builder("subclass"), (array.view(np.ndarray), type(array), own)
    whole = block.place or block.owner
    offset = memory.address(array) - block.start
    return _builder("view" if block.place else "part"), (whole, array.shape, array.dtype, offset, array.strides)


def _note_view(pickler: _Pickler, _: Any) -> Any:
    pickler.has_views = True
    return NotImplemented


def _reduce_class(pickler: _Pickler, kind: type) -> Any:
    pickler.code.append(kind)
    if inspection.is_local(kind) and kind.__module__ != "builtins":
        return _builder("class"), (inspection.module_of(kind), kind.__qualname__)
    return NotImplemented


def _reduce_function(pickler: _Pickler, function: FunctionType) -> Any:
    pickler.code.append(function)
    if not inspection.is_local(function):
        return NotImplemented
    name = (inspection.module_of(function), function.__qualname__, inspection.fingerprint(function.__code__))
    values = (function.__closure__, function.__defaults__, function.__kwdefaults__)
    return _builder("function"), (*name, *values), vars(function) or None


def _reduce_cell(_: _Pickler, cell: CellType) -> Any:
    with suppress(ValueError):  # The cell is empty.
        return _builder("cell"), (), (cell.cell_contents,), None, None, _builder("fill")
    return _builder("cell"), ()


def _reduce_pcg64(_: _Pickler, bits: Any) -> Any:
    if type(bits._seed_seq) is not np.random.SeedSequence:
        return NotImplemented
    state = bits.state
    return _builder("PCG64"), (bits._seed_seq, *state["state"].values(), state["has_uint32"], state["uinteger"])


def _reduce_seeds(_: _Pickler, seeds: np.random.SeedSequence) -> Any:
    return _builder("SeedSequence"), (seeds.entropy, seeds.spawn_key, seeds.pool_size, seeds.n_children_spawned)


# NumPy's own pickles of generators and arrays would take as long as all the rest of a small env.
_EXACT_TYPES: dict[type, Reducer] = {
    np.random.Generator: lambda _, generator: (_builder("Generator"), (generator.bit_generator,)),
    np.random.PCG64: _reduce_pcg64,
    np.random.SeedSequence: _reduce_seeds,
    FunctionType: _reduce_function,
    CellType: _reduce_cell,
}


def _reduce_sampler(pickler: _Pickler, sampler: Any) -> Any:
    if inspection.own_attribute(sampler, "_np_random", False) is None:
        pickler.needs_streams = True  # A generator that is made on first use gets its seed from them.
        if not pickler.isolated:
            make_generator(sampler)
    return _refuse_lossy(pickler, sampler) if _pickles_itself(type(sampler)) else NotImplemented


def _pickles_itself(kind: type) -> bool:
    methods = [getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")]
    return any(isinstance(m, FunctionType) and inspection.package(m) not in inspection.TRUSTED for m in methods)


def _refuse_lossy(_: _Pickler, obj: Any) -> Any:
    if hasattr(obj, "__dict__") and not isinstance(obj, Unpainted):
        # A shallow copy goes through the same methods, and shares every attribute that they pass on.
        twin = vars(copy._reconstruct(obj, None, *obj.__reduce_ex__(_PROTOCOL)))  # type: ignore[attr-defined]
        for name, value in vars(obj).items():
            if not callable(value) and not (name in twin and _same(value, twin[name], pickle.dumps)):
                raise TypeError(f"pickling a {type(obj).__name__} loses its {name!r}")
    return NotImplemented


def _same(first: Any, second: Any, dumps: Callable[[Any], bytes]) -> bool:
    if first is second:
        return True
    with suppress(Exception):
        return dumps(first) == dumps(second) or (first == second) is True
    return False
