"""From `backend=` and `workers=` to a back end and each worker's share of the envs."""

import itertools
import os
from collections.abc import Sequence
from typing import NamedTuple

from envkit.checks import one_of, whole_number
from envkit.system.resources import usable_cpus
from envkit.vec.engine.backend import Backend, EnvFactory
from envkit.vec.engine.local import LocalBackend
from envkit.vec.engine.shard import Factory
from envkit.vec.engine.supervisor import START_SECONDS
from envkit.vec.gymnasium_api import Options
from envkit.vec.process.backend import ProcessBackend
from envkit.vec.process.launcher import START_METHODS, Launcher
from envkit.vec.threads import ThreadBackend

BACKENDS = ("auto", "dummy", "mixed", "subproc", "thread", "ray")
MAX_ENVS = 65_536
_IN_CALLER = ("dummy", "mixed", "thread")


class Choice(NamedTuple):
    """The name of what was chosen, the back end, and the envs of each of its workers."""

    name: str
    backend: Backend
    shares: list[range]


def divide(n: int, workers: int, interleaved: bool = False) -> list[range]:
    """Split `n` envs into runs whose lengths differ by at most one. The first is never the longer."""
    workers = min(workers, n)
    if interleaved:  # So that every worker has a part of whichever group of an ordered pool is out.
        return [range(number, n, workers) for number in range(workers)]
    edges = [n * worker // workers for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def needs_workers(options: Options) -> bool:
    """Whether "auto" must keep every env out of the caller."""
    return options.get("on_error") == "restart" or any(
        options.get(key) is not None for key in ("timeout", "worker_env")
    )


def choose(
    name: str,
    factories: Sequence[Factory],
    workers: int | None,
    options: Options,
    interleaved: bool,
    may_stay: bool,
) -> Choice:
    """Set up a back end. Unless the envs `may_stay` in the caller, "auto" puts them all in workers.

    Raises:
        WorkersDiffer: They would not run what the caller would.
    """
    _check(name, options)
    n, workers = len(factories), None if workers is None else whole_number("workers", workers)
    method, variables, timeout = options.get("start_method"), options.get("worker_env"), options.get("timeout")
    import_seconds = timeout and timeout + START_SECONDS
    if name == "thread":
        return Choice(name, ThreadBackend(factories), divide(n, n))
    if name == "ray":
        from envkit.vec.ray.backend import RayBackend

        actors = RayBackend(factories, options.get("ray_options"), variables)
        return Choice(name, actors, divide(n, workers or actors.cluster.capacity(), interleaved))
    shares = divide(n, workers or usable_cpus(), interleaved)
    if name == "auto":
        builtin = all(isinstance(factory, EnvFactory) and factory.is_builtin() for factory in factories)
        name = "mixed" if may_stay and (builtin or len(shares) == 1) else "subproc"
    if name == "dummy" or (name == "mixed" and len(shares) == 1):
        return Choice("dummy", LocalBackend(factories), [range(n)])
    mixed = name == "mixed"
    functions = {number: {index: factories[index] for index in share} for number, share in enumerate(shares)}
    in_caller = functions.pop(0) if mixed else None
    launcher = Launcher(functions, method, variables, not mixed, import_seconds)
    return Choice(name, ProcessBackend(launcher, len(shares), n, in_caller), shares)


def _check(name: str, options: Options) -> None:
    one_of("backend", name, BACKENDS)
    if (method := options.get("start_method")) is not None:
        one_of("start_method", method, START_METHODS)
    if method == "fork" and not hasattr(os, "fork"):
        raise ValueError("start_method='fork' does not exist on this system. Use 'spawn'.")
    if name == "ray" and method == "fork":
        raise ValueError("start_method='fork' cannot reach other machines. Leave it out with backend='ray'.")
    if name != "ray" and options.get("ray_options") is not None:
        raise ValueError(f"ray_options needs backend='ray', but backend={name!r} was given.")
    if name in _IN_CALLER and options.get("timeout") is not None:
        why = " Python cannot end a thread, so give the env's own requests a timeout instead." * (name == "thread")
        raise ValueError(f"timeout needs envs that can be ended: use backend='subproc' or 'auto', not {name!r}.{why}")
    if name in _IN_CALLER and options.get("worker_env") is not None:
        raise ValueError(f"worker_env needs every env in a worker: use backend='subproc' or 'auto', not {name!r}.")
