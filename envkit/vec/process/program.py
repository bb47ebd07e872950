"""The user's program as it is when the envs are built: all that a new interpreter needs in order to run them."""

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Mapping
from math import inf
from typing import Any, NamedTuple

from envkit.vec import registry, serialization
from envkit.vec.process.fingerprint import Name
from envkit.vec.process.importer import Importer
from envkit.vec.process.modules import Describer, Modules
from envkit.vec.process.settings import Settings
from envkit.vec.registry import WorkersDiffer

Factory = Callable[[], Any]


class Code(NamedTuple):
    """What the env functions depend on. They name the `imports`. For `early` and `only`, see `Importer`."""

    imports: list[str]
    modules: Modules
    registry: bytes
    settings: Settings
    early: bool = True
    only: dict[str, set[Name]] | None = None

    def load(self, sources: dict[str, bytes], ask: Callable[[str], bytes] | None) -> tuple[dict[str, set[Name]], str]:
        """Import it into this new interpreter. Returns the names that were carried, and any difference that remains."""
        importer = Importer(self.modules, sources, self.early, self.only, self.settings.apply_to)
        sys.meta_path.insert(0, importer)
        self.settings.install()
        importer.ask = ask
        try:
            registry.import_registry(self.registry)
            with importer.importing():
                for name in filter(self.settings.listener.imported.__contains__, self.imports):
                    importlib.import_module(name)
            self.settings.apply()  # The script has had the last word, after those imports.
            registry.import_registry(self.registry)
            for name in self.imports:  # The rest, which the caller would import when it built the env.
                try:
                    importlib.import_module(name)
                except Exception as error:  # Any other is raised again when an env needs the module.
                    if isinstance(error, WorkersDiffer):
                        raise
        except WorkersDiffer as error:
            return importer.carried, str(error)
        except Exception:
            return importer.carried, f"Your code cannot be imported in a worker.\n\n{traceback.format_exc()}"
        finally:
            importer.ask = None
        return importer.carried, ""


class Program:
    """The env functions, by index, and their code as it is now. It can be pickled, unless it is for a `fork`."""

    def __init__(self, factories: Mapping[int, Factory], fork: bool = False) -> None:
        self.factories = dict(factories)
        self._imports: set[str] = set()
        self._env_modules: set[str] = set()
        if fork:
            for value in list(vars(sys.modules["__main__"]).values()):
                if isinstance(value, type) and value.__module__ == "__main__":
                    with contextlib.suppress(Exception):  # This gives the class one identity in both processes.
                        serialization.dumps(value)
            self.code = Code([], Modules({}, set(), set()), b"", Settings())
            return
        for index, factory in factories.items():
            try:
                self.factories[index] = pickled = registry.PickledFactory(factory)
            except Exception as error:
                raise WorkersDiffer(
                    f"Env {index}'s function or arguments cannot be pickled for a worker ({error}). Create such "
                    "objects inside the env's constructor, or use backend='dummy' or start_method='fork'."
                ) from error
            self._imports |= pickled.imports
            self._env_modules |= pickled.env_modules

    @functools.cached_property
    def code(self) -> Code:
        """Taken on first use, which is while the new interpreters start."""
        order = {name: place for place, name in enumerate(sys.modules.copy())}
        names = sorted(filter(serialization.importable, self._imports), key=lambda name: (order.get(name, inf), name))
        return Code(names, self.describer.modules, registry.export_registry(), Settings())

    @functools.cached_property
    def describer(self) -> Describer:
        return Describer(set(filter(serialization.importable, self._env_modules)))

    def release(self) -> None:
        """Let go of the caller's values, once no interpreter will ask for more of them."""
        vars(self).pop("describer", None)

    def __getstate__(self) -> dict[str, Any]:
        for module in list(self.code.modules.partial):  # Another machine cannot ask.
            self.describer.describe(module)
        return {"factories": self.factories, "code": self.code}
