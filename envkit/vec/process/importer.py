"""Making the user's modules in a worker what they are in the caller.

A worker imports each module, and takes the caller's value wherever their fingerprints differ. A difference that remains
is a `WorkersDiffer`.
"""

import contextlib
import dis
import functools
import importlib
import io
import linecache
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from typing import Any

from envkit.vec import serialization
from envkit.vec.process import output
from envkit.vec.process.fingerprint import Fingerprints, Name, home, look_up
from envkit.vec.process.modules import TOO_LARGE, Value, is_users, is_users_file, values_in
from envkit.vec.process.program import Program
from envkit.vec.registry import WorkersDiffer, import_registry

_ROUNDS = 8  # Each round repairs the aliases that the last one broke. Only a cycle needs more.
_MISSING = object()
_LATE = "To avoid that, import its module at the top of the env's file."


class Importer:
    """A worker's import hook.

    Attributes:
        carried: For each of the caller's modules that has been imported, the names that took the caller's value.
    """

    _ask: Callable[[str], bytes] | None = None

    def __init__(self, program: Program) -> None:
        self._program, self._modules = program, program.modules
        self.carried: dict[str, set[Name]] = {}
        self._theirs: dict[Name, Value] = {}
        self._open: set[str] = set()  # Modules that the outermost import has yet to check.
        self._depth = 0
        self._due: set[Name] = set()

    def load(self, ask: Callable[[str], bytes] | None) -> str:
        """Import the program, and return any difference. Meanwhile `ask` gets a module's whole description."""
        program, self._ask = self._program, ask
        sys.meta_path.insert(0, self)
        program.settings.install()
        try:
            import_registry(program.registry)
            with self._importing():
                for name in filter(program.settings.imported.__contains__, program.imports):
                    importlib.import_module(name)
            program.settings.apply()  # The script has had the last word, after those imports.
            import_registry(program.registry)
            for name in program.imports:  # The rest, which the caller would import when it built the env.
                try:
                    importlib.import_module(name)
                except Exception as error:  # Any other is raised again when an env needs the module.
                    if isinstance(error, WorkersDiffer):
                        raise
        except WorkersDiffer as error:
            return str(error)
        except Exception:
            return f"Your code cannot be imported in a worker.\n\n{traceback.format_exc()}"
        self._ask = None
        return ""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and (name in self._modules.values or name == "torch" or is_users_file(name, spec.origin)):
            loader: Any = spec.loader
            if hasattr(loader, "exec_module") and not isinstance(loader, type):
                loader.exec_module = functools.partial(self._execute, loader)
        return spec

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        """After the outermost of these, the modules are as in the caller, whatever their imports did to each other."""
        intact = set() if self._depth else self._theirs.keys() - self._differing(self._theirs)
        self._depth += 1
        try:
            yield
            if self._depth == 1:
                self._check(intact)
        finally:
            self._depth -= 1

    def _execute(self, loader: Any, module: types.ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        if (name := module.__name__) not in self._modules.values:
            self._run(loader, module)
        else:
            with self._importing():
                self._run(loader, module)
                whole = self._ask(name) if self._ask and name in self._modules.partial else None
                self._theirs |= (values := pickle.loads(whole or self._modules.values[name]))
                for large in (each for each, value in values.items() if not value.digest):
                    output.warn(f"{'.'.join(large)} is large, so in the workers it is as imported. {_LATE}")
                self.carried[name] = set()
                self._open.add(name)
                if self._program.early and self._depth > 1:
                    self._carry(self._differing(self._names({name})))
        if name == "torch":
            self._program.settings.apply_to_torch()

    def _run(self, loader: Any, module: types.ModuleType) -> None:
        name, file = module.__name__, str(getattr(module, "__file__", None))
        if type(loader) is SourceFileLoader and is_users_file(name, file):
            source = Path(file).read_bytes()
            if name not in self._program.sources:
                output.add("source", name, source)
            elif source != (source := self._program.sources[name]):
                linecache.cache[file] = len(source), None, source.decode(errors="replace").splitlines(True), file
                return exec(compile(source, file, "exec", dont_inherit=True), vars(module))
        return loader.exec_module(module)

    def _names(self, modules: Collection[str]) -> set[Name]:
        """The caller's names in these modules, and any class attribute that only this process has."""
        names = {name for name in self._theirs if name[0] in modules}
        names |= {name for module in modules for name, _ in values_in((module,)) if name[:-1] in self._theirs}
        only = self._program.only or {}
        return {name for name in names if name[0] not in only or name in only[name[0]]}

    def _differing(self, names: Collection[Name]) -> set[Name]:
        prints = Fingerprints(self._modules.values, self._modules.rewritten)
        ours = {name: value for module in {name[0] for name in names} for name, value in values_in((module,))}

        def differs(name: Name) -> bool:
            if (theirs := self._theirs.get(name)) is None or name not in ours:
                return theirs is not None or name in ours
            if not theirs.digest:
                return False
            digest, parts = prints.take(ours[name])
            aliases = ((at, owner) for at, owner in theirs.aliases.items() if owner[0] in self.carried)
            return digest != theirs.digest or any(parts[at] is not look_up(owner) for at, owner in aliases)

        return set(filter(differs, names))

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
        output.add("carried", ".".join(name))
        if self._program.only is not None and name[0] not in self._program.only:
            output.warn(f"{'.'.join(name)} takes the caller's value, whatever worker_env makes of it. {_LATE}")

    def _replace(self, name: Name) -> None:
        holder, old, theirs = look_up(name[:-1]), look_up(name, _MISSING), self._theirs.get(name)
        if theirs is None:
            return delattr(holder, name[-1])
        if isinstance(theirs.payload, str):
            raise ValueError(theirs.payload)
        value = _Unpickler(theirs.payload, self._resolve).load()
        if value is old and 0 not in theirs.aliases:
            raise ValueError("it is pickled by name, and that name has other code here")
        if type(value) is bool and _is_set_on_first_use(name):
            raise ValueError("its own module sets it after checking it, as for set-up that each process needs")
        setattr(holder, name[-1], value)
        self._accept(name, theirs)

    def _resolve(self, name: Name) -> Any:
        if name[0] in self._modules.values and name[0] not in self.carried and self._depth > 1:
            raise ImportError("not before the outermost import has finished")
        importlib.import_module(name[0])
        self._take(name)
        return look_up(name) if len(name) == 1 else vars(look_up(name[:-1]))[name[-1]]

    def _accept(self, name: Name, theirs: Value) -> None:
        """From here on, this value counts as the caller's. Not every copy has the fingerprint of its original."""
        digest = Fingerprints(self._modules.values, self._modules.rewritten).take(look_up(name))[0]
        if digest != theirs.digest:
            self._theirs[name] = theirs._replace(digest=digest, aliases={})

    def _excuse(self, name: Name, reason: str) -> bool:
        """Whether this is something of which each process makes its own, such as a library's client. If so, warn."""
        theirs, kind = self._theirs.get(name), home(type(look_up(name)))
        if theirs is None or reason == TOO_LARGE:
            return False
        library = kind[0].partition(".")[0] not in sys.stdlib_module_names and not is_users(kind[0])
        if is_users(name[0]) and not (library and kind == theirs.kind) and not _is_set_on_first_use(name):
            return False
        self._accept(name, theirs)
        output.warn(
            f"{'.'.join(name)} cannot be carried to the workers ({reason}), so there it is as importing {name[0]} "
            "leaves it. If the script changed it, pass it in env_kwargs or use start_method='fork'."
        )
        return True


class _Unpickler(serialization.Unpickler):
    def __init__(self, payload: bytes, resolve: Callable[[Name], Any]) -> None:
        super().__init__(io.BytesIO(payload))
        self._resolve = resolve

    def persistent_load(self, name: Name) -> Any:
        return self._resolve(name)

    def find_class(self, module: str, name: str) -> Any:
        self._resolve((module,))
        return super().find_class(module, name)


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
