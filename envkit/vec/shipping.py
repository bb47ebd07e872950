"""Carrying env functions, and the ids that they may ask for, to a process that never imports the caller's script."""

from __future__ import annotations

import dataclasses
import functools
import io
import pickle
import secrets
import warnings
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envkit.vec import pickling
from envkit.vec.parcels import is_plain

_THIS_PROCESS = secrets.token_hex(8)


class ShippedFactory:
    """An env function as bytes. It is loaded when it is called, so a failure to load is that env's failure."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        file = io.BytesIO()
        pickler = pickling.Pickler(file)
        pickler.dump(factory)
        pickler.dump({identity(env): env.unwrapped for env in pickler.envs})  # One pickler: the same objects.
        self._payload = file.getvalue()
        self.captured: dict[Any, Any] = {}

    def __call__(self, **kwargs: Any) -> Any:
        unpickler = pickling.Unpickler(io.BytesIO(self._payload))
        factory, self.captured = unpickler.load(), unpickler.load()
        return factory(**kwargs)


def identity(env: gymnasium.Env[Any, Any], factory: Any = None) -> tuple[str, int]:
    """Names an env object across processes. One that `factory` only carried here keeps the name it had at home."""
    carried = factory.captured.items() if isinstance(factory, ShippedFactory) else ()
    return next((name for name, copy in carried if copy is env.unwrapped), (_THIS_PROCESS, id(env.unwrapped)))


def portable_spec(spec: EnvSpec) -> EnvSpec:
    """`spec`, with an entry point that another process could not import replaced by the object that it names."""
    if isinstance(spec.entry_point, str) and not pickling.importable(spec.entry_point.partition(":")[0]):
        creator: Any = load_env_creator(spec.entry_point)
        return dataclasses.replace(spec, entry_point=creator)
    return spec


def export_registry() -> bytes:
    """The caller's Gymnasium registry. Loading it imports nothing: code in it is loaded only if it is used."""
    specs = {}
    for name, registered in gymnasium.registry.items():
        try:
            spec = portable_spec(registered)
            if not is_plain([spec.entry_point, spec.kwargs]):
                creator = ShippedFactory(functools.partial(_create, spec.entry_point, spec.kwargs))
                spec = dataclasses.replace(spec, entry_point=creator, kwargs={})
            specs[name] = pickling.dumps(dataclasses.replace(spec, vector_entry_point=None))
        except Exception:  # An id that cannot travel matters only if it is asked for, and is then not found.
            continue
    return pickle.dumps(specs)


def import_registry(exported: bytes) -> None:
    """Register the caller's ids in this process."""
    # A package that registered its ids in the caller does so again when it is imported here.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    for name, payload in pickle.loads(exported).items():
        try:
            gymnasium.registry[name] = pickling.loads(payload)
        except Exception:
            continue


def _create(entry_point: Any, defaults: dict[str, Any], /, **kwargs: Any) -> Any:
    creator = entry_point if callable(entry_point) else load_env_creator(entry_point)
    return creator(**{**defaults, **kwargs})
