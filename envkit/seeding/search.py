"""Finding the generators and spaces that an env can reach in its arguments, closures, classes and modules."""

import functools
import itertools
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envkit.extras import is_installed
from envkit.introspection import reflection
from envkit.seeding import generators

_MOST_VALUES = 20_000  # The rest is data, and would be searched again for each env.
_ATOMS = frozenset({int, float, bool, bytes, type(None), np.ndarray, set, frozenset, ModuleType})
_DATA = _ATOMS | {str, EnvSpec, *np.sctypeDict.values()}
# The objects of the other standard modules, such as loggers and threads, hold no values of the user's.
_OPAQUE = sys.stdlib_module_names - {"argparse", "builtins", "collections", "functools", "types"}


class Found(NamedTuple):
    """A value, with the variable, key or attribute that holds it.

    Attributes:
        in_code: Whether a module or a class leads to it, so that it belongs to the whole process.
        package: That of the code which leads to it.
        table: The length of the list of generators that it is an item of, or 0.
    """

    name: str
    value: Any
    in_code: bool = False
    package: str = ""
    table: int = 0


def search(roots: Iterable[Any], follow_ids: bool = False) -> list[Found]:
    """Every generator and space that `roots` lead to, nearest first, less the process's own.

    With `follow_ids`, a registered id leads to its env's class, whose module is imported. Nothing else is run.
    """
    queue = deque(Found("", root) for root in roots)
    seen: dict[tuple[int, bool], Any] = {}
    found, values = [], itertools.count()
    known = set(map(id, generators.global_generators().values()))
    while queue:
        item = queue.popleft()
        kind, key = type(item.value), (id(item.value), item.in_code)
        if kind in _ATOMS or key in seen or key[0] in known:
            continue
        seen[key] = item.value
        if kind is str:
            queue.extend(_registered(item.value) if follow_ids and item.value in gymnasium.registry else ())
            continue
        if generators.is_generator(kind) or issubclass(kind, Space):
            found.append(item)
        if issubclass(kind, np.random.Generator):
            queue.appendleft(item._replace(value=item.value.bit_generator))
        elif issubclass(kind, type | FunctionType):
            queue.extend(_named_by_code(item))
        elif not (generators.is_generator(kind) or (item.in_code and issubclass(kind, Space))):
            queue.extend(_held_by(item) if next(values) < _MOST_VALUES else ())
    return found


def shared(found: Iterable[Found], own: frozenset[int], taken: Iterable[str] = ()) -> dict[str, Any]:
    """The generators in `found`, less those whose origin is in `own`, under names that snapshots store."""
    chosen, names = {}, set(taken)
    for item in {id(item.value): item for item in found if not isinstance(item.value, Space)}.values():
        if not own or generators.origin(item.value) not in own:
            name = next(name for count in itertools.count() if (name := f"{item.name} {count}") not in names)
            chosen[name] = item.value
            names.add(name)
    return chosen


def own_generators(roots: Sequence[Any]) -> list[frozenset[int]]:
    """For each env's root, the origins of the generators that the user gave to that env alone.

    No other root leads to those, or they are in a list that has one for each of several different roots.
    """
    searched = {key: search([root]) for key, root in {id(root): root for root in roots}.items()}
    found = [[item for item in searched[id(root)] if not isinstance(item.value, Space)] for root in roots]
    holders = Counter(key for items in found for key in {id(item.value) for item in items})
    holders.update(id(item.value) for items in searched.values() for item in items if item.in_code)
    distinct = len(searched) == len(roots) > 1
    origin = functools.cache(generators.origin)
    return [
        frozenset(origin(i.value) for i in items if holders[id(i.value)] == 1 or (distinct and i.table >= len(roots)))
        for items in found
    ]


def held_generators(root: Any) -> dict[tuple[Any, ...], Any]:
    """The generators in an object's own data, less the process's, by the steps that lead to each and its class."""
    found, seen = {}, set(map(id, generators.global_generators().values()))
    queue: list[tuple[tuple[Any, ...], Any]] = [((), root)]
    for path, value in queue:  # It grows, and keeps each id in use.
        if id(value) in seen or issubclass(kind := type(value), type):
            continue
        seen.add(id(value))
        if generators.is_generator(kind):
            found[(*path, kind)] = value
        elif issubclass(kind, np.random.Generator):
            queue.append((path, value.bit_generator))
        else:
            parts = reflection.variables(value).items() if kind is FunctionType else _parts(value)
            queue += [((*path, step), part) for step, part in parts if type(part) not in _DATA]
    return found


def is_env(kind: type) -> bool:
    """Whether `kind` is a class of env or wrapper, of any library."""
    return hasattr(kind, "reset") and hasattr(kind, "step") and hasattr(kind, "unwrapped")


def _registered(id: str) -> Iterator[Found]:
    spec = gymnasium.registry[id]
    with suppress(Exception):  # If the env is built from this id, that raises it.
        if not str(spec.entry_point).startswith(("gymnasium.", "ale_py.")):
            yield Found("", load_env_creator(spec.entry_point) if type(spec.entry_point) is str else spec.entry_point)
        yield Found("", spec.kwargs, in_code=True)


def _named_by_code(item: Found) -> Iterator[Found]:
    """What a class or a function names, if it is the user's, an env's, or of the same package as the env."""
    code, package = item.value, reflection.package(item.value)
    wanted = package == item.package or (isinstance(code, type) and is_env(code))
    if reflection.from_library(code) or (is_installed(reflection.module_of(code)) and not wanted):
        return
    if isinstance(code, type):
        yield from (Found(name, value, True, package) for name, value in list(vars(code).items()))
        yield from (Found("", base, True, package) for base in code.__bases__)
        return
    yield from (Found(name, value, item.in_code, package) for name, value in reflection.variables(code).items())
    yield from (Found("", constant) for constant in code.__code__.co_consts if type(constant) is str)
    names = reflection.names(code.__code__)
    for _, space in reflection.namespaces(code):
        yield from (Found(name, space[name], True, package) for name in names if name in space)


def _held_by(item: Found) -> list[Found]:
    kind = type(item.value)
    parts = [] if is_env(kind) else _parts(item.value)
    table = sum(type(step) is int and issubclass(type(part), generators.KINDS) for step, part in parts)
    return [
        item._replace(name=step if type(step) is str else item.name, value=part, table=table)
        for step, part in (("", kind), *parts)
        if type(part) not in _ATOMS
    ]


def _parts(value: Any) -> list[tuple[Any, Any]]:
    opaque = reflection.package(type(value)) in _OPAQUE and is_installed(type(value).__module__)
    return [] if opaque else reflection.parts(value)
