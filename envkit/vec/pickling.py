"""cloudpickle, corrected in two ways for talking to workers.

Code goes by value whenever a worker could not import it. And loading never rewrites a class that this process already
has: cloudpickle would put back the class's attributes and detach its methods from their module's globals.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
import types
import weakref
from typing import Any

import cloudpickle
import gymnasium

_known_classes: weakref.WeakSet[type] = weakref.WeakSet()


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    Pickler(file).dump(value)
    return file.getvalue()


def loads(payload: bytes) -> Any:
    return Unpickler(io.BytesIO(payload)).load()


class Pickler(cloudpickle.Pickler):
    """Also notes the envs that it meets, in `envs`."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.envs: list[Any] = []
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
        elif isinstance(obj, gymnasium.Env):
            self.envs.append(obj)
        return super().reducer_override(obj)


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return functools.partial(_fill_if_new, found)
        return found


def importable(module: str) -> bool:
    """Whether a new interpreter with this `sys.path` would find the module."""
    top = module.partition(".")[0]
    return top != "__main__" and (top not in sys.modules or _findable(top, tuple(sys.path)))


def _fill_if_new(fill: Any, kind: type, state: Any) -> None:
    if kind not in _known_classes:
        fill(kind, state)
        _known_classes.add(kind)


@functools.lru_cache(maxsize=256)
def _findable(top: str, path: tuple[str, ...]) -> bool:
    return any(finder.find_spec(top, None) for finder in sys.meta_path if hasattr(finder, "find_spec"))
