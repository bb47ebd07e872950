"""Making the user's modules in a worker what they are in the caller.

The caller describes each global and class attribute, functions included: a fingerprint, and a pickle if it can have
one. A worker imports the module and takes the caller's value wherever the fingerprints differ. A difference that
remains is a `WorkersDiffer`. A value that holds another refers to it by name, so aliases keep their identity.
"""

from __future__ import annotations

import contextlib
import dis
import enum
import functools
import importlib
import io
import linecache
import math
import pickle
import site
import sys
import sysconfig
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any, NamedTuple

from envkit.vec import serialization
from envkit.vec.process import output
from envkit.vec.process.fingerprint import ATOMS, Fingerprints, Name, attributes, home, look_up
from envkit.vec.registry import WorkersDiffer

MOST_BYTES, SMALL_BYTES = 64 << 20, 1 << 20  # Once the pickles pass the first, only those under the second are kept.
_SMALL_STEPS = 20_000  # Of a fingerprint. A larger value is described only when its module is asked for.
_ROUNDS = 8  # Each round repairs the aliases that the last one broke. Only a cycle needs more.
_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "platstdlib", "purelib", "platlib")), site.getusersitepackages())
_MISSING = object()
_LATE = "To avoid that, import its module at the top of the env's file."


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


class Modules(NamedTuple):
    """The caller's modules.

    Attributes:
        values: Each one's pickled `Value`s, by name.
        partial: Those with a large value that has not been described. Its digest is empty.
        rewritten: The files whose code an import hook changed.
    """

    values: dict[str, bytes]
    partial: set[str]
    rewritten: set[str]


class _Class(NamedTuple):
    """Stands for what cannot be changed in a class, once it is made."""

    ancestors: tuple[Name, ...]
    members: tuple[tuple[str, Any], ...]


class Describer:
    """Describes the user's modules, and the installed ones that are named in `also`.

    Attributes:
        modules: At first without the large values, as most belong to modules that no env imports.
    """

    def __init__(self, also: Collection[str]) -> None:
        found = {name: each for name, each in sys.modules.copy().items() if name in also or _is_users(name, each)}
        loaders = {getattr(each, "__file__", ""): getattr(each, "__loader__", None) for each in found.values()}
        self.modules = Modules(
            {}, set(), {file for file, each in loaders.items() if type(each) is not SourceFileLoader}
        )
        self._prints, self._room = Fingerprints(found, self.modules.rewritten), MOST_BYTES
        self._values = {module: dict(_values((module,))) for module in found}
        self._owners: dict[int, Name] = {}
        for values in self._values.values():  # In the order in which imports finished, so where an object was made.
            for name, value in values.items():
                if type(value) not in (*ATOMS, tuple, frozenset) and not self._prints.name_of(value):
                    self._owners.setdefault(id(value), name)
        self._reasons: dict[Name, str] = {}
        for module in found:
            self.describe(module, _SMALL_STEPS)

    def describe(self, module: str, budget: float = math.inf) -> bytes:
        """Describe a module whole, if that has not been done."""
        if module not in self.modules.values or module in self.modules.partial:
            values = {name: self._value(name, value, budget) for name, value in self._values[module].items()}
            self.modules.values[module] = pickle.dumps(values)
            self.modules.partial.discard(module)
            if not all(value.digest for value in values.values()):
                self.modules.partial.add(module)
        return self.modules.values[module]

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


class Importer:
    """A worker's import hook.

    Args:
        sources: Modules as an earlier worker read them. They are run in place of files that have been edited since.
        early: Whether a module takes the caller's values as soon as it is imported, so that those which import it see
            them. Otherwise they wait for the outermost import.
        only: For some modules, the only names that may be carried, because `worker_env` accounts for the others.
        imported: Called with the name of each module that has been imported.

    Attributes:
        carried: For each of the caller's modules that has been imported, the names that took the caller's value.
        ask: While the caller is listening, returns the whole description of a module.
    """

    ask: Callable[[str], bytes] | None = None

    def __init__(
        self,
        modules: Modules,
        sources: dict[str, bytes],
        early: bool,
        only: dict[str, set[Name]] | None,
        imported: Callable[[str], None],
    ) -> None:
        self._modules, self._sources, self._early, self._only, self._imported = modules, sources, early, only, imported
        self.carried: dict[str, set[Name]] = {}
        self._theirs: dict[Name, Value] = {}
        self._accepted: dict[Name, bytes] = {}  # Digests of values that differ from the caller's, and may.
        self._open: set[str] = set()  # Modules that the outermost import has yet to check.
        self._running: list[str] = []
        self._due: set[Name] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        watched = spec and (name in self._modules.values or name == "torch" or _is_users_file(name, spec.origin))
        if watched and not isinstance(spec.loader, type) and hasattr(spec.loader, "exec_module"):
            spec.loader.exec_module = functools.partial(self._execute, spec.loader)
        return spec

    @contextlib.contextmanager
    def importing(self, module: str = "") -> Iterator[None]:
        """After the outermost of these, the modules are as in the caller, whatever their imports did to each other."""
        intact = set() if self._running else self._theirs.keys() - self._differing(self._theirs)
        self._running.append(module)
        try:
            yield
            if len(self._running) == 1:
                self._running[0] = ""
                self._check(intact)
        finally:
            self._running.pop()

    def _execute(self, loader: Any, module: types.ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        if (name := module.__name__) not in self._modules.values:
            self._run(loader, module)
        else:
            with self.importing(name):
                self._run(loader, module)
                self._running[-1] = ""
                whole = self.ask(name) if self.ask and name in self._modules.partial else None
                self._theirs |= (values := pickle.loads(whole or self._modules.values[name]))
                for large in (each for each, value in values.items() if not value.digest):
                    output.warn(f"{'.'.join(large)} is large, so in the workers it is as imported. {_LATE}")
                self.carried[name] = set()
                self._open.add(name)
                if self._early and len(self._running) > 1:
                    self._carry(self._differing(self._names({name})))
        self._imported(name)

    def _run(self, loader: Any, module: types.ModuleType) -> None:
        name, file = module.__name__, str(getattr(module, "__file__", None))
        if type(loader) is SourceFileLoader and _is_users_file(name, file):
            source = Path(file).read_bytes()
            if name not in self._sources:
                output.keep("source", name, source)
            elif source != (source := self._sources[name]):
                linecache.cache[file] = len(source), None, source.decode(errors="replace").splitlines(True), file
                return exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        return loader.exec_module(module)

    def _names(self, modules: Collection[str]) -> set[Name]:
        """The caller's names in these modules, and any class attribute that only this process has."""
        names = {name for name in self._theirs if name[0] in modules}
        names |= {name for module in modules for name, _ in _values((module,)) if name[:-1] in self._theirs}
        only = self._only or {}
        return {name for name in names if name[0] not in only or name in only[name[0]]}

    def _differing(self, names: Collection[Name]) -> set[Name]:
        prints, differing = Fingerprints(self._modules.values, self._modules.rewritten), set()
        ours = {name: value for module in {name[0] for name in names} for name, value in _values((module,))}
        for name in names:
            if name not in ours or name not in self._theirs:
                same = name not in ours and name not in self._theirs
            elif not self._theirs[name].digest:
                same = True
            elif (taken := prints.take(ours[name]))[0] == self._theirs[name].digest:
                aliases = self._theirs[name].aliases.items()
                same = name in self._accepted or all(
                    taken[1][at] is look_up(owner) for at, owner in aliases if owner[0] in self.carried
                )
            else:
                same = taken[0] == self._accepted.get(name)
            if not same:
                differing.add(name)
        return differing

    def _check(self, also: set[Name]) -> None:
        for _ in range(_ROUNDS):
            if not (due := self._differing(also | self._names(self._open))):
                self._open = set()
                return
            failed = self._carry(due)
            problems = {name: reason for name, reason in failed.items() if not self._excuse(name, reason)}
            if problems and len(failed) == len(due):
                break
        else:
            problems = problems or dict.fromkeys(due, "it is in a cycle of values that hold each other")
        listed = "; ".join(f"{'.'.join(name)} ({problems[name]})" for name in sorted(problems)[:5])
        raise WorkersDiffer(
            f"Importing your code afresh does not give what this process has, and this cannot be carried to the "
            f"workers: {listed}. Set such values in the env's constructor, or use start_method='fork'."
        )

    def _carry(self, names: set[Name]) -> dict[Name, str]:
        """Give these names the caller's values. Returns the reason for each that stays as it is."""
        self._due, before, failed = set(names), self._due, {}
        for name in sorted(names):
            try:
                self._take(name)
            except Exception as error:
                failed[name] = str(error)
        self._due = before
        return failed

    def _take(self, name: Name) -> None:
        if name not in self._due:
            return
        self._due.remove(name)
        try:
            self._replace(name)
        except Exception:
            self._due.add(name)
            raise
        self.carried[name[0]].add(name)
        output.keep("carried", ".".join(name), None)
        if self._only is not None and name[0] not in self._only:
            output.warn(f"{'.'.join(name)} takes the caller's value, whatever worker_env makes of it. {_LATE}")

    def _replace(self, name: Name) -> None:
        holder, old, theirs = look_up(name[:-1]), look_up(name, _MISSING), self._theirs.get(name)
        if theirs is None:
            return delattr(holder, name[-1])
        if isinstance(theirs.payload, str):
            raise ValueError(theirs.payload)
        value = _Unpickler(theirs.payload, self._resolve).load()
        if value is old:
            raise ValueError("it is pickled by name, and that name has other code here")
        if type(value) is bool and _is_set_on_first_use(name):
            raise ValueError("its own module sets it after checking it, as for set-up that each process needs")
        setattr(holder, name[-1], value)
        self._accept(name, theirs)

    def _resolve(self, name: Name) -> Any:
        if name[0] in self._modules.values and name[0] not in self.carried and len(self._running) > 1:
            raise ImportError("not before the outermost import has finished")
        importlib.import_module(name[0])
        self._take(name)
        return look_up(name) if len(name) == 1 else vars(look_up(name[:-1]))[name[-1]]

    def _accept(self, name: Name, theirs: Value) -> None:
        digest = Fingerprints(self._modules.values, self._modules.rewritten).take(look_up(name))[0]
        self._accepted.pop(name, None)
        if digest != theirs.digest:
            self._accepted[name] = digest

    def _excuse(self, name: Name, reason: str) -> bool:
        """Whether this is something of which each process makes its own, such as a library's client. If so, warn."""
        theirs, kind = self._theirs.get(name), home(type(look_up(name)))
        package = kind[0].partition(".")[0]
        installed = package not in sys.stdlib_module_names and kind[0] not in self._modules.values
        if theirs is None or not ((installed and kind == theirs.kind) or _is_set_on_first_use(name)):
            return False
        self._accept(name, theirs)
        output.warn(
            f"{'.'.join(name)} cannot be carried to the workers ({reason}), so there it is as importing {name[0]} "
            "leaves it. If the script changed it, pass it in env_kwargs or use start_method='fork'."
        )
        return True


class _Pickler(serialization.Pickler):
    """Pickles one value. Others that it holds go by name, and functions keep the globals of their module."""

    def __init__(self, name: Name, owners: dict[int, Name], prints: Fingerprints, limit: int) -> None:
        self.pieces: list[bytes] = []
        self._name, self._owners, self._prints, self._room = name, owners, prints, limit
        super().__init__(types.SimpleNamespace(write=self._write), share=True)

    def _write(self, data: Any) -> None:
        data = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self._room -= len(data)
        if self._room < 0:
            raise ValueError(f"the values of your modules take over {MOST_BYTES >> 20} MiB")
        self.pieces.append(bytes(data))

    def persistent_id(self, obj: Any) -> Name | None:
        owner = self._owners.get(id(obj)) or self._prints.own.get(id(obj))
        return None if owner == self._name else owner

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is types.FunctionType and not self._prints.name_of(obj):
            module = obj.__globals__.get("__name__", "__main__")
            if getattr(sys.modules.get(module), "__dict__", None) is obj.__globals__ and serialization.importable(
                module
            ):
                kept = {key: getattr(obj, key) for key in ("__kwdefaults__", "__qualname__", "__module__", "__doc__")}
                arguments = module, obj.__code__, obj.__name__, obj.__defaults__, obj.__closure__
                return _function, arguments, (vars(obj) or None, kept)
        return super().reducer_override(obj)


class _Unpickler(serialization.Unpickler):
    def __init__(self, payload: bytes, resolve: Callable[[Name], Any]) -> None:
        super().__init__(io.BytesIO(payload))
        self._resolve = resolve

    def persistent_load(self, name: Name) -> Any:
        return self._resolve(name)

    def find_class(self, module: str, name: str) -> Any:
        self._resolve((module,))
        return super().find_class(module, name)


def _function(module: str, code: types.CodeType, *rest: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(module)), *rest)


def _values(place: Name) -> Iterator[tuple[Name, Any]]:
    """The values in a module or a class, and in the classes defined there. An installed one's private data stay out."""
    holder = look_up(place)
    users = _is_users_file(place[0], getattr(sys.modules.get(place[0]), "__file__", None))
    for key, value in attributes(holder) if holder is not None else ():
        name, kind = (*place, key), type(value)
        if issubclass(kind, type) and home(value) == name:
            members = tuple((each, member.value) for each, member in _members(value).items())
            yield name, _Class(tuple(map(home, value.__mro__)), members)
            yield from _values(name)
        elif key in _members(holder) or (kind is types.ModuleType and value.__name__ == ".".join(name)):
            continue
        elif kind is not types.MemberDescriptorType and (users or key[0] != "_" or kind is types.FunctionType):
            yield name, value


def _members(holder: Any) -> Mapping[str, enum.Enum]:
    return holder.__members__ if isinstance(holder, enum.EnumMeta) else {}


def _is_set_on_first_use(name: Name) -> bool:
    """Whether this is a private name such as `_ready` in `if not _ready: start_library(); _ready = True`."""
    value = look_up(name, _MISSING)
    if not name[-1].startswith("_") or (value is not None and value is not False):
        return False
    scope = "GLOBAL" if len(name) == 2 else "ATTR"
    codes = [sys.modules[name[0]].__loader__.get_code(name[0])]  # type: ignore[union-attr]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
    uses = ({each.opname for each in dis.get_instructions(code) if each.argval == name[-1]} for code in codes[1:])
    return any({f"LOAD_{scope}", f"STORE_{scope}"} <= each for each in uses)


def _is_users(name: str, module: Any) -> bool:
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return _is_users_file(name, file) and module.__name__ == name and serialization.importable(name)


def _is_users_file(module: str, file: Any) -> bool:
    """Whether this is Python source outside the standard library, installed packages and envkit."""
    if not isinstance(file, str) or not file.endswith(".py") or module.partition(".")[0] == "envkit":
        return False
    return "site-packages" not in file and "dist-packages" not in file and not file.startswith(_INSTALLED)
