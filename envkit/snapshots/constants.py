"""Keeping the identity of objects that belong to a module, a class or a closure, such as sentinels.

An env's attributes may hold `WALL`, and its code may test `tile is WALL`. A snapshot stores such an object by value,
together with a key under which the env's code finds it. A restore looks that key up, and uses the object that is there.
"""

import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Iterator
from enum import Enum
from functools import lru_cache
from types import FunctionType, MethodType, ModuleType
from typing import Any

import gymnasium
import numpy as np

from envkit.extras import is_installed
from envkit.introspection import reflection
from envkit.introspection.reflection import attributes
from envkit.seeding import generators

# The module or class that holds the object; its name there; then indices, keys, attributes and closures' variables.
Key = tuple[Any, ...]

_LONGEST_KEY = 7
# Pickle keeps no identity for the first kinds, and needs no help with the next. A generator is the holder's own state.
_PASSED_OVER = (type(None), int, float, complex, np.generic, Enum, np.dtype, property, gymnasium.Env, gymnasium.Space)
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
            if isinstance(thing, (*_PASSED_OVER, *generators.KINDS, ModuleType)):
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
                if len(key) < _LONGEST_KEY and _may_hold_constants(thing):
                    self._holders += (thing, reflection.own_attribute(thing, "__dict__", None))
                    queue.extend(((*key, step), part) for step, part in reflection.parts(thing))

    def _named_by_function(self, function: FunctionType, key: Key) -> Iterator[tuple[Key, Any]]:
        # A root that a snapshot holds is saved with its closure, and a constructor's arguments become the object's own.
        if key and function.__name__ != "__init__":
            self._holders += function.__closure__ or ()
            yield from (((*key, name), value) for name, value in reflection.variables(function).items())
        for module, space in reflection.namespaces(function):
            self._spaces[module] = space
            for name in filter(space.__contains__, reflection.names(function.__code__)):
                self._globals[module, name] = space
                yield (module, name), space[name]


_remembered = lru_cache(maxsize=256)(_Survey)


@lru_cache(maxsize=256)
def _users_classes(kinds: tuple[type, ...]) -> tuple[type, ...]:
    return tuple(kind for kind in dict.fromkeys(kinds) if _is_users(kind, kind))


def _is_unchanged(before: Any, now: Any) -> bool:
    return before is now or (isinstance(before, (int, float)) and isinstance(now, (int, float)))


def _is_users(thing: Any, root: Any) -> bool:
    """Whether a class or a function is code of the env: the user's own, or of the same package as `root`."""
    module = reflection.module_of(thing)
    package = module.partition(".")[0]
    if package in reflection.TRUSTED or package in ("envkit", "gymnasium", "ale_py"):
        return False
    return package == reflection.package(root) or not is_installed(module)


def _may_hold_constants(thing: Any) -> bool:
    if isinstance(thing, (list, tuple, dict, set, frozenset)):
        return len(thing) <= reflection.WIDEST  # Nobody tests the identity of the entries of a big table.
    package = reflection.package(type(thing))
    return package == "functools" or package not in reflection.TRUSTED or type(thing).__name__.endswith("Namespace")


def contents(key: Key, thing: Any, copy: Any) -> Any:
    """What `refill` needs to make `thing` equal its stored `copy` again, in new containers. None if it cannot."""
    if not isinstance(thing, _CONTAINERS):
        is_fixed = isinstance(thing, (tuple, str, bytes, frozenset)) or not (attributes(thing) or attributes(copy))
        return None if is_fixed else attributes(copy)
    if len(key) > 2:  # What a global list holds at some index may by now be another thing altogether.
        return None
    if isinstance(thing, np.ndarray):
        return copy.copy() if thing.flags.writeable and (thing.shape, thing.dtype) == (copy.shape, copy.dtype) else None
    return dict(copy) if isinstance(copy, dict) else list(copy)


def refill(thing: Any, contents: Any) -> None:
    """Put back what an object held."""
    if isinstance(thing, np.ndarray):
        thing[...] = contents
    elif isinstance(thing, (list, deque, dict, set)):
        thing.clear()
        thing.extend(contents) if isinstance(thing, (list, deque)) else thing.update(contents)
    else:
        for name in attributes(thing).keys() - contents.keys():
            object.__delattr__(thing, name)
        for name, value in contents.items():
            object.__setattr__(thing, name, value)


def _named_by_class(kind: type) -> Iterator[tuple[Key, Any]]:
    for name, value in list(vars(kind).items()):
        if isinstance(value, property):
            yield from (((kind.__qualname__, name, side), getattr(value, side)) for side in ("fget", "fset"))
        elif isinstance(value, FunctionType) or not name.startswith(("__", "_abc_")):
            yield (f"{reflection.module_of(kind)}:{kind.__qualname__}", name), value
