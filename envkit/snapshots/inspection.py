"""Reading classes and functions: where they come from, what they touch, and their counterparts in another env."""

from __future__ import annotations

import dis
import gc
import hashlib
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from envkit.common.errors import SnapshotError

_SCRIPTS = ("__main__", "__mp_main__")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


def module_of(thing: Any) -> str:
    """The module of a class or function. A script has one name, in workers too."""
    module = getattr(thing, "__module__", None) or "__main__"
    return "__main__" if module in _SCRIPTS else module


def package(thing: Any) -> str:
    """The top-level package of a class or function."""
    return module_of(thing).partition(".")[0]


def from_library(thing: Any) -> bool:
    """Whether a class or function is Gymnasium's or envkit's."""
    return package(thing) in ("envkit", "gymnasium")


def origin(kind: type) -> str:
    """Where a class comes from. A library may move its classes between modules."""
    return package(kind) if from_library(kind) else module_of(kind)


def lookup(module: str, qualname: str) -> Any:
    """What a dotted name means in a loaded module, or None."""
    found: Any = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, name, None)
    return found


def is_local(thing: Any) -> bool:
    """Whether another process cannot import this class or function by name."""
    return module_of(thing) == "__main__" or lookup(thing.__module__, thing.__qualname__) is not thing


def fingerprint(code: CodeType) -> str:
    """A digest of what a function does, wherever in its file it stands."""

    def constant(value: Any) -> str:
        if isinstance(value, CodeType):
            return fingerprint(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    constants = [constant(value) for value in code.co_consts if not (isinstance(value, str) and "<locals>" in value)]
    parts = (code.co_name, code.co_code, code.co_names, code.co_freevars, code.co_argcount, constants)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def fixed_cells(function: FunctionType) -> dict[str, CellType]:
    """The variables that a function closes over and never assigns."""
    assigned = {step.argval for step in _instructions(function.__code__) if step.opname == "STORE_DEREF"}
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell for name, cell in cells if name not in assigned}


@lru_cache(maxsize=256)
def set_above(kind: type, method: str) -> frozenset[str]:
    """The attributes assigned by a user's classes that derive from the one which defines `method`."""
    names: set[str] = set()
    for base in kind.__mro__:
        if method in vars(base) or from_library(base):
            break
        for function in _methods(base):
            names |= {step.argval for step in _instructions(function.__code__) if step.opname == "STORE_ATTR"}
    return frozenset(names)


def refuse_global_generator(thing: type | FunctionType) -> None:
    """Raise if a function, or a method of a class, draws from a generator that belongs to no env."""
    if isinstance(thing, type):
        _refuse_in_class(thing)
    elif not from_library(thing) and (name := _global_draw(thing, set())):
        raise SnapshotError(
            f"{thing.__qualname__} draws from {name}, a random generator outside the env, so it would not "
            "replay exactly. Draw from the env's np_random, or define envkit_snapshot and envkit_restore."
        )


@lru_cache(maxsize=256)
def _refuse_in_class(kind: type) -> None:
    for method in (method for base in kind.__mro__ for method in _methods(base)):
        if method.__name__ != "__init__" and "render" not in method.__name__:
            refuse_global_generator(method)


def _global_draw(function: FunctionType, seen: set[FunctionType]) -> str | None:
    seen.add(function)
    value, name = None, ""
    for step in _instructions(function.__code__):
        if step.opname == "LOAD_GLOBAL":
            value, name = function.__globals__.get(step.argval), step.argval
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
            value, name = getattr(value, step.argval, None), f"{name}.{step.argval}"
        else:
            value = None
            continue
        method = type(value).__name__ in ("method", "builtin_function_or_method")
        if isinstance(value.__self__ if method else value, _GENERATORS) and not name.endswith("seed"):  # type: ignore[union-attr]
            return name
        helper = isinstance(value, FunctionType) and value.__module__ == function.__module__ and value not in seen
        if helper and (found := _global_draw(value, seen)):  # type: ignore[arg-type]
            return found
    return None


def reachable(roots: Iterable[Any], module: str) -> Iterator[Any]:
    """The classes and functions that `roots` lead to, nearest first. Only local code and `module`'s is entered."""
    queue, seen = deque(roots), {}
    while queue:
        thing = queue.popleft()
        if id(thing) in seen or isinstance(thing, ModuleType):
            continue
        seen[id(thing)] = thing
        if not isinstance(thing, (type, FunctionType)):
            queue.extend(filter(_leads_on, gc.get_referents(thing)))
        elif module_of(thing) == module or is_local(thing):
            yield thing
            if isinstance(thing, type):
                queue.extend((*vars(thing).values(), *thing.__bases__))
            else:
                queue.extend((thing.__closure__, thing.__defaults__, thing.__kwdefaults__))
                queue.extend(thing.__globals__.get(name) for code in codes(thing.__code__) for name in code.co_names)
        elif isinstance(thing, type):
            queue.extend(thing.__bases__)


def codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of the functions defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


def _leads_on(thing: Any) -> bool:
    return not isinstance(thing, (int, float, str, bytes))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    return (step for part in codes(code) for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG")


def _methods(kind: type) -> list[FunctionType]:
    found = [m.fget if isinstance(m, property) else m for m in vars(kind).values()]
    found = [m.__func__ if isinstance(m, (staticmethod, classmethod)) else m for m in found]
    return [method for method in found if isinstance(method, FunctionType)]
