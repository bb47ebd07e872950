"""Finding the generators and spaces that an env can reach in its arguments, closures, classes and modules."""

import copyreg
import functools
import itertools
import random
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.envs.registration import load_env_creator

from envkit.extras import is_installed
from envkit.seeding import generators

_WIDEST, _MOST_VALUES = 4096, 20_000  # Larger tables are data, and would be searched again for each env.
_ATOMS = frozenset({int, float, bool, bytes, type(None), np.ndarray})
_HOLDERS = frozenset({"argparse", "collections", "functools", "types"})  # Their objects hold the user's values.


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
    code, module = item.value, getattr(item.value, "__module__", None)
    package = module.partition(".")[0] if isinstance(module, str) else ""
    wanted = package == item.package or (isinstance(code, type) and is_env(code))
    if package in ("envkit", "gymnasium") or (is_installed(str(module)) and not wanted):
        return
    if isinstance(code, type):
        yield from (Found(name, value, True, package) for name, value in list(vars(code).items()))
        yield from (Found("", base, True, package) for base in code.__bases__)
        return
    own = {**dict(enumerate(code.__defaults__ or ())), **(code.__kwdefaults__ or {})}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            own[name] = cell.cell_contents
    yield from (Found(str(name), value, item.in_code, package) for name, value in own.items())
    yield from (Found("", constant) for constant in code.__code__.co_consts if type(constant) is str)
    names = _names(code.__code__)
    modules = [value for value in (*own.values(), *map(sys.modules.get, names)) if type(value) is ModuleType]
    namespaces = [code.__globals__, *map(vars, modules)]
    for namespace in namespaces:  # The list grows, for names such as `game.dice.RNG`.
        for name in filter(namespace.__contains__, names):
            if type(value := namespace[name]) is not ModuleType:
                yield Found(name, value, True, package)
            elif all(vars(value) is not known for known in namespaces):
                namespaces.append(vars(value))


def _held_by(item: Found) -> list[Found]:
    value, kind = item.value, type(item.value)
    if issubclass(kind, list | tuple | deque | dict):
        entries = dict.items(value) if issubclass(kind, dict) else enumerate(value)
        parts = [(key if type(key) is str else item.name, part) for key, part in itertools.islice(entries, _WIDEST)]
        kinds = (np.random.Generator, np.random.RandomState, random.Random)
        table = sum(name == item.name and issubclass(type(part), kinds) for name, part in parts)
        return [item._replace(name=name, value=part, table=table) for name, part in parts if type(part) not in _ATOMS]
    parts = [("", kind)]
    package = str(kind.__module__).partition(".")[0]
    if issubclass(kind, MethodType | BuiltinMethodType | functools.partial | property | staticmethod | classmethod):
        links = ("__self__", "__func__", "func", "args", "keywords", "fget")
        parts = [(item.name, getattr(value, link, None)) for link in links]
    elif not is_env(kind) and (package not in sys.stdlib_module_names or package in _HOLDERS):
        for name in ("__dict__", *copyreg._slotnames(kind)):  # type: ignore[attr-defined]
            with suppress(AttributeError):
                parts.append((name, object.__getattribute__(value, name)))
    return [item._replace(name=name, value=part, table=0) for name, part in parts]


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and modules that `code` names, with the functions defined inside it."""
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
