"""The connection to a Ray cluster, and the room that it has for actors."""

from __future__ import annotations

import logging
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from envkit.checks import one_of, positive_number, real_number
from envkit.extras import require
from envkit.system.resources import usable_cpus

_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OPTIONS = (*_AMOUNTS, "resources", "accelerator_type", "label_selector", "scheduling_strategy", "runtime_env")
_START_SECONDS = 60.0
_SETTLE_SECONDS = 0.5  # Ray's count of free resources lags behind actors that have just ended.


class _Opened(NamedTuple):
    """A connection that envkit made, and must therefore end."""

    identity: Any
    local: bool
    users: set[Cluster]


_lock = threading.RLock()  # Reentrant, because the garbage collector may close a vector env at any time.
_opened: _Opened | None = None


class Cluster:
    """One vector env's hold on Ray. The last to let go ends a connection that envkit made.

    Attributes:
        options: For each actor, in the form that Ray takes.
        start_timeout: The seconds that an actor may take to find room and start.
    """

    def __init__(self, ray_options: Mapping[str, Any] | None) -> None:
        self.options, self.start_timeout = _parse(ray_options)
        self.ray = require("ray", "ray")
        self._identity: Any = None
        self._opened: _Opened | None = None

    def connect(self) -> None:
        """Take hold, the first time that this is called. It is left until needed, so that bad input starts nothing."""
        global _opened
        if self._identity is not None:
            return
        ray = self.ray
        with _lock:
            if not ray.is_initialized():
                local = _connect(ray)
                _opened = _Opened(_identity(ray), local, set())
            self._identity = _identity(ray)
            self._opened = _opened if _opened is not None and _opened.identity == self._identity else None
            if self._opened is not None:
                self._opened.users.add(self)
        # Nobody else uses a cluster that envkit started, and a reservation would shut out a second vector env.
        self.options.setdefault("num_cpus", 0 if self._opened is not None and self._opened.local else 1)

    def connected(self) -> bool:
        """Whether Ray is still up. Any other call into Ray after `ray.shutdown()` would start a new cluster."""
        return self.ray.is_initialized() and _identity(self.ray) == self._identity

    def capacity(self) -> int:
        """How many actors fit now, with at most one for each CPU if they reserve none. At least one."""
        needs = self._needs()
        nodes = [node["Resources"] for node in self.ray.nodes() if node["Alive"]]
        most = sum(_fit({"CPU": 1, **needs}, node) for node in nodes)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (free := _fit(needs, self.ray.available_resources()) if needs else most) < most:
            if time.monotonic() > deadline:
                break
            time.sleep(0.05)
        return max(1, min(most, free))

    def describe_room(self) -> str:
        """What an actor needs, beside what the cluster has."""
        free, total = self.ray.available_resources(), self.ray.cluster_resources()
        parts = [
            f"{amount:g} {name} ({free.get(name, 0):g} of the cluster's {total.get(name, 0):g} free)"
            for name, amount in self._needs().items()
        ]
        return f"Each actor needs {', '.join(parts) or 'no resources'}."

    def is_local(self) -> bool:
        """Whether envkit started this cluster, on this machine."""
        return self._opened is not None and self._opened.local

    def release(self) -> None:
        """Let go. This may be repeated."""
        with _lock:
            opened, self._opened = self._opened, None
            if opened is not None:
                opened.users.discard(self)
                if not opened.users and self.connected():
                    self.ray.shutdown()

    def _needs(self) -> dict[str, float]:
        needs = {name: self.options.get(key) for key, name in _AMOUNTS.items()} | self.options.get("resources", {})
        return {name: amount for name, amount in needs.items() if amount}


def _parse(ray_options: Mapping[str, Any] | None) -> tuple[dict[str, Any], float]:
    if not isinstance(ray_options, Mapping | None):
        raise TypeError(f"ray_options must be a dict, such as {{'num_cpus': 2}}, not {ray_options!r}.")
    for key in ray_options or ():
        one_of("Each key of ray_options", key, (*_OPTIONS, "start_timeout"))
    options = {key: value for key, value in (ray_options or {}).items() if value is not None}
    seconds = positive_number("ray_options['start_timeout']", options.pop("start_timeout", _START_SECONDS))
    for key in _AMOUNTS.keys() & options:
        options[key] = real_number(f"ray_options[{key!r}]", options[key], 0)
    if not isinstance(resources := options.get("resources", {}), Mapping):
        raise TypeError(f"ray_options['resources'] must be a dict from name to amount, not {resources!r}.")
    options["resources"] = {
        name: real_number(f"ray_options['resources'][{name!r}]", amount, 0) for name, amount in resources.items()
    }
    return {"scheduling_strategy": "SPREAD", **options}, seconds


def _connect(ray: Any) -> bool:
    """Join the cluster at RAY_ADDRESS, or start one on this machine. Returns whether one was started."""
    address = os.environ.get("RAY_ADDRESS") or "local"  # With no address, Ray would join any cluster that it finds.
    if address != "local":
        ray.init(address, logging_level=logging.WARNING)
        return False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray.init(address, num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.WARNING)
    return True


def _identity(ray: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _fit(needs: Mapping[str, float], room: Mapping[str, float]) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
