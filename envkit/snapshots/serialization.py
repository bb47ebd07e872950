"""Pickling the states of a stack without the silent losses of a plain pickle.

These are stored as references, and found again in the env that is restored: its layers, spaces and simulator, and
the classes and functions that cannot be imported. So a snapshot holds no code, and `isinstance` and `is` go on
working on a script's own classes. `constants` does the same for a module's objects, and `memory` for shared memory.
"""

import copy
import io
import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils import EzPickle

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.seeding import named_generators
from envkit.snapshots import constants, displays, memory
from envkit.snapshots.ale_screens import Unpainted
from envkit.snapshots.memory import Sharing
from envkit.snapshots.references import BUILDERS, Unpickler
from envkit.snapshots.savers import Saver, make_generator

_PROTOCOL = 4
_BUILDER_IDS = {id(builder): ("builder", name) for name, builder in BUILDERS.items()}

States = list[dict[str, Any]]
Refills = list[tuple[Any, Any]]


def dump(states: States, savers: list[Saver]) -> tuple[bytes, tuple[type, ...]]:
    """Return a pickle of the states, and the types of its objects. An error names the attribute in the way."""
    pickler = _Pickler(savers)
    try:
        if pickler.isolated:  # The layers outside the streams are not, so they go first.
            pickler.isolated = False
            pickler.dump([state for state, saver in zip(states, savers, strict=True) if not saver.streams])
            pickler.isolated = True
        pickler.dump(states)
        kinds = (*(type(saver.layer) for saver in savers), *pickler.reducers)
        return pickler.finish((states, constants.table(kinds, pickler.code, pickler.held))), kinds
    except Exception as error:
        place, cause = _culprit(states, savers) or ("the env", error)
        raise SnapshotError(
            f"Cannot save {place} exactly: {str(cause).rstrip('.')}. If it has no bearing on results, name it in the "
            "class's envkit_ignores. Otherwise define envkit_snapshot and envkit_restore."
        ) from error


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


def _with_constants(states: States, table: list[Any], savers: list[Saver]) -> tuple[States, Refills]:
    """Copy `states` once more, with the objects that are in this process in place of the stored ones in `table`."""
    here = {root: constants.named_by(root) for root in {root for root, _, _ in table}}
    originals, changed = {}, []
    for root, key, stored in table:
        thing = here[root].get(key, stored)
        if thing is stored or type(thing) is not type(stored):
            continue
        if not _same(thing, stored, lambda value: _Pickler(savers).dumps(value)):
            if (contents := constants.contents(key, thing, stored)) is None:
                continue
            changed.append((stored, contents))
        originals[id(stored)] = thing
    data = _Pickler(savers, replaced={key: index for index, key in enumerate(originals)}).finish((states, changed))
    return Unpickler(data, savers, list(originals.values())).load()


def _culprit(states: States, savers: list[Saver]) -> tuple[str, Exception] | None:
    pickler = _Pickler(savers)
    for saver, state in zip(savers, states, strict=True):
        pickler.isolated = bool(saver.streams)
        for name, value in {**state["attributes"], "envkit_snapshot()": state["own"]}.items():
            try:
                pickler.dump(value)
                pickler.find_sharing()
            except Exception as cause:
                return f"{saver.name}.{name}", cause
    return None


Reducer = Callable[["_Pickler", Any], Any]


class _Pickler(pickle.Pickler):
    """Each `dump` adds a pickle, which only refers to the objects that earlier ones have stored.

    `replaced` has the ids of objects that stand for one of the unpickler's `originals`, with its index.
    """

    def __init__(self, savers: list[Saver], replaced: Mapping[int, int] = {}) -> None:
        self._file, self._savers, self._replaced = io.BytesIO(), savers, replaced
        super().__init__(self._file, _PROTOCOL)
        self.isolated = bool(savers[-1].streams)  # Whether the values are of layers inside an `IsolateRNG`.
        self.reducers: dict[type, Reducer | None] = {}  # For each type met so far. None if pickle needs no help.
        self.code: list[Any] = []  # The classes and functions met so far.
        self.has_views = False  # Whether any object may share memory.
        self.sharing: Sharing | None = None
        self._generators = {id(each): name for name, each in named_generators(savers[-1].streams).items()}
        self._anchored = [saver.anchors() for saver in savers]  # This keeps each id in use.
        # The innermost layer that has an object names it.
        self._references: dict[int, Any] = {
            id(anchor): ("anchor", depth, name)
            for depth, anchors in enumerate(self._anchored)
            for name, anchor in anchors.items()
        }
        self._references |= {**_BUILDER_IDS, **constants.words(type(savers[-1].layer)), **replaced}  # type: ignore[arg-type]

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._file.getvalue()

    def finish(self, value: Any) -> bytes:
        """`dumps`, with a second pass if some arrays turn out to share memory."""
        data = self.dumps(value)
        if not (sharing := self.find_sharing()) or not sharing.blocks:
            return data
        again = _Pickler(self._savers, replaced=self._replaced)
        again.sharing = sharing
        return again.dumps(value)

    def find_sharing(self) -> Sharing | None:
        if not self.has_views:
            return None
        held = [thing for _, thing in sorted(self.memo.copy().values(), key=lambda entry: entry[0])]
        owners = [(depth, saver.memory()) for depth, saver in enumerate(self._savers)]
        owners += [(thing, memory.arrays(thing)) for thing in held if _is_mujoco(type(thing), "MjModel", "MjData")]
        return Sharing(held, (((owner, name), array) for owner, arrays in owners for name, array in arrays.items()))

    def held(self) -> set[int]:
        """The ids of the objects that were stored by value."""
        return self.memo.copy().keys() - self._references.keys()

    def persistent_id(self, obj: Any) -> Any:
        return self._references.get(id(obj))

    def reducer_override(self, obj: Any) -> Any:
        if id(obj) in self._generators:
            if not self.isolated and self._generators[id(obj)] in named_generators(()):
                raise TypeError(
                    "it is the random generator of the whole process. Draw from the env's np_random, or build the env "
                    "with envkit.make_env, which gives it global generators of its own"
                )
            return BUILDERS["generator"], (self._generators[id(obj)],)
        kind: Any = type(obj)
        if kind not in self.reducers:
            self.reducers[kind] = _reducer(kind)
        reduce = self.reducers[kind]
        return NotImplemented if reduce is None else reduce(self, obj)


@lru_cache(maxsize=1024)
def _reducer(kind: Any) -> Reducer | None:
    """Choose how objects of a type are stored. Raise if they would pickle quietly and come back as something else."""
    packages = set(map(reflection.package, kind.__mro__))
    if kind in _EXACT_TYPES:
        return _EXACT_TYPES[kind]
    if issubclass(kind, np.ndarray) or reflection.derives(kind, "torch", "Tensor"):
        return _reduce_array
    if issubclass(kind, type):
        return _reduce_class
    if issubclass(kind, ModuleType):
        return lambda _, module: (BUILDERS["module"], (module.__name__,))
    if "_ctypes" in packages:
        return _note_view
    if reflection.package(kind) in reflection.TRUSTED:
        return None
    if "pygame" in packages and kind.__name__ == "Surface":
        return lambda _, surface: (BUILDERS["surface"], (displays.save_surface(surface),))
    if _is_mujoco(kind, "MjData"):  # Its pickle holds a model of its own.
        return lambda _, data: (BUILDERS["MjData"], (data.model, pickle.dumps(data, _PROTOCOL)))
    if "Box2D" in packages:
        raise TypeError("Box2D does not expose its contact and solver state, so a copy of its world would drift")
    if reflection.derives(kind, "dm_control.mujoco.engine", "Physics"):
        raise TypeError(f"a copy of a {kind.__name__} recomputes its solver's state, and would drift")
    if issubclass(kind, EzPickle):
        raise TypeError(f"{kind.__name__} pickles only its constructor's arguments, and would come back fresh")
    if issubclass(kind, (gymnasium.Space, gymnasium.Env)) and not issubclass(kind, gymnasium.Wrapper):
        return _reduce_sampler
    return _refuse_lossy if _pickles_itself(kind) else None


def _is_mujoco(kind: type, *names: str) -> bool:
    return kind.__name__ in names and reflection.package(kind) == "mujoco"


def _reduce_array(pickler: _Pickler, array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        if not memory.is_tensor(array):
            return NotImplemented
        pickler.has_views = True
    elif array.base is not None and type(array.base) is not bytes:  # An unpickled array may own its data as bytes.
        pickler.has_views = True
    block = pickler.sharing and pickler.sharing.block_of(array)
    own = getattr(array, "__dict__", None) if reflection.package(type(array)) != "numpy" else None
    if not block or (block.place is None and array is block.owner):
        if own and type(array).__reduce__ is np.ndarray.__reduce__:  # That would drop a subclass's attributes.
            return BUILDERS["subclass"], (array.view(np.ndarray), type(array), own)
        is_plain = type(array) is np.ndarray and array.flags.c_contiguous and array.dtype.isbuiltin == 1
        if is_plain and array.dtype.char in "?bBhHiIfd":  # Their names mean the same types on every system.
            return BUILDERS["array"], (array.tobytes(), array.dtype.str, array.shape)
        return NotImplemented
    if memory.is_tensor(array):
        return BUILDERS["tensor"], (array.numpy(),)
    if type(array) is not np.ndarray:
        return BUILDERS["subclass"], (array.view(np.ndarray), type(array), own)
    whole = block.place or block.owner
    offset = memory.address(array) - block.start
    return BUILDERS["view" if block.place else "part"], (whole, array.shape, array.dtype, offset, array.strides)


def _note_view(pickler: _Pickler, _: Any) -> Any:
    pickler.has_views = True
    return NotImplemented


def _reduce_class(pickler: _Pickler, kind: type) -> Any:
    pickler.code.append(kind)
    if reflection.is_local(kind) and kind.__module__ != "builtins":
        return BUILDERS["class"], (reflection.module_of(kind), kind.__qualname__)
    return NotImplemented


def _reduce_function(pickler: _Pickler, function: FunctionType) -> Any:
    pickler.code.append(function)
    if not reflection.is_local(function):
        return NotImplemented
    name = (reflection.module_of(function), function.__qualname__, reflection.fingerprint(function.__code__))
    values = (function.__closure__, function.__defaults__, function.__kwdefaults__)
    return BUILDERS["function"], (*name, *values), vars(function) or None


def _reduce_cell(_: _Pickler, cell: CellType) -> Any:
    with suppress(ValueError):  # The cell is empty.
        return BUILDERS["cell"], (), (cell.cell_contents,), None, None, BUILDERS["fill"]
    return BUILDERS["cell"], ()


def _reduce_pcg64(_: _Pickler, bits: Any) -> Any:
    if type(bits._seed_seq) is not np.random.SeedSequence:
        return NotImplemented
    state = bits.state
    return BUILDERS["PCG64"], (bits._seed_seq, *state["state"].values(), state["has_uint32"], state["uinteger"])


def _reduce_seeds(_: _Pickler, seeds: np.random.SeedSequence) -> Any:
    return BUILDERS["SeedSequence"], (seeds.entropy, seeds.spawn_key, seeds.pool_size, seeds.n_children_spawned)


# NumPy's own pickles of generators and arrays would take as long as all the rest of a small env.
_EXACT_TYPES: dict[type, Reducer] = {
    np.random.Generator: lambda _, generator: (BUILDERS["Generator"], (generator.bit_generator,)),
    np.random.PCG64: _reduce_pcg64,
    np.random.SeedSequence: _reduce_seeds,
    FunctionType: _reduce_function,
    CellType: _reduce_cell,
}


def _reduce_sampler(pickler: _Pickler, sampler: Any) -> Any:
    if not pickler.isolated:  # Otherwise a generator that is made on first use gets its seed from the streams.
        make_generator(sampler)
    return _refuse_lossy(pickler, sampler) if _pickles_itself(type(sampler)) else NotImplemented


def _pickles_itself(kind: type) -> bool:
    methods = [getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")]
    return any(isinstance(m, FunctionType) and reflection.package(m) not in reflection.TRUSTED for m in methods)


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
