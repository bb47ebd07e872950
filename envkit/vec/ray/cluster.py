"""The connection to a Ray cluster, and the room that it has for actors."""

from __future__ import annotations

import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from envkit.checks import one_of, positive_number, real_number
from envkit.extras import require
from envkit.system.resources import usable_cpus

Resources = Mapping[str, float]
_AMOUNTS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}
_OPTIONS = (*_AMOUNTS, "resources", "accelerator_type", "label_selector", "scheduling_strategy", "runtime_env")
_START_SECONDS = 60.0
_SETTLE_SECONDS = 0.5  # Ray's count of free resources lags behind actors that have just ended.

_lock = threading.RLock()  # Reentrant, because the garbage collector may close a vector env at any time.
_ours: dict[tuple[str, str], bool] = {}  # The connections that envkit made, and whether it also started the cluster.
_holders: set[Cluster] = set()  # Of those.


class Cluster:
    """One vector env's hold on Ray. The last to let go ends a connection that envkit made.

    Attributes:
        start_timeout: The seconds that an actor may take to find room and start.
        is_local: Whether envkit started this cluster, on this machine.
    """

    def __init__(self, ray_options: Mapping[str, Any] | None) -> None:
        self._options, self.start_timeout = _parse(ray_options)
        self.ray = ray = require("ray", "ray")
        with _lock:
            if not ray.is_initialized():
                _connect(ray)
            self._identity = _identity(ray)
            if self._identity in _ours:
                _holders.add(self)
        self.is_local = _ours.get(self._identity, False)
        asked = self._options.get("scheduling_strategy")
        group = ray.util.get_current_placement_group() if asked is None else getattr(asked, "placement_group", None)
        self._group: Any = None if group is None or group.is_empty else group
        self._bundle = getattr(asked, "placement_group_bundle_index", -1)  # The only one to use, or -1 for any.
        self._seats = self._find_seats() if self._group else []
        # The CPUs of a placement group, or of a cluster that envkit started, are this job's already. Reserving them
        # again would shut out a second vector env, and cannot be done at all where a Tune trial's trainable holds them.
        self._options.setdefault("num_cpus", 0 if self._group or self.is_local else 1)
        needs = {name: self._options.get(key) for key, name in _AMOUNTS.items()} | self._options["resources"]
        self._needs = {name: amount for name, amount in needs.items() if amount}

    def options_for(self, number: int) -> dict[str, Any]:
        """Those of one actor. In a group, Ray picks a bundle for one that reserves something, and others take turns."""
        if not self._group:
            return {"scheduling_strategy": "SPREAD", **self._options}
        bundle = self._seats[number % len(self._seats)] if self._seats and not self._needs else self._bundle
        strategy = self.ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(self._group, bundle)
        return {**self._options, "scheduling_strategy": strategy}

    def connected(self) -> bool:
        """Whether Ray is still up. Any other call into Ray after `ray.shutdown()` would start a new cluster."""
        return self.ray.is_initialized() and _identity(self.ray) == self._identity

    def capacity(self) -> int:
        """How many actors fit now, with at most one for each CPU if they reserve none. At least one."""
        most = sum(_fit({"CPU": 1, **self._needs}, place) for place in self._places().values())
        if not self._needs:
            return max(1, len(self._seats) if self._group else most)
        deadline = time.monotonic() + _SETTLE_SECONDS
        while (free := _fit(self._needs, self._free(self._bundle))) < most and time.monotonic() < deadline:
            time.sleep(0.05)
        return max(1, min(most, free))

    def describe_room(self) -> str:
        """What an actor needs, beside what there is."""
        free, places = self._free(self._bundle), self._places().values()
        whose = "placement group" if self._group else "cluster"
        parts = [
            f"{amount:g} {name} ({free.get(name, 0):g} of the {whose}'s {sum(p.get(name, 0) for p in places):g} free)"
            for name, amount in self._needs.items()
        ]
        placed = not self._group or self.ray.util.placement_group_table(self._group).get("state") == "CREATED"
        waiting = "" if placed else " The placement group has no nodes yet."
        return f"Each actor needs {', '.join(parts) or 'no resources'}.{waiting}"

    def release(self) -> None:
        """Let go. This may be repeated."""
        with _lock:
            if self in _holders:
                _holders.remove(self)
                if self.connected() and not any(other.connected() for other in list(_holders)):
                    self.ray.shutdown()

    def _places(self) -> dict[int, Resources]:
        """The resources of each node, or of each bundle to use, by its index."""
        if self._group:
            return {i: bundle for i, bundle in enumerate(self._group.bundle_specs) if self._bundle in (-1, i)}
        return {i: node["Resources"] for i, node in enumerate(self.ray.nodes()) if node["Alive"]}

    def _free(self, bundle: int, available: Resources | None = None) -> Resources:
        """What is free in one bundle, or with -1 in all. Ray lists that under names such as `CPU_group_0_<id>`."""
        suffix = f"_group{f'_{bundle}' if bundle >= 0 else ''}_{self._group.id.hex()}" if self._group else ""
        available = available or self.ray.available_resources()
        return {name.removesuffix(suffix): amount for name, amount in available.items() if name.endswith(suffix)}

    def _find_seats(self) -> list[int]:
        """A bundle's index for each CPU that is free, or for each CPU if none is."""
        available, bundles = self.ray.available_resources(), self._places()
        free = {index: self._free(index, available) for index in bundles}
        unused = int(self._free(-1, available).get("CPU", 0))  # What was reserved in "any bundle" shows only here.
        listed = all(free.values())  # A new group's bundles take a moment to appear, and nothing is in them yet.
        return (_in_turns(free)[:unused] if listed else []) or _in_turns(bundles)


def _in_turns(bundles: Mapping[int, Resources]) -> list[int]:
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


def _connect(ray: Any) -> None:
    """Join the cluster at RAY_ADDRESS, or start one on this machine."""
    address = os.environ.get("RAY_ADDRESS") or "local"  # With no address, Ray would join any cluster that it finds.
    if address == "local":
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ.setdefault("RAY_worker_niceness", "0")  # Ray would run the envs at a lower priority than all else.
        ray.init(address, num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.WARNING)
    else:
        ray.init(address, logging_level=logging.WARNING)
    _ours[_identity(ray)] = address == "local"


def _identity(ray: Any) -> tuple[str, str]:
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_job_id()


def _fit(needs: Resources, room: Resources) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in needs.items())
