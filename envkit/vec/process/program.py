"""The user's program as it is when the envs are built: all that a new interpreter needs in order to run them."""

import math
import sys
from collections.abc import Collection

from envkit.vec.process.fingerprint import Name
from envkit.vec.process.modules import Modules
from envkit.vec.process.settings import Settings
from envkit.vec.registry import PickledFactory, export_registry
from envkit.vec.serialization import importable


class Program:
    """What these env functions depend on. Another machine cannot ask for more, so it needs the modules `whole`.

    Attributes:
        imports: The modules that the functions name, in the order in which the caller imported them.
        sources: Modules as a worker first read them. They are run in place of files that have been edited since.
        early: Whether a module takes the caller's values as soon as it is imported, so that those which import it see
            them. Otherwise they wait for the outermost import.
        only: For some modules, the only names that may be carried, because `worker_env` accounts for the others.
    """

    early = True
    only: dict[str, set[Name]] | None = None

    def __init__(self, factories: Collection[PickledFactory], whole: bool = False) -> None:
        order = {name: place for place, name in enumerate(sys.modules.copy())}
        imports = filter(importable, {name for factory in factories for name in factory.imports})
        self.imports = sorted(imports, key=lambda name: (order.get(name, math.inf), name))
        env_modules = filter(importable, {name for factory in factories for name in factory.env_modules})
        self.modules, self.registry, self.settings = Modules(set(env_modules), whole), export_registry(), Settings()
        self.sources: dict[str, bytes] = {}
