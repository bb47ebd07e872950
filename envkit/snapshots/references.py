"""Reading a snapshot's pickle: finding again, in the env that is restored, what it refers to."""

import io
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, FunctionType
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.seeding import named_generators
from envkit.snapshots import displays, memory, migration
from envkit.snapshots.savers import Saver


class Unpickler(migration.Unpickler):
    """Loads what `serialization` dumps: one or more pickles that share their objects. The last has the value."""

    def __init__(self, data: bytes, savers: list[Saver], originals: Sequence[Any] = ()) -> None:
        self._file, self._size, self._savers, self._originals = io.BytesIO(data), len(data), savers, originals
        super().__init__(self._file)

    def load(self) -> Any:
        value = super().load()
        return value if self._file.tell() == self._size else self.load()

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, str):
            return sys.intern(pid)
        if isinstance(pid, int):
            return self._originals[pid]
        if pid[0] == "anchor":
            return self._savers[pid[1]].anchors()[pid[2]]
        return getattr(self, f"_{pid[1]}", None) or BUILDERS[pid[1]]

    def _generator(self, name: str) -> Any:
        return named_generators(self._savers[-1].streams)[name]

    def _class(self, module: str, qualname: str) -> type:
        for found in self._candidates(module, qualname):
            if isinstance(found, type) and found.__qualname__ == qualname and _may_be_from(found, module):
                return found
        raise SnapshotError(f"The snapshot holds a {qualname} from {module}, but this env knows no such class.")

    def _function(self, module: str, qualname: str, digest: str, cells: Any, defaults: Any, keywords: Any) -> Any:
        for found in self._candidates(module, qualname):
            for code in reflection.codes(found.__code__) if isinstance(found, FunctionType) else ():
                if reflection.fingerprint(code) != digest or not _may_be_from(found, module):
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

    def _view(self, place: tuple[Any, str], *layout: Any) -> np.ndarray:
        holder, name = place
        whole = self._savers[holder].memory()[name] if isinstance(holder, int) else getattr(holder, name)
        return memory.view(whole, *layout)

    def _candidates(self, module: str, qualname: str) -> Iterator[Any]:
        # The env's own come first: in a worker, a script's classes are copies that no module holds.
        yield from reflection.reachable([saver.layer for saver in self._savers], module)
        yield from reflection.reachable([reflection.lookup(module, qualname.partition(".")[0])], module)


def _may_be_from(thing: Any, module: str) -> bool:
    return module in ("__main__", reflection.module_of(thing))


def _subclass(array: np.ndarray, kind: type[np.ndarray], attributes: dict[str, Any] | None) -> np.ndarray:
    result = array.view(kind)
    if attributes:
        vars(result).update(attributes)
    return result


def _mujoco_data(model: Any, pickled: bytes) -> Any:
    from envkit.snapshots.physics import mujoco, overwrite  # It imports MuJoCo.

    data = mujoco.MjData(model)
    overwrite(data, model, pickle.loads(pickled))
    return data


def _pcg64(seeds: np.random.SeedSequence, *numbers: int) -> np.random.PCG64:
    bits, (state, increment, has_word, word) = np.random.PCG64(seeds), numbers
    stream = {"state": state, "inc": increment}
    bits.state = {"bit_generator": "PCG64", "state": stream, "has_uint32": has_word, "uinteger": word}  # type: ignore[typeddict-item]
    return bits


def _seed_sequence(entropy: Any, key: tuple[int, ...], pool_size: int, spawned: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(entropy, spawn_key=key, pool_size=pool_size, n_children_spawned=spawned)


# A pickle calls these by their keys, so that the format names no function of envkit's.
BUILDERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Unpickler, f"_{name}") for name in ("class", "function", "generator", "view")},
    "Generator": np.random.Generator,
    "PCG64": _pcg64,
    "SeedSequence": _seed_sequence,
    "array": lambda data, dtype, shape: np.ndarray(shape, dtype, data).copy(),
    "part": memory.view,
    "subclass": _subclass,
    "tensor": lambda array: __import__("torch").from_numpy(array),
    "MjData": _mujoco_data,
    "surface": displays.load_surface,
    "cell": CellType,
    "fill": lambda cell, contents: setattr(cell, "cell_contents", *contents),
    "module": lambda name: __import__(name) and sys.modules[name],
}
