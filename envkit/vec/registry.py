"""Carrying env functions, and the ids that they may ask for, to a process that never imports the caller's script."""

import contextlib
import dataclasses
import functools
import io
import os
import secrets
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envkit.vec import serialization

_THIS_RUN = secrets.token_hex(8)
_OURS = ("envkit.", "gymnasium.core", "__main__")


class WorkersDiffer(TypeError):
    """Workers cannot be made to run what the caller would run. The message names the difference."""


class PickledFactory:
    """An env function as bytes. It is loaded when it is called, so a failure to load is that env's failure.

    Attributes:
        imports: The modules that it names, itself, through an id, or in the `worker_imports` of a class.
        env_modules: Those of them that define its env classes.
    """

    def __init__(self, factory: Callable[..., Any]) -> None:
        pickler = _NotingPickler(file := io.BytesIO())
        pickler.dump(factory)
        pickler.dump({identity(env): env.unwrapped for env in pickler.envs})  # One pickler: the same objects.
        self.payload = serialization.Pickled(file.getvalue())
        self.payload.shared = pickler.shared
        self.imports, self.env_modules = pickler.imports, pickler.env_modules
        self.captured: dict[Any, Any] = {}

    def __call__(self, **kwargs: Any) -> Any:
        unpickler = serialization.Unpickler(io.BytesIO(self.payload))
        try:
            factory, self.captured = unpickler.load(), unpickler.load()
        except Exception as error:
            raise WorkersDiffer(f"The env's function or arguments cannot be loaded in a worker: {error!r}") from error
        return factory(**kwargs)


def pickle_factories(factories: Mapping[int, Callable[[], Any]]) -> dict[int, PickledFactory]:
    pickled = {}
    for index, factory in factories.items():
        try:
            pickled[index] = PickledFactory(factory)
        except Exception as error:
            raise WorkersDiffer(
                f"Env {index}'s function or arguments cannot be pickled for a worker ({error}). Create such "
                "objects inside the env's constructor, or use backend='dummy' or start_method='fork'."
            ) from error
    return pickled


class _NotingPickler(serialization.Pickler):
    """Notes which modules the value will need, and the envs that it holds."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, share=True)
        self.imports: set[str] = set()
        self.env_modules: set[str] = set()
        self.envs: list[gymnasium.Env[Any, Any]] = []

    def persistent_id(self, obj: Any) -> None:
        kind = type(obj)
        if kind is types.CodeType:
            for constant in obj.co_consts:
                self.persistent_id(constant)
        elif kind is EnvSpec or (kind is str and obj in gymnasium.registry):
            creator = (obj if kind is EnvSpec else gymnasium.registry[obj]).entry_point
            if isinstance(creator, str):
                module, _, name = creator.partition(":")
                self.imports.add(module)
                creator = getattr(sys.modules.get(module), name, None)
            self.persistent_id(creator)
        elif issubclass(kind, gymnasium.Env):
            self.envs.append(obj)
        elif kind is types.ModuleType:
            self.imports.add(obj.__name__)
        elif kind is types.FunctionType or issubclass(kind, type):
            self.imports.update([str(obj.__module__), *vars(obj).get("worker_imports", ())])
            if kind is not types.FunctionType and issubclass(obj, gymnasium.Env):
                homes = {base.__module__ for base in obj.__mro__ if issubclass(base, gymnasium.Env)}
                self.env_modules |= {name for name in homes if not name.startswith(_OURS)}


def this_process() -> tuple[str, int]:
    return _THIS_RUN, os.getpid()


def identity(env: gymnasium.Env[Any, Any], factory: Any = None) -> tuple[str, int, int]:
    """Names an env object across processes. One that `factory` only carried here keeps its first name."""
    carried = factory.captured.items() if isinstance(factory, PickledFactory) else ()
    return next((name for name, copy in carried if copy is env.unwrapped), (*this_process(), id(env.unwrapped)))


def portable_spec(spec: EnvSpec) -> EnvSpec:
    """`spec`, with an entry point that another process could not import replaced by the object that it names."""
    if isinstance(spec.entry_point, str) and not serialization.importable(spec.entry_point.partition(":")[0]):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def export_registry() -> dict[str, serialization.Pickled]:
    """The caller's Gymnasium registry. Loading it imports nothing: code in it is loaded only if it is used."""
    specs = {}
    for name, registered in gymnasium.registry.items():
        try:
            spec = portable_spec(registered)
            if not serialization.is_plain([spec.entry_point, spec.kwargs]):
                creator = PickledFactory(functools.partial(_create, spec.entry_point, spec.kwargs))
                spec = dataclasses.replace(spec, entry_point=creator, kwargs={})
            specs[name] = serialization.dumps(dataclasses.replace(spec, vector_entry_point=None))
        except Exception:  # An id that cannot travel matters only if it is asked for, and is then not found.
            continue
    return specs


def import_registry(exported: Mapping[str, bytes]) -> None:
    """Register the caller's ids in this process."""
    # A package that registered its ids in the caller does so again when it is imported here.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for name, payload in exported.items():
        with contextlib.suppress(Exception):
            gymnasium.registry[name] = serialization.loads(payload)


def _create(entry_point: Any, defaults: dict[str, Any], /, **kwargs: Any) -> Any:
    creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
    return creator(**{**defaults, **kwargs})
