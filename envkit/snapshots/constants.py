"""Keeping the identity of objects that belong to a module, a class or a closure, such as sentinels.

An env's attributes may hold `WALL`, and its code may test `tile is WALL`. A snapshot stores such an object by value,
together with a key under which the env's code finds it. A restore looks that key up, and uses the object that is there.
"""

from __future__ import annotations

import copyreg
import random
from collections import deque
from collections.abc import Container, Iterable, Iterator
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from envkit.snapshots import inspection

# The module or class that holds the object; its name there; then indices, keys, attributes and closures' variables.
Key = tuple[Any, ...]

_LONGEST_KEY, _WIDEST = 7, 4096  # Big tables are data. Nobody tests the identity of their entries.
# Pickle keeps no identity for the first kinds, and needs no help with the next. A generator is the holder's own state.
_PASSED_OVER = (type(None), int, float, complex, np.generic, Enum, np.dtype, property, gymnasium.Env, gymnasium.Space)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, dict, set, deque, np.ndarray)


def table(roots: Iterable[Any], held: Container[int]) -> list[tuple[Any, Key, Any]]:
    """The constants of these classes and functions whose ids are in `held`, each with a root and its key there."""
    seen: dict[int, Any] = {}  # Most roots have none, and they share much of their code.
    found: dict[int, tuple[Any, Key, Any]] = {}
    for root in roots:
        if _is_users(root, root) and [key for key, thing in _walk(root, seen) if id(thing) in held]:
            for key, thing in named_by(root).items():
                if id(thing) in held:
                    found.setdefault(id(thing), (root, key, thing))
    return list(found.values())


def named_by(root: Any) -> dict[Key, Any]:
    """The objects that the code of a class or a function names, and those inside them."""
    found: dict[Key, Any] = {}
    ambiguous = {key for key, thing in _walk(root, {}) if found.setdefault(key, thing) is not thing}
    return {key: thing for key, thing in found.items() if key not in ambiguous}


def _walk(root: Any, seen: dict[int, Any]) -> Iterator[tuple[Key, Any]]:
    queue: deque[tuple[Key, Any]] = deque([((), root)])
    while queue:
        key, thing = queue.popleft()
        if isinstance(thing, (staticmethod, classmethod, MethodType)):
            thing = thing.__func__
        if isinstance(thing, (*_PASSED_OVER, *_GENERATORS, ModuleType)):
            continue
        is_code = isinstance(thing, (type, FunctionType))
        if not is_code:
            yield key, thing
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        if isinstance(thing, type):
            queue.extend(_named_by_class(thing) if _is_users(thing, root) else ())
            queue.extend(((), base) for base in thing.__bases__)
        elif is_code:
            queue.extend(_named_by_function(thing, key) if _is_users(thing, root) else ())
        else:
            queue.append(((), type(thing)))
            queue.extend(((*key, step), part) for step, part in (_parts(thing) if len(key) < _LONGEST_KEY else ()))


def _is_users(thing: Any, root: Any) -> bool:
    """Whether a class or a function is code of the env: the user's own, or of the same package as `root`."""
    module = inspection.module_of(thing)
    package = module.partition(".")[0]
    if package in inspection.TRUSTED or package in ("envkit", "gymnasium"):
        return False
    return package == inspection.package(root) or not inspection.is_installed(module)


def _may_hold_constants(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] not in inspection.TRUSTED


def can_refill(key: Key, thing: Any, copy: Any) -> bool:
    """Whether `thing`, which has changed since the snapshot, can be given the contents of `copy` again."""
    if isinstance(thing, np.ndarray) and not (
        thing.flags.writeable and (thing.shape, thing.dtype) == (copy.shape, copy.dtype)
    ):
        return False
    if isinstance(thing, _CONTAINERS):
        return len(key) == 2  # What a global list holds at some index may by now be another thing altogether.
    return not isinstance(thing, (tuple, str, bytes, frozenset)) and bool(_attributes(thing) or _attributes(copy))


def contents(thing: Any) -> Any:
    """What `refill` needs, in new containers."""
    if isinstance(thing, np.ndarray):
        return thing.copy()
    if isinstance(thing, _CONTAINERS):
        return dict(thing) if isinstance(thing, dict) else list(thing)
    return _attributes(thing)


def refill(thing: Any, contents: Any) -> None:
    """Put back what an object held."""
    if isinstance(thing, np.ndarray):
        thing[...] = contents
    elif isinstance(thing, (list, deque, dict, set)):
        thing.clear()
        thing.extend(contents) if isinstance(thing, (list, deque)) else thing.update(contents)
    else:
        for name in _attributes(thing).keys() - contents.keys():
            object.__delattr__(thing, name)
        for name, value in contents.items():
            object.__setattr__(thing, name, value)


def _named_by_class(kind: type) -> Iterator[tuple[Key, Any]]:
    for name, value in list(vars(kind).items()):
        if isinstance(value, property):
            yield from (((kind.__qualname__, name, side), getattr(value, side)) for side in ("fget", "fset"))
        elif isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")):
            yield (f"{inspection.module_of(kind)}:{kind.__qualname__}", name), value


def _named_by_function(function: FunctionType, key: Key) -> Iterator[tuple[Key, Any]]:
    names = inspection.names(function.__code__)
    own = inspection.closed_over(function) | (function.__kwdefaults__ or {})
    own |= {str(index): value for index, value in enumerate(function.__defaults__ or ())}
    # A root that a snapshot holds is saved with its closure, and what a constructor is given becomes the object's own.
    if key and function.__name__ != "__init__":
        yield from (((*key, name), value) for name, value in own.items())
    spaces = [(inspection.module_of(function), function.__globals__)]
    modules = [value for value in (*own.values(), *inspection.imported(function)) if isinstance(value, ModuleType)]
    spaces += [(module.__name__, vars(module)) for module in modules if _may_hold_constants(module)]
    for module, space in spaces:  # The list grows, for names such as `game.tiles.WALL`.
        for name in filter(space.__contains__, names):
            value = space[name]
            if not isinstance(value, ModuleType):
                yield (module, name), value
            elif _may_hold_constants(value) and all(vars(value) is not known for _, known in spaces):
                spaces.append((value.__name__, vars(value)))


def _parts(thing: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(thing, (list, tuple, dict, set, frozenset)) and len(thing) > _WIDEST:
        return ()
    if isinstance(thing, (list, tuple)):
        return list(enumerate(thing))
    if isinstance(thing, (set, frozenset)):  # Its order is no key, so each member goes by what it holds.
        return [(repr(_attributes(member) or member), member) for member in thing]
    if isinstance(thing, dict):
        keys = [(f"key {index}", key) for index, key in enumerate(thing) if not isinstance(key, str)]
        return keys + [(key if type(key) is str else index, item) for index, (key, item) in enumerate(thing.items())]
    if inspection.package(type(thing)) == "functools":  # A partial, or a cached function.
        return [(name, getattr(thing, name, None)) for name in ("__wrapped__", "func", "args", "keywords")]
    plain = inspection.package(type(thing)) not in inspection.TRUSTED or type(thing).__name__.endswith("Namespace")
    return _attributes(thing).items() if plain else ()


def _attributes(thing: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(thing))  # type: ignore[attr-defined]
    found = dict(inspection.own_attribute(thing, "__dict__", {}))
    return found | {name: getattr(thing, name) for name in slots if hasattr(thing, name)}
