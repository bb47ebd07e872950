"""Carrying the settings that a script made in the user's own modules to a worker, which imports them afresh.

A *setting* is a module global, a class attribute or a function's defaults. The caller pickles each one. When a worker
has imported the module, it pickles its own, and takes the caller's wherever the two differ. A setting that holds
another refers to it by name, so aliases and sentinels keep their identity.
"""

from __future__ import annotations

import ctypes
import dis
import enum
import functools
import hashlib
import inspect
import io
import os
import pickle
import random
import sys
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from envkit.vec import serialization, user_modules

MOST_BYTES = 64 << 20  # Of all large settings together. Those beyond it are only compared.
_SMALL_BYTES = 1 << 20
notes: list[str] = []  # In a worker: warnings for the caller.

_Name = tuple[str, ...]  # The module, then the attributes that lead to the setting.
_FRESH_GENERATOR = ()
_OLD_GENERATORS = (random.Random, np.random.RandomState)
_PER_PROCESS = (type(threading.Lock()), type(threading.RLock()), threading.local, threading.Event)


class _Setting(NamedTuple):
    """A value as it was in one process. Without `payload`, `reason` says why it cannot be carried."""

    digest: str
    payload: bytes | None = None
    refers_to: frozenset[_Name] = frozenset()
    reason: str = ""


def capture(payloads: Sequence[bytes], registry: bytes, gymnasium_too: bool) -> bytes:
    """The settings of those of the user's modules that these pickles, or the registered ids, may lead to."""
    reached = user_modules.reachable([registry, *payloads])
    if gymnasium_too:
        ours = [name for name in sys.modules if name.startswith("gymnasium.envs.") and name.count(".") > 2]
        reached.update(name for name in ours if any(name.encode() in payload for payload in payloads))
    # `sys.modules` is in the order in which imports finished, so an object is named after where it was made.
    values = {name: value for module in list(sys.modules) if module in reached for name, value in _settings(module)}
    owners = _owners(values)
    settings: dict[str, dict[_Name, _Setting]] = {name: {} for name in reached}
    room = MOST_BYTES
    for name, value in values.items():
        settings[name[0]][name] = setting = _describe(name, value, owners, max(room, _SMALL_BYTES))
        room -= len(setting.payload or b"")
    return pickle.dumps(settings)


def install(captured: bytes) -> None:
    """In a worker: apply the caller's settings to each module as soon as it has been imported."""
    if settings := pickle.loads(captured):
        sys.meta_path.insert(0, _Importer(settings))


def reseed_after_fork() -> None:
    """Give a forked worker its own `np.random`, and its own of each module's generators that nobody seeded."""
    np.random.seed()
    for module in [module for module in sys.modules.values() if type(module) is types.ModuleType]:
        for value in list(vars(module).values()):
            if type(value) is np.random.Generator and _is_unseeded(value):
                value.bit_generator.state = type(value.bit_generator)().state


def _is_unseeded(generator: np.random.Generator) -> bool:
    entropy = getattr(generator.bit_generator.seed_seq, "entropy", None)
    return isinstance(entropy, int) and entropy >= 2**96


class _Importer:
    """An import hook."""

    def __init__(self, settings: dict[str, dict[_Name, _Setting]]) -> None:
        self._waiting = settings
        self._imported: list[str] = []
        self._depth = 0
        self._owners: dict[int, _Name] = {}
        self._originals: list[Any] = []  # Kept, so that the ids in `_owners` stay theirs.
        self._changed: set[_Name] = set()
        self._due: dict[_Name, _Setting] = {}
        self._loading: set[_Name] = set()
        self._imported += [name for name in sys.modules if name in settings]
        self._apply()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._waiting:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)  # type: ignore
        return spec

    def _execute(self, execute: Any, module: types.ModuleType) -> None:
        self._depth += 1
        try:
            execute(module)
            self._imported.append(module.__name__)
        finally:
            self._depth -= 1
        if not self._depth:  # With circular imports, no module is whole before the outermost is.
            self._apply()

    def _apply(self) -> None:
        modules, self._imported = [name for name in self._imported if name in self._waiting], []
        theirs = {name: setting for module in modules for name, setting in self._waiting.pop(module, {}).items()}
        ours = {name: value for module in modules for name, value in _settings(module)}
        self._owners = _owners(ours) | self._owners
        self._originals += ours.values()
        due = {n for n in theirs if n not in ours or _describe(n, ours[n], self._owners).digest != theirs[n].digest}
        while more := {n for n in theirs if n not in due and theirs[n].refers_to & (due | self._changed)}:
            due |= more
        self._changed |= due
        self._due |= {name: theirs[name] for name in theirs if name in due}
        for name, setting in theirs.items():
            if not setting.digest and name not in due:  # Neither can be pickled, so there is no telling.
                self._warn(name, setting.reason)
            self._take(name)

    def _take(self, name: _Name) -> None:
        """Give a setting the caller's value, if that is still to be done."""
        if (setting := self._due.pop(name, None)) is None:
            return
        self._loading.add(name)
        try:
            if setting.payload is None:
                raise ValueError(setting.reason)
            unpickler = serialization.Unpickler(io.BytesIO(setting.payload))
            unpickler.persistent_load = self._resolve  # type: ignore[method-assign, assignment]
            value, holder = unpickler.load(), _lookup(name[:-1])
            if isinstance(value, int) and _marks_set_up(name, getattr(holder, name[-1], True)):
                raise ValueError("its own module sets it after checking it, as for set-up that each process needs")
            setattr(holder, name[-1], value)
        except Exception as error:
            self._warn(name, str(error))
        finally:
            self._loading.discard(name)

    def _resolve(self, name: _Name) -> Any:
        if name == _FRESH_GENERATOR:
            return np.random.default_rng()
        if name in self._loading:
            notes.append(f"{'.'.join(name)} is in a cycle of settings, so in the workers part of it is as imported.")
        __import__(name[0])
        self._take(name)
        return _lookup(name)

    def _warn(self, name: _Name, reason: str) -> None:
        notes.append(
            f"{'.'.join(name)} cannot be carried to the workers ({reason}), so there it is as importing {name[0]} "
            "leaves it. If the script changed it, pass it in env_kwargs or use start_method='fork'."
        )


class _Sink:
    """A file that digests all that is written, and keeps it up to a limit."""

    def __init__(self, limit: int) -> None:
        self.hash, self.kept, self.size, self.limit = hashlib.sha1(usedforsecurity=False), io.BytesIO(), 0, limit

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.hash.update(view)
        self.size += len(view)
        if self.size <= self.limit:
            self.kept.write(view)


class _Pickler(serialization.Pickler):
    def __init__(self, file: _Sink, name: _Name, owners: dict[int, _Name]) -> None:
        super().__init__(file, share=True)
        self._name, self._owners = name, owners
        self.refers_to: set[_Name] = set()
        self.has_generator = False

    def persistent_id(self, obj: Any) -> _Name | None:
        owner = self._owners.get(id(obj), self._name)
        if owner != self._name:
            self.refers_to.add(owner)
            return owner
        # A generator that nobody seeded must stay each worker's own, or all would draw the same numbers.
        if type(obj) is np.random.Generator:
            return _FRESH_GENERATOR if _is_unseeded(obj) else None
        self.has_generator |= type(obj) in _OLD_GENERATORS
        return None

    def reducer_override(self, obj: Any) -> Any:
        """cloudpickle would give a lambda or an inner function a frozen copy of its module's globals."""
        if type(obj) is types.FunctionType and "<" in obj.__qualname__:
            module = obj.__globals__.get("__name__", "__main__")
            if (
                module in sys.modules
                and vars(sys.modules[module]) is obj.__globals__
                and serialization.importable(module)
            ):
                state = obj.__dict__ or None, {"__kwdefaults__": obj.__kwdefaults__}
                return _function, (module, obj.__code__, obj.__name__, obj.__defaults__, obj.__closure__), state
        return super().reducer_override(obj)


def _function(module: str, code: types.CodeType, *rest: Any) -> types.FunctionType:
    __import__(module)
    return types.FunctionType(code, vars(sys.modules[module]), *rest)


def _marks_set_up(name: _Name, as_imported: Any) -> bool:
    """Whether this is a flag such as `_ready` in `if not _ready: start_library(); _ready = True`."""
    if (as_imported is not None and as_imported is not False) or (len(name) > 2 and not name[-1].startswith("_")):
        return False
    module, kind = sys.modules[name[0]], "GLOBAL" if len(name) == 2 else "ATTR"
    codes = [module.__loader__.get_code(name[0])]  # type: ignore[union-attr]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        uses = {each.opname for each in dis.get_instructions(code) if each.argval == name[-1]}
        if code is not codes[0] and {f"LOAD_{kind}", f"STORE_{kind}"} <= uses:
            return True
    return False


def _describe(name: _Name, value: Any, owners: dict[int, _Name], limit: int = 0) -> _Setting:
    if issubclass(type(value), ctypes.CDLL):
        return _Setting(value._name or "CDLL", reason="it is a loaded library")
    if type(value) is _Code:
        return _Setting(repr(value), reason="it is another function under the same name")
    pickler = _Pickler(sink := _Sink(limit), name, owners)
    try:
        pickler.dump(value)
    except Exception as error:
        # A function that a decorator made is code, and it is enough that both processes have the same.
        # So too for a lock, of which each process needs its own.
        digest = repr(_code_of(value)) if type(value) is types.FunctionType else ""
        digest = type(value).__name__ if issubclass(type(value), _PER_PROCESS) else digest
        return _Setting(digest, reason=f"it cannot be pickled: {error}")
    if pickler.has_generator:
        return _Setting(sink.hash.hexdigest(), reason="every worker would draw the same random numbers")
    if sink.size > limit:
        return _Setting(sink.hash.hexdigest(), reason=f"the settings take over {MOST_BYTES >> 20} MiB")
    return _Setting(sink.hash.hexdigest(), sink.kept.getvalue(), frozenset(pickler.refers_to))


class _Code(NamedTuple):
    """Stands for a function that is where it was defined. It is compared, but never carried."""

    file: str
    line: int


def _code_of(function: types.FunctionType) -> _Code:
    return _Code(os.path.basename(function.__code__.co_filename), function.__code__.co_firstlineno)


def _settings(module: str, path: tuple[str, ...] = ()) -> Iterator[tuple[_Name, Any]]:
    """The settings of a module, or of the class at `path` in it."""
    for key, value in list(vars(_lookup((module, *path))).items()):
        name, kind = (module, *path, key), type(value)
        function = value.__func__ if kind in (staticmethod, classmethod) else value
        if callable(value) and not isinstance(function, type | types.FunctionType):  # As numba.jit and lru_cache make.
            function = inspect.getattr_static(value, "__wrapped__", function)
        at_home = type(function) is types.FunctionType or issubclass(kind, type)
        if at_home and (function.__module__, function.__qualname__) == (module, ".".join(name[1:])):
            if type(function) is types.FunctionType:
                yield name, _code_of(function)
                if function is value:
                    yield from (((*name, each), getattr(value, each)) for each in ("__defaults__", "__kwdefaults__"))
            elif not issubclass(value, enum.Enum):
                yield from _settings(module, name[1:])
        elif not key.isidentifier() or key.startswith(("__", "_abc_")):
            continue
        elif _is_setting(name, value):
            yield name, value


def _is_setting(name: _Name, value: Any) -> bool:
    """Not so a package's submodule, a function such as `np.random.rand`, or a class's properties and slots."""
    kind = type(value)
    if kind is types.ModuleType:
        return value.__name__ != ".".join(name)
    if hasattr(kind, "__self__") and isinstance(getattr(value, "__self__", None), _OLD_GENERATORS):
        return False
    return len(name) == 2 or callable(value) or kind is classmethod or not hasattr(kind, "__get__")


def _owners(values: dict[_Name, Any]) -> dict[int, _Name]:
    """The first name of each object that has an identity worth keeping."""
    by_name: Any = (*serialization.IMMUTABLE, tuple, frozenset, type, types.FunctionType, types.ModuleType)
    return {id(value): name for name, value in reversed(values.items()) if not issubclass(type(value), by_name)}


def _lookup(name: _Name) -> Any:
    return functools.reduce(getattr, name[1:], sys.modules[name[0]])
