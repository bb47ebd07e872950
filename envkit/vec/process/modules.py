"""Describing the user's modules in the caller, for `importer` to compare with a worker's.

Each global and class attribute, functions included, gets a fingerprint, and a pickle if it can have one. A value that
holds another refers to it by name, so aliases keep their identity.
"""

import enum
import importlib
import math
import pickle
import sys
import threading
import types
from collections.abc import Collection, Iterator, Mapping
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

from envkit.extras import is_installed
from envkit.vec import serialization
from envkit.vec.process.fingerprint import ATOMS, Fingerprints, Name, attributes, home, look_up

MOST_BYTES, SMALL_BYTES = 64 << 20, 1 << 20  # Once the pickles pass the first, only those under the second are kept.
TOO_LARGE = f"the values of your modules take over {MOST_BYTES >> 20} MiB"
_SMALL_STEPS = 20_000  # Of a fingerprint. A larger value is described only when its module is asked for.
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


class Value(NamedTuple):
    """A value in the caller.

    Attributes:
        aliases: The names of those of its parts that have one, by their place in the fingerprint's list.
        payload: Its pickle, or the reason why it has none.
    """

    digest: bytes
    kind: Name
    aliases: dict[int, Name]
    payload: bytes | str


class _Class(NamedTuple):
    """Stands for what cannot be changed in a class, once it is made."""

    ancestors: tuple[Name, ...]
    members: tuple[tuple[str, Any], ...]


class Modules:
    """The user's modules as they are now, and the installed ones that are named in `also`.

    Unless they are to be `whole`, large values are left out at first, as most belong to modules that no env imports.

    Attributes:
        values: Each one's pickled `Value`s, by name.
        partial: Those with a large value that has not been described. Its digest is empty.
        rewritten: Those whose code an import hook changed.
    """

    def __init__(self, also: Collection[str], whole: bool) -> None:
        self.values = {name: b"" for name in sys.modules.copy() if name in also or is_users(name)}
        self.rewritten = {name for name in self.values if type(look_up((name, "__loader__"))) is not SourceFileLoader}
        self.partial = set(self.values)
        self._prints, self._room = Fingerprints(self.values, self.rewritten), MOST_BYTES
        self._owners: dict[int, Name] = {}
        self._reasons: dict[Name, str] = {}
        self._live = {module: dict(values_in((module,))) for module in self.values}
        for values in self._live.values():  # In the order in which imports finished, so where an object was made.
            for name, value in values.items():
                if type(value) not in (*ATOMS, tuple, frozenset) and not self._prints.name_of(value):
                    self._owners.setdefault(id(value), name)
        for module in self.values:
            self.describe(module, math.inf if whole else _SMALL_STEPS)

    def describe(self, module: str, budget: float = math.inf) -> bytes:
        """Describe a module whole, if that has not been done."""
        if module in self.partial:
            values = {name: self._value(name, value, budget) for name, value in self._live[module].items()}
            self.values[module] = pickle.dumps(values)
            if all(value.digest for value in values.values()):
                self.partial.remove(module)
        return self.values[module]

    def release(self) -> None:
        """Let go of the caller's values, once no interpreter will ask for more of them."""
        self._live.clear()

    def __getstate__(self) -> dict[str, Any]:
        return {"values": self.values, "partial": self.partial, "rewritten": self.rewritten}

    def _value(self, name: Name, value: Any, budget: float) -> Value:
        digest, parts = self._prints.take(value, budget)
        aliases = {at: owner for at, part in enumerate(parts) if (owner := self._owners.get(id(part), name)) != name}
        payload: bytes | str = self._reasons.get(self._owners.get(id(value), name), "")
        if type(value) is _Class:
            payload = "a class's bases and an enum's members are fixed when it is imported"
        elif digest and not payload:
            pickler = _Pickler(name, self._owners, self._prints, max(self._room, SMALL_BYTES))
            try:
                pickler.dump(value)
                payload = b"".join(pickler.pieces)
                self._room -= len(payload)
            except Exception as error:
                payload = self._reasons[name] = str(error) or repr(error)
        return Value(digest, home(type(value)), aliases, payload)


class _Pickler(serialization.Pickler):
    """Pickles one value. Others that it holds go by name, its locks are new, and functions keep their globals."""

    def __init__(self, name: Name, owners: dict[int, Name], prints: Fingerprints, limit: int) -> None:
        self.pieces: list[bytes] = []
        self._name, self._owners, self._prints, self._room = name, owners, prints, limit
        super().__init__(types.SimpleNamespace(write=self._write), share=True)

    def _write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._room -= len(data)
        if self._room < 0:
            raise ValueError(TOO_LARGE)
        self.pieces.append(bytes(data))

    def persistent_id(self, obj: Any) -> Name | None:
        owner = self._owners.get(id(obj)) or self._prints.own.get(id(obj))
        return None if owner == self._name else owner

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is threading.Condition:  # As in a queue or an event. Nothing would wake a copy.
            raise TypeError("it holds a lock on which threads wait")
        if type(obj) in _LOCKS and obj is not look_up(self._name):
            return _LOCKS[type(obj)], ()
        if type(obj) is types.FunctionType and not self._prints.name_of(obj):
            module = obj.__globals__.get("__name__", "__main__")
            live = getattr(sys.modules.get(module), "__dict__", None) is obj.__globals__
            if live and serialization.importable(module):
                kept = {key: getattr(obj, key) for key in ("__kwdefaults__", "__qualname__", "__module__", "__doc__")}
                arguments = module, obj.__code__, obj.__name__, obj.__defaults__, obj.__closure__
                return _function, arguments, (vars(obj) or None, kept)
        return super().reducer_override(obj)


def _function(module: str, code: types.CodeType, *rest: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(module)), *rest)


def values_in(place: Name) -> Iterator[tuple[Name, Any]]:
    """The values in a module or a class, and in the classes defined there. An installed one's private data stay out."""
    holder, users = look_up(place), is_users(place[0])
    for key, value in attributes(holder) if holder is not None else ():
        name, kind = (*place, key), type(value)
        if issubclass(kind, type) and home(value) == name:
            members = tuple((each, member.value) for each, member in _members(value).items())
            yield name, _Class(tuple(map(home, value.__mro__)), members)
            yield from values_in(name)
        elif key in _members(holder) or (kind is types.ModuleType and value.__name__ == ".".join(name)):
            continue
        elif kind is not types.MemberDescriptorType and (users or key[0] != "_" or kind is types.FunctionType):
            yield name, value


def _members(holder: Any) -> Mapping[str, enum.Enum]:
    return holder.__members__ if isinstance(holder, enum.EnumMeta) else {}


def is_users(module: str) -> bool:
    """Whether this imported module is the user's own, and a worker would import it too."""
    named = is_users_file(module, look_up((module, "__file__"))) and look_up((module, "__name__")) == module
    return named and serialization.importable(module)


def is_users_file(module: str, file: Any) -> bool:
    """Whether this is Python source outside the standard library, installed packages and envkit."""
    is_source = isinstance(file, str) and file.endswith(".py")
    return is_source and module.partition(".")[0] != "envkit" and not is_installed(module, file)
