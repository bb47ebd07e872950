"""Reading classes, functions and objects: where they come from, what they name, and what they hold."""

import copyreg
import dis
import gc
import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from types import BuiltinMethodType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from envkit.extras import is_installed

WIDEST = 4096  # A container with more entries is data.
_LINKED = (MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
_LINKS = ("__wrapped__", "func", "args", "keywords", "__self__", "__func__", "fget")
# Packages that hold no env's code, and whose custom pickling leaves out only what they can work out again.
TRUSTED = frozenset({*sys.stdlib_module_names, "numpy", "scipy", "pandas", "torch", "jax", "networkx"}) - {"__main__"}


def module_of(thing: Any) -> str:
    """The module of a class or function. A script has one name, in workers too."""
    module = getattr(thing, "__module__", None) or "__main__"
    if not isinstance(module, str):  # The type of Cython's functions has a descriptor for its instances here.
        module = "builtins"
    return "__main__" if module == "__mp_main__" else module


def package(thing: Any) -> str:
    """The top-level package of a class or function."""
    return module_of(thing).partition(".")[0]


def from_library(thing: Any) -> bool:
    """Whether a class or function is Gymnasium's or envkit's."""
    return package(thing) in ("envkit", "gymnasium")


def derives(kind: type, module: str, name: str) -> bool:
    """`issubclass`, without importing a library that is not in use."""
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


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

    values = [constant(value) for value in code.co_consts if not (isinstance(value, str) and "<locals>" in value)]
    parts = (code.co_name, code.co_code, code.co_names, code.co_freevars, code.co_argcount, values)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]


def closed_over(function: FunctionType) -> dict[str, Any]:
    """The variables that a function closes over, such as the method inside a decorator."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            found[name] = cell.cell_contents
    return found


def variables(function: FunctionType) -> dict[str, Any]:
    """What a function holds: the variables that it closes over, and its defaults."""
    defaults = {str(index): value for index, value in enumerate(function.__defaults__ or ())}
    return closed_over(function) | (function.__kwdefaults__ or {}) | defaults


def namespaces(function: FunctionType) -> list[tuple[str, dict[str, Any]]]:
    """A function's globals and those of the modules that it names, less the `TRUSTED`, each with its module's name."""

    def of_modules(values: Iterable[Any]) -> list[tuple[str, dict[str, Any]]]:
        spaces = (own_attribute(value, "__dict__", {}) for value in values if issubclass(type(value), ModuleType))
        named = ((space.get("__name__", ""), space) for space in spaces)
        return [(name, space) for name, space in named if name.split(".")[0] not in TRUSTED or not is_installed(name)]

    used = names(function.__code__)
    held = (*variables(function).values(), *map(sys.modules.get, used))  # It may import a module as it runs.
    found = [(module_of(function), function.__globals__), *of_modules(held)]
    for _, space in found:  # The list grows, for names such as `game.tiles.WALL`.
        found += [new for new in of_modules(map(space.get, used)) if all(new[1] is not old for _, old in found)]
    return found


def attributes(thing: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    found = dict(own_attribute(thing, "__dict__", {}))
    for name in copyreg._slotnames(type(thing)):  # type: ignore[attr-defined]
        with suppress(AttributeError):
            found[name] = object.__getattribute__(thing, name)
    return found


def parts(thing: Any) -> list[tuple[Any, Any]]:
    """What an object holds, up to `WIDEST` entries, each with its index, key or attribute. Snapshots store those."""
    kind = type(thing)
    if issubclass(kind, list | tuple | deque):
        return list(enumerate(islice(thing, WIDEST)))
    if issubclass(kind, set | frozenset):  # Its order is no key, so each member goes by what it holds.
        return [(repr(attributes(member) or member), member) for member in islice(thing, WIDEST)]
    if issubclass(kind, dict):
        entries = list(enumerate(islice(dict.items(thing), WIDEST)))
        keys = [(f"key {index}", key) for index, (key, _) in entries if not isinstance(key, str)]
        return keys + [(key if type(key) is str else index, item) for index, (key, item) in entries]
    if issubclass(kind, _LINKED) or package(kind) == "functools":
        return [(name, getattr(thing, name, None)) for name in _LINKS]
    return list(attributes(thing).items())


def methods(kinds: Iterable[type]) -> list[FunctionType]:
    """The functions that these classes define, those behind properties included."""
    members = (m.fget if isinstance(m, property) else m for kind in kinds for m in vars(kind).values())
    functions = (m.__func__ if isinstance(m, (staticmethod, classmethod)) else m for m in members)
    return [function for function in functions if isinstance(function, FunctionType)]


@lru_cache(maxsize=256)
def assigned(kinds: tuple[type, ...], outside: str | None = None) -> frozenset[str]:
    """The attributes that the methods of these classes assign, less the method called `outside`."""
    chosen = (method for method in methods(kinds) if method.__name__ != outside)
    return frozenset(name for method in chosen for name in operands(method.__code__, "STORE_ATTR"))


def operands(code: CodeType, operation: str) -> set[str]:
    """The names that `code`, and the functions defined inside it, use in this bytecode operation."""
    return {step.argval for part in codes(code) for step in dis.get_instructions(part) if step.opname == operation}


def own_attribute(layer: Any, name: str, default: Any) -> Any:
    """`getattr`, less what a wrapper's `__getattr__` would fetch from the layers inside it."""
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def reachable(roots: Iterable[Any], module: str) -> Iterator[Any]:
    """The classes and functions that `roots` lead to, nearest first. Only local code and `module`'s is entered."""
    queue, seen = deque(roots), {}
    while queue:
        thing = queue.popleft()
        if id(thing) in seen or isinstance(thing, ModuleType):
            continue
        seen[id(thing)] = thing
        if not isinstance(thing, (type, FunctionType)):
            queue.extend(part for part in gc.get_referents(thing) if not isinstance(part, (int, float, str, bytes)))
        elif module_of(thing) == module or is_local(thing):
            yield thing
            if isinstance(thing, type):
                queue.extend((*vars(thing).values(), *thing.__bases__))
            else:
                queue.extend((*variables(thing).values(), *map(thing.__globals__.get, names(thing.__code__))))
        elif isinstance(thing, type):
            queue.extend(thing.__bases__)


def codes(code: CodeType) -> Iterator[CodeType]:
    """`code`, and the code of the functions defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes(constant)


@lru_cache(maxsize=4096)
def names(code: CodeType) -> tuple[str, ...]:
    """The globals, attributes and modules that `code` names."""
    return tuple(dict.fromkeys(name for part in codes(code) for name in part.co_names))
