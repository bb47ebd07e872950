"""The connection to a Ray cluster, and the room that it has for actors."""

from __future__ import annotations

import itertools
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

Resources = Mapping[str, float]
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
        start_timeout: The seconds that an actor may take to find room and start.
    """

    def __init__(self, ray_options: Mapping[str, Any] | None) -> None:
        self._options, self.start_timeout = _parse(ray_options)
        self.ray = require("ray", "ray")
        self._identity: Any = None
        self._opened: _Opened | None = None
        self._group: _Group | None = None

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
        self._group = _Group.find(ray, self._options.get("scheduling_strategy"))
        # The CPUs of a placement group, or of a cluster that envkit started, are this job's already. Reserving them
        # again would shut out a second vector env, and cannot be done at all where a Tune trial's trainable holds them.
        self._options.setdefault("num_cpus", 0 if self._group is not None or self.is_local() else 1)

    def options_for(self, number: int) -> dict[str, Any]:
        """The options of one actor, in the form that Ray takes."""
        if self._group is None:
            return {"scheduling_strategy": "SPREAD", **self._options}
        return {**self._options, "scheduling_strategy": self._group.strategy(None if self._needs() else number)}

    def connected(self) -> bool:
        """Whether Ray is still up. Any other call into Ray after `ray.shutdown()` would start a new cluster."""
        return self.ray.is_initialized() and _identity(self.ray) == self._identity

    def capacity(self) -> int:
        """How many actors fit now, with at most one for each CPU if they reserve none. At least one."""
        self.connect()
        needs = self._needs()
        most = sum(_fit({"CPU": 1, **needs}, place) for place in self._places())
        if not needs:
            return max(1, most if self._group is None else len(self._group.seats))
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (free := _fit(needs, self._free())) < most and time.monotonic() < deadline:
            time.sleep(0.05)
        return max(1, min(most, free))

    def describe_room(self) -> str:
        """What an actor needs, beside what there is."""
        free, places, whose = self._free(), self._places(), "cluster" if self._group is None else "placement group"
        parts = [
            f"{amount:g} {name} ({free.get(name, 0):g} of the {whose}'s {sum(p.get(name, 0) for p in places):g} free)"
            for name, amount in self._needs().items()
        ]
        waiting = "" if self._group is None or self._group.is_placed() else " The placement group has no nodes yet."
        return f"Each actor needs {', '.join(parts) or 'no resources'}.{waiting}"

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
        needs = {name: self._options.get(key) for key, name in _AMOUNTS.items()} | self._options["resources"]
        return {name: amount for name, amount in needs.items() if amount}

    def _places(self) -> list[Resources]:
        """The resources of each node, or of each bundle of the placement group."""
        if self._group is not None:
            return list(self._group.bundles.values())
        return [node["Resources"] for node in self.ray.nodes() if node["Alive"]]

    def _free(self) -> Resources:
        return self.ray.available_resources() if self._group is None else self._group.free(self._group.index)


class _Group:
    """The placement group that actors go into.

    Attributes:
        index: The only bundle to use, or -1 for any.
        bundles: The resources of those to use, by index.
        seats: A bundle's index for each CPU that is free, or for each CPU if none is. The bundles take turns.
    """

    def __init__(self, ray: Any, group: Any, index: int) -> None:
        self._ray, self._group, self.index = ray, group, index
        self.bundles: dict[int, Resources] = {i: b for i, b in enumerate(group.bundle_specs) if index in (-1, i)}
        available = ray.available_resources()
        free = {i: self.free(i, available) for i in self.bundles}
        unused = int(self.free(-1, available).get("CPU", 0))  # What was reserved in "any bundle" shows only here.
        listed = all(free.values())  # A new group's bundles take a moment to appear, and nothing is in them yet.
        self.seats = (_seats(free)[:unused] if listed else []) or _seats(self.bundles)

    @classmethod
    def find(cls, ray: Any, strategy: Any) -> _Group | None:
        """The group that a scheduling strategy names, or with no strategy the one that this process is in."""
        group = (
            ray.util.get_current_placement_group() if strategy is None else getattr(strategy, "placement_group", None)
        )
        if group is None or group.is_empty:
            return None
        return cls(ray, group, getattr(strategy, "placement_group_bundle_index", -1))

    def strategy(self, number: int | None) -> Any:
        """Ray picks a bundle for an actor that reserves something. Others have a `number`, by which they are spread."""
        index = self.seats[number % len(self.seats)] if number is not None and self.seats else self.index
        return self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, index)

    def free(self, index: int, available: Resources | None = None) -> Resources:
        """What is free in one bundle, or with -1 in all. Ray lists it under names such as `CPU_group_0_<id>`."""
        suffix = f"_group_{self._group.id.hex()}" if index < 0 else f"_group_{index}_{self._group.id.hex()}"
        available = self._ray.available_resources() if available is None else available
        return {name.removesuffix(suffix): amount for name, amount in available.items() if name.endswith(suffix)}

    def is_placed(self) -> bool:
        return self._ray.util.placement_group_table(self._group).get("state") == "CREATED"


def _seats(bundles: Mapping[int, Resources]) -> list[int]:
    each = [[index] * _fit({"CPU": 1}, bundle) for index, bundle in bundles.items()]
    return [index for turn in itertools.zip_longest(*each) for index in turn if index is not None]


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
    return options, seconds


def _connect(ray: Any) -> bool:
    """Join the cluster at RAY_ADDRESS, or start one on this machine. Returns whether one was started."""
    address = os.environ.get("RAY_ADDRESS") or "local"  # With no address, Ray would join any cluster that it finds.
    if address != "local":
        ray.init(address, logging_level=logging.WARNING)
        return False
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_worker_niceness", "0")  # Ray would run the envs at a lower priority than all else.
    ray.init(address, num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.WARNING)
    return True


def _identity(ray: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _fit(needs: Resources, room: Resources) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
