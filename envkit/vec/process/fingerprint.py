"""A digest of what a value holds, which is the same in any process that holds an equal one.

A pickle would not do: its bytes depend on the hash seed and on which strings are one object, and a lock stops it.
"""

import copyreg
import ctypes
import functools
import hashlib
import io
import logging
import marshal
import math
import os
import pickle
import sys
import types
import weakref
from collections.abc import Container, Iterator
from concurrent.futures import Executor
from typing import Any

import numpy as np

Name = tuple[str, ...]  # A module, then the attributes that lead to a value.

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), type(...)})
_OWN: list[Name] = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]
_OWN += [("os", "environ"), ("sys", "__stdout__"), ("sys", "__stderr__"), ("sys", "stdout"), ("sys", "stderr")]
_SIZED = frozenset({str, bytes, tuple, frozenset})
_FILE = io.IOBase.__mro__[1]  # The C class, which is quicker to test for.
_CACHES = (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet)
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def look_up(name: Name, default: Any = None) -> Any:
    """The value of that name, without importing anything or running a descriptor."""
    try:
        return functools.reduce(lambda holder, key: _namespace(holder)[key], name[1:], sys.modules[name[0]])
    except (KeyError, AttributeError):
        return default


def _namespace(holder: Any) -> Any:
    """`vars`, but a lazy module stays unloaded."""
    return vars(holder) if issubclass(type(holder), type) else object.__getattribute__(holder, "__dict__")


def home(value: Any) -> Name:
    """Where a class or a function says that it was defined."""
    return (str(value.__module__), *value.__qualname__.split("."))


def attributes(holder: Any) -> Iterator[tuple[str, Any]]:
    """Those of a module or a class, less Python's own records, such as `__doc__`, and an enum's."""
    for key, value in list(vars(holder).items()):
        records = key.startswith(("__", "_abc_")) or (key[:1] == key[-1:] == "_") or not key.isidentifier()
        if not records or (issubclass(type(value), _METHODS) and key.isidentifier() and "__annotate" not in key):
            yield key, value


class Fingerprints:
    """Takes fingerprints.

    Args:
        modules: Those whose functions count by their code. Any other function counts by its name.
        rewritten: Those of them whose code an import hook changed in the caller, as pytest's does. It cannot count.

    Attributes:
        own: By id, the names of the objects of which each process keeps its own, such as `sys.stdout`.
    """

    def __init__(self, modules: Container[str], rewritten: Container[str]) -> None:
        self.modules, self._rewritten = modules, rewritten
        self.own = {id(value): name for name in _OWN if (value := look_up(name)) is not None}

    def take(self, value: Any, budget: float = math.inf) -> tuple[bytes, list[Any]]:
        """The digest, and the parts of `value` that have an identity. Equal values list theirs in the same order.

        If that would take more than `budget` steps of about a microsecond, the digest is empty.
        """
        digest, todo = hashlib.sha1(usedforsecurity=False), [value]
        parts: list[Any] = []
        places: dict[int, int] = {}
        while todo:
            kind = type(item := todo.pop())
            size = len(item) if kind in _SIZED else item.raw().nbytes if kind is pickle.PickleBuffer else 0
            if (budget := budget - 1 - size / (10 if kind is tuple or kind is frozenset else 500)) < 0:
                return b"", []
            if kind in ATOMS or (kind is tuple and ATOMS.issuperset(map(type, item))):
                digest.update(marshal.dumps(item, 2))  # Later versions record which strings are one object.
            elif kind is tuple:
                todo += (*item, len(item))
            elif kind is pickle.PickleBuffer:
                digest.update(item.raw())
            elif kind is types.CodeType:
                todo.append(_code(item))
            elif issubclass(kind, np.dtype):  # Whether two are one object is an accident.
                todo.append(repr(item))
            elif kind is frozenset:
                todo.append(("frozenset", *sorted(self.take(each)[0] for each in item)))
            elif name := self.name_of(item):
                todo.append("file" if name[0] == "sys" and id(item) in self.own else name)
            elif issubclass(kind, _FILE) and kind not in (io.StringIO, io.BytesIO):
                todo.append("file")
            elif id(item) in places:
                todo.append(("again", places[id(item)]))
            else:
                places[id(item)] = len(parts)
                parts.append(item)
                try:
                    todo.append(self._contents(item))
                except Exception:  # It cannot be pickled, so it is a handle on something, and only its kind counts.
                    todo.append(home(kind))
        return digest.digest(), parts

    def name_of(self, value: Any) -> Name | None:
        """The name by which another process would find its counterpart of `value`, if that is all that counts."""
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            return (_namespace(value).get("__name__", ""),)
        if kind is types.FunctionType and (module := value.__module__) in self._rewritten:
            decorated = value.__globals__.get("__name__") not in (module, "__main__")
            return (module, value.__name__) if decorated or look_up((module, value.__name__)) is value else None
        if issubclass(kind, type) or (kind is types.FunctionType and value.__module__ not in self.modules):
            return home(value) if value.__module__ == "builtins" or look_up(home(value)) is value else None
        return self.own.get(id(value))

    def _contents(self, value: Any) -> Any:
        kind, torch = type(value), sys.modules.get("torch")
        if kind is list:
            return "list", tuple(value)
        if kind is dict or kind is types.MappingProxyType:
            return "dict", tuple(value), tuple(value.values())
        if kind is set:
            return "set", frozenset(value)
        if kind is types.FunctionType and (
            value.__globals__.get("__name__") in self.modules or "__wrapped__" not in vars(value)
        ):
            defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
            code = value.__code__.co_name if value.__globals__.get("__name__") in self._rewritten else value.__code__
            return code, defaults, value.__closure__, tuple(vars(value).items())
        if kind is types.CellType:
            return (value.cell_contents,)
        if issubclass(kind, type):
            return home(value), value.__bases__, tuple(attributes(value))
        if kind is staticmethod or kind is classmethod:
            return kind, value.__func__
        if issubclass(kind, property):
            return kind, value.fget, value.fset, value.fdel
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # The rest is a library's cache.
            return home(kind), value.__wrapped__
        if issubclass(kind, (*_CACHES, ctypes.CDLL, Executor, logging.Handler)):  # Each process has its own.
            return home(kind), vars(value).get("_name")
        if kind.__module__ == "multiprocessing.sharedctypes" and hasattr(value, "get_obj"):  # It has no pickle.
            return home(kind), bytes(value.get_obj())
        if issubclass(kind, np.memmap) and value.mode not in (None, "c"):
            return os.path.abspath(value.filename), value.offset, value.shape, value.dtype.str
        if torch is not None and issubclass(kind, torch.Tensor):  # Its pickle holds an address.
            data = value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
            return str(value.dtype), tuple(value.shape), str(value.device), value.is_shared(), pickle.PickleBuffer(data)
        reduce = copyreg.dispatch_table.get(kind)  # type: ignore[attr-defined]
        reduced = reduce(value) if reduce else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        return (*reduced[:3], *(tuple(items or ()) for items in reduced[3:5]))


def _code(code: types.CodeType) -> tuple[Any, ...]:
    """What it does, without the line numbers that a new comment would change."""
    arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, *code.co_varnames
    return code.co_code, code.co_names, arguments, code.co_consts
