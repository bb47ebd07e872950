"""Keeping the identity of objects that belong to a module, a class or a closure, such as sentinels.

An env's attributes may hold `WALL`, and its code may test `tile is WALL`. A snapshot stores such an object by value,
together with a key under which the env's code finds it. A restore looks that key up, and uses the object that is there.
"""

import copyreg
import gc
import operator
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from envkit.extras import is_installed
from envkit.snapshots import inspection

# The module or class that holds the object; its name there; then indices, keys, attributes and closures' variables.
Key = tuple[Any, ...]

_LONGEST_KEY, _WIDEST = 7, 4096  # Big tables are data. Nobody tests the identity of their entries.
# Pickle keeps no identity for the first kinds, and needs no help with the next. A generator is the holder's own state.
_PASSED_OVER = (type(None), int, float, complex, np.generic, Enum, np.dtype, property, gymnasium.Env, gymnasium.Space)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_CONTAINERS = (list, dict, set, deque, np.ndarray)


def table(kinds: tuple[type, ...], code: list[Any], held: Callable[[], set[int]]) -> list[tuple[Any, Key, Any]]:
    """The constants that a pickle holds, each with a class or a function that leads to it, and its key there.

    `kinds` are the types of its objects, `code` is its classes and functions, and `held` returns the ids of all in it.
    """
    classes = _users_classes((*kinds, *(thing for thing in code if isinstance(thing, type))))
    functions = tuple(thing for thing in code if not isinstance(thing, type) and _is_users(thing, thing))
    if not classes and not functions:
        return []
    ids = held()
    found: dict[int, tuple[Any, Key, Any]] = {}
    # A function is not remembered, since its closure may hold the env.
    for survey in (_remembered(classes).refreshed(), _Survey(functions)):
        for root in survey.roots if not ids.isdisjoint(survey.ids) else ():
            for key, thing in named_by(root).items():
                if id(thing) in ids:
                    found.setdefault(id(thing), (root, key, thing))
    return list(found.values())


def named_by(root: Any) -> dict[Key, Any]:
    """The objects that the code of a class or a function names, and those inside them."""
    return (_remembered((root,)).refreshed() if isinstance(root, type) else _Survey((root,))).by_key


@lru_cache(maxsize=256)
def words(kind: type) -> dict[int, str]:
    """The interned strings among the constants of a class, by id. Interning them again keeps their identity."""
    things = named_by(kind).values()
    return {id(word): word for word in things if type(word) is str and word.isidentifier() and sys.intern(word) is word}


class _Survey:
    """The objects that the code of `roots` leads to. Finding them is slow, and checking that they are there is not."""

    def __init__(self, roots: tuple[Any, ...]) -> None:
        self.roots = roots
        self._holders: list[Any] = []  # The containers, cells and classes that were looked into.
        self._spaces: dict[str, dict[str, Any]] = {}  # The same for modules, of which only some names matter.
        self._globals: dict[tuple[str, str], dict[str, Any]] = {}
        self._seen: dict[int, Any] = {}
        pairs = [pair for root in roots for pair in self._walk(root)]
        first: dict[Key, Any] = {}
        ambiguous = {key for key, thing in pairs if first.setdefault(key, thing) is not thing}
        self.by_key = {key: thing for key, thing in first.items() if key not in ambiguous}
        self.ids = {id(thing) for _, thing in pairs}
        self._contents = self._read()

    def refreshed(self) -> "_Survey":
        """Look again if anything but a number has been replaced, added or removed, and return this survey."""
        before, now = self._contents, self._read()
        alike = all(map(operator.is_, before[0], now[0])) or all(map(_is_unchanged, before[0], now[0]))
        if not alike or before[1:] != now[1:]:
            vars(self).update(vars(_Survey(self.roots)))
        return self

    def _read(self) -> tuple[list[Any], int, list[int]]:
        things = gc.get_referents(*self._holders) + [space.get(name) for (_, name), space in self._globals.items()]
        return things, len(things), list(map(len, self._spaces.values()))

    def _walk(self, root: Any) -> Iterator[tuple[Key, Any]]:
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
            if id(thing) in self._seen:
                continue
            self._seen[id(thing)] = thing
            if isinstance(thing, type):
                if _is_users(thing, root):
                    self._holders += gc.get_referents(vars(thing))
                    queue.extend(_named_by_class(thing))
                queue.extend(((), base) for base in thing.__bases__)
            elif is_code:
                queue.extend(self._named_by_function(thing, key) if _is_users(thing, root) else ())
            else:
                queue.append(((), type(thing)))
                if len(key) < _LONGEST_KEY and (parts := _parts(thing)) is not None:
                    self._holders += (thing, inspection.own_attribute(thing, "__dict__", None))
                    queue.extend(((*key, step), part) for step, part in parts)

    def _named_by_function(self, function: FunctionType, key: Key) -> Iterator[tuple[Key, Any]]:
        names = inspection.names(function.__code__)
        own = inspection.closed_over(function) | (function.__kwdefaults__ or {})
        own |= {str(index): value for index, value in enumerate(function.__defaults__ or ())}
        # A root that a snapshot holds is saved with its closure, and a constructor's arguments become the object's own.
        if key and function.__name__ != "__init__":
            self._holders += function.__closure__ or ()
            yield from (((*key, name), value) for name, value in own.items())
        spaces = [(inspection.module_of(function), function.__globals__)]
        held: tuple[Any, ...] = (*own.values(), *map(sys.modules.get, names))  # It may import a module as it runs.
        spaces += [(module.__name__, vars(module)) for module in held if _may_hold_constants(module)]
        for module, space in spaces:  # The list grows, for names such as `game.tiles.WALL`.
            self._spaces[module] = space
            for name in filter(space.__contains__, names):
                value = space[name]
                if not isinstance(value, ModuleType):
                    self._globals[module, name] = space
                    yield (module, name), value
                elif _may_hold_constants(value) and all(vars(value) is not known for _, known in spaces):
                    spaces.append((value.__name__, vars(value)))


_remembered = lru_cache(maxsize=256)(_Survey)


@lru_cache(maxsize=256)
def _users_classes(kinds: tuple[type, ...]) -> tuple[type, ...]:
    return tuple(kind for kind in dict.fromkeys(kinds) if _is_users(kind, kind))


def _is_unchanged(before: Any, now: Any) -> bool:
    return before is now or (isinstance(before, (int, float)) and isinstance(now, (int, float)))


def _is_users(thing: Any, root: Any) -> bool:
    """Whether a class or a function is code of the env: the user's own, or of the same package as `root`."""
    module = inspection.module_of(thing)
    package = module.partition(".")[0]
    if package in inspection.TRUSTED or package in ("envkit", "gymnasium", "ale_py"):
        return False
    return package == inspection.package(root) or not is_installed(module)


def _may_hold_constants(module: Any) -> bool:
    return isinstance(module, ModuleType) and module.__name__.partition(".")[0] not in inspection.TRUSTED


def can_refill(key: Key, thing: Any, copy: Any) -> bool:
    """Whether `thing`, which has changed since the snapshot, can be given the contents of `copy` again."""
    if isinstance(thing, np.ndarray):
        return len(key) == 2 and thing.flags.writeable and (thing.shape, thing.dtype) == (copy.shape, copy.dtype)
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


def _parts(thing: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(thing, (list, tuple, dict, set, frozenset)) and len(thing) > _WIDEST:
        return None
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
    return _attributes(thing).items() if plain else None


def _attributes(thing: Any) -> dict[str, Any]:
    slots = copyreg._slotnames(type(thing))  # type: ignore[attr-defined]
    found = dict(inspection.own_attribute(thing, "__dict__", {}))
    return found | {name: getattr(thing, name) for name in slots if hasattr(thing, name)}
