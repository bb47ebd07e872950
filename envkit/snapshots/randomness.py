"""Finding code that draws from a random generator which belongs to no env, and which a snapshot would miss."""

from __future__ import annotations

import inspect
import random
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from gymnasium import Space

from envkit.errors import SnapshotError
from envkit.snapshots import inspection, streams

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_SAVED_SPACES = ("observation_space", "action_space")
_RENDERS = re.compile(r"(^|_)render")
ADVICE = "Draw from the env's np_random, or build the env with isolate_rng=True, which covers np.random and random."


def make_generator(owner: Any) -> None:
    """Make now the generator that a space or an env would make on first use, so that every replay draws alike."""
    if inspection.own_attribute(owner, "_np_random", False) is None:
        owner._np_random = np.random.default_rng()


def refuse_in_function(function: FunctionType, isolated: bool) -> None:
    """Raise if a function that is saved draws from outside. What it closes over is saved with it."""
    if not inspection.from_library(function):
        _refuse(function, _Search(None, isolated).draw(function, {}))


@lru_cache(maxsize=256)
def refuse_in_class(kind: type, bases: tuple[type, ...] | None, isolated: bool) -> None:
    """Raise if a method of `kind`, or of those `bases` of it alone, draws from outside once the object is built."""
    search = _Search(kind, isolated)
    methods = [m for base in bases or kind.__mro__ for m in inspection.methods(base) if not inspection.from_library(m)]
    # A method that renders is searched only if another one uses it.
    searched = [m for m in methods if m.__name__ != "__init__" and not _RENDERS.search(m.__name__)]
    for method in searched:
        _refuse(method, search.draw(method, inspection.closed_over(method)))
        used = set(inspection.names(method.__code__)) - {"__init__"}
        searched += [m for m in methods if m.__name__ in used and m not in searched]


def _refuse(function: FunctionType, name: str | None) -> None:
    if name:
        raise SnapshotError(
            f"{function.__qualname__} draws from {name}, a random generator outside the env, so it would not "
            f"replay exactly. {ADVICE}"
        )


class _Search:
    """Follows the names in a function, and in the user's functions and classes that it names. Nothing is run."""

    def __init__(self, owner: type | None, isolated: bool) -> None:
        self._own = (streams.NUMPY, streams.PYTHON) if isolated else ()
        self._bases = () if owner is None else owner.__mro__
        self._seen: set[FunctionType] = set()
        # Class attributes that no instance replaces with one of its own.
        own = {*inspection.assigned(self._bases), *_SAVED_SPACES}
        self._shared = {
            name: value
            for base in reversed(self._bases)
            for name, value in vars(base).items()
            if name not in own and (isinstance(value, (Space, ModuleType)) or _draws(value, self._own))
        }

    def draw(self, function: FunctionType, variables: dict[str, Any]) -> str | None:
        """The name of the first generator that `function` reaches, given the values of some of its variables."""
        if function in self._seen:
            return None
        self._seen.add(function)
        for name, value in _named(function, variables, self._shared):
            if _draws(value, self._own) and not name.endswith("seed"):
                return name
            for helper in self._helpers(value):
                installed = inspection.is_installed(inspection.module_of(helper))
                near = not installed or inspection.package(helper) == inspection.package(function)
                if (
                    near
                    and not inspection.from_library(helper)
                    and (found := self.draw(helper, inspection.closed_over(helper)))
                ):
                    return found
        return None

    def _helpers(self, value: Any) -> Iterable[FunctionType]:
        if isinstance(value, type) and value not in self._bases:
            # The other methods are searched when one of its objects is saved.
            found = [inspect.getattr_static(value, name, None) for name in ("__init__", "__post_init__")]
        else:
            found = [value.__func__ if isinstance(value, MethodType) else value]
        return [function for function in found if isinstance(function, FunctionType)]


def _named(function: FunctionType, variables: dict[str, Any], shared: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each whole dotted name in `function` whose value is known, such as `np.random.rand`, with that value."""
    variables, code = dict(variables), function.__code__
    # A parameter that falls back on np.random is usually given the env's own generator.
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    value, name, imported, testing_type = None, "", None, False
    for step in inspection.instructions(code):
        operation, word = step.opname, step.argval
        if operation in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, (ModuleType, type, Space)):
            value, name = getattr(value, word, None), f"{name}.{word}"
            continue
        if operation in ("STORE_FAST", "STORE_DEREF") and word not in parameters:
            variables[word] = value
        if value is not None and not (testing_type and isinstance(value, type)):
            yield name, value
        value, name = None, word[-1] if isinstance(word, tuple) and word else word  # Python 3.13 joins two loads.
        if operation == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
            testing_type |= name in ("isinstance", "issubclass")
        elif "LOAD_FAST" in operation or operation == "LOAD_DEREF":
            value = variables.get(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD"):
            value = shared.get(name)
        elif operation == "IMPORT_NAME":
            imported, value = sys.modules.get(name), sys.modules.get(name.partition(".")[0])
        elif operation == "IMPORT_FROM":
            value = getattr(imported, name, None)
        elif operation.startswith("CALL"):
            testing_type = False


def _draws(value: Any, own: tuple[Any, ...]) -> bool:
    """Whether `value` is a generator that is not in `own`, one of its methods, or a space's `sample`."""
    if isinstance(value, (MethodType, BuiltinMethodType)):
        return _draws(value.__self__, own) or (isinstance(value.__self__, Space) and value.__name__ == "sample")
    return isinstance(value, _GENERATORS) and value not in own
