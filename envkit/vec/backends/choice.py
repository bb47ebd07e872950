"""From `backend=` and `workers=` to a back end and each worker's share of the envs."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from envkit.checks import one_of, whole_number
from envkit.system.resources import usable_cpus
from envkit.vec.backends.base import Backend, EnvFactory, Factory
from envkit.vec.backends.local import LocalBackend
from envkit.vec.backends.process import ProcessBackend
from envkit.vec.registry import Unpicklable

BACKENDS = ("auto", "dummy", "mixed", "subproc", "ray")
MAX_ENVS = 65_536


class Choice(NamedTuple):
    """The name of what was chosen, the back end, the number of shards, and the functions as the back end sends them."""

    name: str
    backend: Backend
    workers: int
    factories: list[Factory]


def divide(n: int, workers: int) -> list[range]:
    """Split `n` envs into runs whose lengths differ by at most one. The first is never the longer."""
    edges = [n * worker // workers for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def choose(
    name: str,
    factories: Sequence[Factory],
    workers: int | None,
    isolate: bool,
    start_method: str,
    ray_options: Mapping[str, Any] | None,
) -> Choice:
    """Set up a back end. With `isolate`, "auto" keeps every env out of the caller."""
    one_of("backend", name, BACKENDS)
    fork = one_of("start_method", start_method, ("spawn", "fork", "forkserver")) == "fork"
    if workers is not None:
        workers = whole_number("workers", workers)
    if name == "ray":
        if fork:
            raise ValueError("start_method='fork' cannot reach other machines. Leave it out with backend='ray'.")
        from envkit.vec.backends.ray_backend import RayBackend

        cluster = RayBackend(ray_options)
        sent = cluster.prepare(factories)
        return Choice(name, cluster, min(workers or cluster.capacity(), len(factories)), sent)
    if ray_options is not None:
        raise ValueError(f"ray_options needs backend='ray', but backend={name!r} was given.")
    asked, workers = workers, min(workers or usable_cpus(), len(factories))
    may_stay = name == "auto" and not isolate
    if name == "dummy" or (workers == 1 and (may_stay or name == "mixed")):
        return Choice("dummy", LocalBackend(), 1, list(factories))
    if name == "auto":
        builtin = may_stay and all(isinstance(factory, EnvFactory) and factory.is_builtin() for factory in factories)
        name = "mixed" if builtin else "subproc"
    backend = ProcessBackend(workers, len(factories) // workers if name == "mixed" else 0, fork)
    try:
        return Choice(name, backend, workers, backend.prepare(factories))
    except BaseException as error:
        backend.close()
        if may_stay and isinstance(error, Unpicklable):
            if asked is not None:
                warnings.warn(f"workers={asked} is ignored, and all envs run in this process. {error}", stacklevel=4)
            return Choice("dummy", LocalBackend(), 1, list(factories))
        raise
