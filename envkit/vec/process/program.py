"""The user's program as it is when the envs are built: all that a new interpreter needs in order to run them."""

from __future__ import annotations

import contextlib
import importlib
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from envkit.vec import registry, serialization
from envkit.vec.process import modules
from envkit.vec.process.fingerprint import Name
from envkit.vec.process.modules import Modules, WorkersDiffer
from envkit.vec.process.settings import Settings

Factory = Callable[[], Any]


class Code(NamedTuple):
    """What the env functions depend on.

    Attributes:
        imports: The modules that they name.
        early, only: See `Importer`.
    """

    imports: list[str]
    modules: Modules
    registry: bytes
    settings: Settings
    early: bool = True
    only: dict[str, set[Name]] | None = None

    def load(self, sources: dict[str, bytes]) -> tuple[dict[str, set[Name]], str]:
        """Import it into this new interpreter. Returns the names that were carried, and any difference that remains."""
        importer = modules.Importer(self.modules, sources, self.early, self.only, self.settings.apply_to)
        sys.meta_path.insert(0, importer)
        known = self.settings.listener.imported
        self.settings.listener.install()
        self.settings.apply()
        registry.import_registry(self.registry)
        try:
            with importer.importing():
                for name in filter(known.__contains__, self.imports):
                    importlib.import_module(name)
        except WorkersDiffer as error:
            return importer.carried, str(error)
        except Exception:
            return importer.carried, f"Your code cannot be imported in a worker.\n\n{traceback.format_exc()}"
        self.settings.apply()
        registry.import_registry(self.registry)  # The script may have changed what those imports registered.
        for name in self.imports:  # The rest, which the caller would import when it built the env.
            try:
                importlib.import_module(name)
            except WorkersDiffer as error:
                return importer.carried, str(error)
            except Exception:  # It is raised again when an env needs it.
                continue
        return importer.carried, ""


class Program:
    """Takes the program now. The result can be pickled, unless it is for a `fork`, which inherits everything.

    Args:
        factories: The env functions by index.

    Raises:
        WorkersDiffer: One cannot be pickled.
    """

    def __init__(self, factories: Mapping[int, Factory], fork: bool = False) -> None:
        self.factories = dict(factories)
        if fork:
            for value in list(vars(sys.modules["__main__"]).values()):
                if isinstance(value, type) and value.__module__ == "__main__":
                    with contextlib.suppress(Exception):  # This gives the class one identity in both processes.
                        serialization.dumps(value)
            self.code = Code([], Modules({}, set()), b"", Settings())
            return
        imports: set[str] = set()
        envs: set[str] = set()
        for index, factory in factories.items():
            try:
                self.factories[index] = pickled = registry.PickledFactory(factory)
            except Exception as error:
                raise WorkersDiffer(
                    f"Env {index}'s function or arguments cannot be pickled for a worker ({error}). Create such "
                    "objects inside the env's constructor, or use backend='dummy' or start_method='fork'."
                ) from error
            imports |= pickled.imports
            envs |= pickled.env_modules
        order = {name: place for place, name in enumerate(sys.modules.copy())}
        names = sorted(filter(serialization.importable, imports), key=lambda name: (order.get(name, len(order)), name))
        self.code = Code(
            names, modules.describe(set(filter(serialization.importable, envs))), registry.export_registry(), Settings()
        )
