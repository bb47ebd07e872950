"""From `backend=` and `workers=` to a site and each worker's share of the envs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from envkit.checks import one_of, whole_number
from envkit.system.resources import usable_cpus
from envkit.vec.workers.base import Site
from envkit.vec.workers.local import LocalSite
from envkit.vec.workers.process import ProcessSite
from envkit.vec.workers.ray_site import RaySite

BACKENDS = ("auto", "dummy", "subproc", "ray")
MAX_ENVS = 65_536


def divide(n: int, workers: int) -> list[range]:
    """Split `n` envs into runs whose lengths differ by at most one. The first is never the longer."""
    edges = [n * worker // workers for worker in range(workers + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def choose(
    backend: str,
    factories: Sequence[Callable[[], Any]],
    workers: int | None,
    isolate: bool,
    ray_options: Mapping[str, Any] | None = None,
) -> tuple[str, Site, list[range], list[Callable[[], Any]]]:
    """Set up a back end.

    Args:
        backend: One of `BACKENDS`.
        factories: The env functions.
        workers: How many shards, or None for one a CPU.
        isolate: Whether "auto" must keep every env out of the caller.
        ray_options: For `RaySite`.

    Returns:
        The name of what was chosen, the site, the shares, and the functions in the form that the site sends.
    """
    n, name = len(factories), one_of("backend", backend, BACKENDS)
    if workers is not None:
        workers = whole_number("workers", workers)
    site: Site
    if name == "ray":
        site = RaySite(ray_options)
        shares = divide(n, min(workers or site.capacity(), n))
    elif ray_options is not None:
        raise ValueError(f"ray_options needs backend='ray', but backend={name!r} was given.")
    else:
        shares = divide(n, 1 if name == "dummy" else min(workers or usable_cpus(), n))
        if name == "auto":
            name = "subproc" if isolate else "dummy" if len(shares) == 1 else "mixed"
        local = shares[0] if name == "mixed" else range(0)
        site = LocalSite() if name == "dummy" else ProcessSite(len(shares), local)
    packed = []
    for index, factory in enumerate(factories):
        try:
            packed.append(site.pack(index, factory))
        except Exception as error:
            site.close()
            if name == "mixed":
                return choose("dummy", factories, None, False)
            raise TypeError(
                f"Env {index}'s function or arguments cannot be pickled for a worker ({error}). "
                "Create such objects inside the env's constructor, or use backend='dummy'."
            ) from error
    return name, site, shares, packed
