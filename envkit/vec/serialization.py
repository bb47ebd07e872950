"""Copying values between the caller and the envs.

Every back end makes the same copies, so a value that cannot cross to another process fails on all of them alike.
This is cloudpickle, corrected in three ways. Code goes by value whenever a worker could not import it. Loading never
rewrites a class that this process already has. And objects that exist to be shared stay shared on their way to an env.
"""

import contextlib
import copy
import functools
import io
import linecache
import marshal
import os
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np

from envkit.seeding.generators import global_generator, global_generators
from envkit.snapshots import migration

Packed = Any  # What `pack` returns: plain data, or a `Pickled`.

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
IMMUTABLE: frozenset[type] = frozenset({int, float, bool, str, bytes, type(None), *_NUMPY_SCALARS})
_known_classes: weakref.WeakSet[type] = weakref.WeakSet()


class Pickled(bytes):
    """A value that is not plain data, as its pickle. It keeps the `shared` objects that it refers to alive."""

    shared: Sequence[Any] = ()

    def __reduce__(self) -> Any:
        return Pickled, (bytes(self),)


class _NotPlain(Exception):
    pass


def pack(value: Any, name: str, share: bool = False) -> Packed:
    """A copy of `value`, taken now, that the standard `pickle` can carry. `name` is for the error."""
    try:
        return _copy_plain(value)
    except (_NotPlain, RecursionError):
        pass
    try:
        return dumps(value, share)
    except Exception as error:
        raise TypeError(f"{name} cannot be pickled ({error}). Put only data in it.") from error


def unpack(packed: Packed) -> Any:
    return loads(packed) if type(packed) is Pickled else packed


def unpack_copy(packed: Packed) -> Any:
    """As `unpack`, but a new copy each time."""
    return loads(packed) if type(packed) is Pickled else _copy_plain(packed)


def is_plain(value: Any) -> bool:
    """Whether `value` is made only of numbers, text, arrays and containers, so that loading it imports nothing."""
    try:
        _copy_plain(value)
    except (_NotPlain, RecursionError):
        return False
    return True


def copy_argument(value: Any) -> Any:
    """A deep copy for an env in the caller, with the sharing that it would have in a worker."""
    try:
        pickler = Pickler(io.BytesIO(), share=True)
        with contextlib.suppress(Exception):
            pickler.dump(value)
        kept = (*pickler.shared, *global_generators().values())
        return copy.deepcopy(value, {id(shared): shared for shared in kept})
    except Exception:  # It cannot go to a worker either, so it is only ever used in the caller.
        return value


def dumps(value: Any, share: bool = False) -> Pickled:
    (pickler := Pickler(file := io.BytesIO(), share)).dump(value)
    pickled = Pickled(file.getvalue())
    pickled.shared = pickler.shared
    return pickled


def loads(payload: bytes) -> Any:
    return Unpickler(io.BytesIO(payload)).load()


class Pickler(cloudpickle.Pickler):
    """With `share`, Manager proxies, memory maps and tensors in shared memory are pickled as references, and listed."""

    def __init__(self, file: Any, share: bool = False) -> None:
        super().__init__(file)
        self.shared: list[Any] = []
        self._share = share
        self._generators = {id(generator): name for name, generator in global_generators().items()}
        self._by_value: list[types.ModuleType] = []

    def dump(self, obj: Any) -> None:
        try:
            super().dump(obj)
        finally:
            while self._by_value:
                cloudpickle.unregister_pickle_by_value(self._by_value.pop())

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType | types.ModuleType):
            if isinstance(obj, type):
                _known_classes.add(obj)
            name = obj.__name__ if isinstance(obj, types.ModuleType) else obj.__module__
            if name in sys.modules and name != "__main__" and not importable(name):
                module = sys.modules[name]
                if module.__name__ == name and name not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    self._by_value.append(module)
        elif type(obj) is types.CodeType:  # cloudpickle would drop the file's name, and tracebacks their lines.
            return _load_code, (marshal.dumps(obj), _cell_lines(obj.co_filename))
        elif id(obj) in self._generators:  # As `random.choice` or SciPy holds it. A copy would escape the env's seed.
            return global_generator, (self._generators[id(obj)],)
        elif self._share and (reference := _reference(obj)):
            self.shared.append(obj)
            return reference
        elif isinstance(obj, _class("omegaconf", "Container")):
            return loads, (cloudpickle.dumps(_resolved(copy.deepcopy(obj))),)
        try:
            return super().reducer_override(obj)
        except NameError:  # Python 3.14 evaluates annotations on demand, and some names are only for type checkers.
            if not isinstance(obj, types.FunctionType):
                raise
            return super().reducer_override(_without_annotations(obj))


class Unpickler(migration.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_fill_if_new, found)
        return found


def importable(module: str) -> bool:
    """Whether a new interpreter with this `sys.path` would find the module, and is meant to."""
    top = module.partition(".")[0]
    if any(f"{module}.".startswith(f"{name}.") for name in cloudpickle.list_registry_pickle_by_value()):
        return False
    return top != "__main__" and (top not in sys.modules or _findable(top, tuple(sys.path)))


def share_classes(module: types.ModuleType) -> None:
    """Before a fork: give each class that goes by value one identity in both processes."""
    for value in list(vars(module).values()):
        if isinstance(value, type) and value.__module__ == module.__name__:
            with contextlib.suppress(Exception):
                dumps(value)


def _without_annotations(function: types.FunctionType) -> types.FunctionType:
    bare = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("__module__", "__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"):
        setattr(bare, name, getattr(function, name))
    return bare


def _copy_plain(value: Any) -> Any:
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is dict and IMMUTABLE.issuperset(map(type, value)):
        return {key: item if type(item) in IMMUTABLE else _copy_plain(item) for key, item in value.items()}
    if kind is tuple or kind is list:
        return kind([_copy_plain(item) for item in value])
    raise _NotPlain


def _class(module: str, name: str) -> Any:
    """For `isinstance`. There is no instance if its module has not been imported."""
    return getattr(sys.modules.get(module), name, ())


def _cell_lines(filename: str) -> list[str] | None:
    """The source of a notebook's cell, which is in no file."""
    entry = linecache.cache.get(filename, ())
    return entry[2] if len(entry) == 4 and entry[1] is None else None


def _load_code(payload: bytes, lines: list[str] | None) -> types.CodeType:
    code = marshal.loads(payload)
    if lines is not None:
        linecache.cache.setdefault(code.co_filename, (len(lines), None, lines, code.co_filename))
    return code


def _resolved(config: Any) -> Any:
    """Replace an OmegaConf config's interpolations by their values. Resolvers, such as Hydra's, exist only here."""
    omegaconf = sys.modules["omegaconf"]
    with omegaconf.read_write(config):
        for key in range(len(config)) if isinstance(config, omegaconf.ListConfig) else list(config):
            with contextlib.suppress(omegaconf.errors.OmegaConfBaseException):  # It fails if it is read, as here.
                if omegaconf.OmegaConf.is_interpolation(config, key):
                    config[key] = config[key]
                if isinstance(config[key], omegaconf.Container):
                    _resolved(config[key])
    return config


def _reference(obj: Any) -> Any:
    """If the object exists to be shared, how to open it again."""
    if isinstance(obj, np.memmap) and obj.mode not in (None, "c"):
        return _reduce_memmap(obj)
    if isinstance(obj, _class("multiprocessing.managers", "BaseProxy")):
        rebuild, (*arguments, keywords) = obj.__reduce__()  # It has a key only for `multiprocessing`'s own processes.
        return rebuild, (*arguments, {**keywords, "authkey": bytes(obj._authkey)})
    is_dense = isinstance(obj, _class("torch", "Tensor")) and obj.is_cpu and obj.layout is sys.modules["torch"].strided
    return _reduce_shared_tensor(obj) if is_dense and obj.numel() and obj.is_shared() else None


def _reduce_shared_tensor(tensor: Any) -> Any:
    """torch's own pickle of a descriptor can be loaded only once, so a restarted worker could not use it."""
    storage, torch = tensor.untyped_storage(), sys.modules["torch"]
    if torch.multiprocessing.get_sharing_strategy() == "file_system":
        place = storage._share_filename_cpu_()
    else:
        descriptor, size = storage._share_fd_cpu_()
        place = f"/proc/{os.getpid()}/fd/{descriptor}", os.fstat(descriptor).st_ino, size
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _open_tensor, (place, tensor.dtype, view, type(tensor) is torch.nn.Parameter, tensor.requires_grad)


def _open_tensor(place: Any, dtype: Any, view: Any, parameter: bool, requires_grad: bool) -> Any:
    torch = sys.modules["torch"]  # Loading `dtype` has imported it.
    if isinstance(place[0], bytes):
        storage = torch.UntypedStorage._new_shared_filename_cpu(*place)
    elif os.path.exists(place[0]) and os.stat(place[0]).st_ino == place[1]:
        with open(place[0], "r+b") as file:
            storage = torch.UntypedStorage._new_shared_fd_cpu(file.fileno(), place[2])
    else:
        raise ValueError("A tensor in shared memory cannot be reached from this worker. Pass its clone() instead.")
    tensor = torch.empty(0, dtype=dtype).set_(storage, *view)
    return torch.nn.Parameter(tensor, requires_grad) if parameter else tensor.requires_grad_(requires_grad)


def _reduce_memmap(array: Any) -> Any:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if array.filename is None or not os.path.exists(array.filename):
        raise TypeError("a numpy.memmap of a deleted or nameless file cannot be opened again")
    start = array.ctypes.data - whole.ctypes.data
    place = str(array.filename), "r" if array.mode == "r" else "r+", whole.offset, whole.nbytes
    return _open_memmap, (*place, array.shape, array.dtype, start, array.strides)


def _open_memmap(path: str, mode: Any, offset: int, size: int, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    whole = np.memmap(path, np.uint8, mode, offset, (size,))
    view = np.ndarray.__new__(np.memmap, shape, dtype, whole, start, strides)
    view.__array_finalize__(whole)
    return view


def _fill_if_new(fill: Any, kind: type, state: Any) -> None:
    """cloudpickle would put back a known class's attributes, and detach its methods from their module's globals."""
    if kind not in _known_classes:
        fill(kind, state)
        _known_classes.add(kind)


@functools.lru_cache(maxsize=256)
def _findable(top: str, path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
