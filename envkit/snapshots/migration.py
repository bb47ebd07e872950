"""Reading what earlier releases stored."""

from __future__ import annotations

import pickle
from typing import Any

from envkit.snapshots.savers import Saver

# The modules of release 0.1.0 that a pickle can name, and where their classes and functions are now.
_MOVED = {
    "envkit.common.checks": "envkit.checks",
    "envkit.common.errors": "envkit.errors",
    "envkit.common.freezing": "envkit.introspection.freezing",
    "envkit.common.layers": "envkit.introspection.layers",
    "envkit.common.nested": "envkit.spaces",
    "envkit.common.normalizer": "envkit.preprocessing.normalizer",
    "envkit.common.stacking": "envkit.preprocessing.stacking",
    "envkit.common.statistics": "envkit.preprocessing.statistics",
    "envkit.common.unbatch": "envkit.infos",
    "envkit.make.parallel_wrappers": "envkit.multi.wrappers",
    "envkit.vec.parallel": "envkit.multi.rows",
    "envkit.vec.parcels": "envkit.vec.serialization",
}


class Unpickler(pickle.Unpickler):
    """Also finds the classes and functions of envkit that have moved since the pickle was written."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ImportError:
            if module not in _MOVED:
                raise
            return super().find_class(_MOVED[module], name)


def layers_from_version_1(saved: list[dict[str, Any]], found: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The descriptions of format 1, less SnapshotStart's `starts`: the same starts, taken again, have other bytes."""
    key = "argument starts"
    return [
        {**old, "facts": {**old["facts"], key: new["facts"][key]}}
        if old["name"] == new["name"] == "SnapshotStart" and key in new["facts"]
        else old
        for old, new in zip(saved, found, strict=False)
    ] + saved[len(found) :]


def state_from_version_1(saver: Saver, saved: dict[str, Any]) -> dict[str, Any]:
    """Convert one layer's state from format 1, in which envkit's layers stored every attribute under its own name.

    A key of `_envkit_state` is that name without its leading underscore.
    """
    attributes, state = dict(saved["attributes"]), {}
    for key, attribute in saver.declared.items():
        if found := [name for name in (attribute, f"_{key}", key) if name in attributes]:
            state[key] = attributes.pop(found[0])
    for name in [name for name in attributes if saver.is_internal(name)]:
        state.setdefault(name.lstrip("_"), attributes.pop(name))  # `_envkit_upgrade` may want it.
    return {**saved, "attributes": attributes, "state": state, "version": 1}
