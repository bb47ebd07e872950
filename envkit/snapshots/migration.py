"""Reading the snapshots of earlier releases: formats 1 and 2. The samples in tests/samples hold this to account."""

import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from envkit.introspection import reflection
from envkit.snapshots.savers import Saver

Layer = dict[str, Any]

# The modules that a stored pickle can name, and where their classes and functions are.
MOVED = {
    "envkit.common.checks": "envkit.checks",
    "envkit.common.errors": "envkit.errors",
    "envkit.common.freezing": "envkit.preprocessing.freezing",
    "envkit.common.layers": "envkit.introspection.layers",
    "envkit.common.nested": "envkit.spaces",
    "envkit.common.normalizer": "envkit.preprocessing.normalizer",
    "envkit.common.stacking": "envkit.preprocessing.stacking",
    "envkit.common.statistics": "envkit.preprocessing.statistics",
    "envkit.common.unbatch": "envkit.infos",
    "envkit.introspection.freezing": "envkit.preprocessing.freezing",
    "envkit.make.parallel_wrappers": "envkit.multi.wrappers",
    "envkit.vec.parallel": "envkit.multi.rows",
    "envkit.vec.parcels": "envkit.vec.serialization",
}
# By the name of a class with hooks, a function that brings a stored state up to date in place.
UPGRADES: dict[str, Callable[[Layer], None]] = {
    # It knew no place in its log, and did not report the endings that wrappers add.
    "Monitor": lambda saved: saved.update(own=(*saved["own"], None, (None, True, False, None, True))),
}

_ISOLATING = ("IsolateRNG", "ParallelIsolateRNG")
# Format 1 has all the private attributes of envkit's layers. These are state, and the rest follow from arguments.
_STATE_IN_FORMAT_1 = {
    "_actions", "_frames", "_func", "_held", "_lives", "_observations", "_owed", "_penalty", "_pending", "_postponed",
    "_random", "_rewards", "_scale", "_steps",
}  # fmt: skip


class Unpickler(pickle.Unpickler):
    """Also finds the classes and functions of envkit that have moved since the pickle was written."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if module not in MOVED:
                raise
            return self.find_class(MOVED[module], name)


def layers(saved: list[Layer], found: list[Layer]) -> list[Layer]:
    """Return the stored descriptions as they would be made today, given those of the env that is restored."""
    saved = [dict(old) for old in saved if not _isolates(old)]
    key = "argument starts"  # The same starts, taken again, have other bytes.
    for old, new in zip(saved, found, strict=False):
        if _is_ours(old) and key in old["facts"] and key in new["facts"]:
            old["facts"] = old["facts"] | {key: new["facts"][key]}
        if _is_ours(old) and old["name"] == "FusedStack":  # Atari's FrameStack, whose arguments had no defaults.
            defaults = {("argument k", "4"), ("argument padding", "'reset'")}
            old.update(name="FrameStack", facts=dict(old["facts"].items() - defaults))
    return saved


def by_old_depth(snapshot: dict[str, Any], savers: list[Saver]) -> list[Saver]:
    """Return the saver for each stored layer. A reference to an isolating layer leads to the one inside it."""
    stored = snapshot["layers"]
    return [savers[depth - sum(map(_isolates, stored[:depth]))] for depth in range(len(stored))]


def states(snapshot: dict[str, Any], loaded: list[Layer], savers: list[Saver]) -> tuple[list[Layer], list[Any]]:
    """Return the state for each saver, and those of the isolated generators, as the current format has them."""
    pairs = list(zip(snapshot["layers"], loaded, strict=True))
    kept = [(layer, saved) for layer, saved in pairs if not _isolates(layer)]
    for saver, (layer, saved) in zip(savers, kept, strict=True):
        if _is_ours(layer) and snapshot["version"] == 1:
            private = {name: saved["attributes"].pop(name) for name in list(saved["attributes"]) if name[0] == "_"}
            saved["state"] = {name[1:]: value for name, value in private.items() if name in _STATE_IN_FORMAT_1}
            saved["attributes"] |= {name: value for name, value in private.items() if name.startswith("_np_random")}
        _take_over_declared(saver, saved)
        if _is_ours(layer) and layer["name"] == "FusedStack":
            shape, frames = saver.layer.observation_space.shape, b"".join(saved["own"]["frames"])
            saved["own"] = np.frombuffer(frames, np.uint8).reshape(shape) if frames else np.zeros(shape, np.uint8)
        hooks = next((base for base in type(saver.layer).__mro__ if "envkit_restore" in vars(base)), object)
        if reflection.package(hooks) == "envkit" and hooks.__name__ in UPGRADES:  # A user's subclass inherits them.
            UPGRADES[hooks.__name__](saved)
    generators = [saved["state"]["generators"] for layer, saved in pairs if _isolates(layer)]
    return [saved for _, saved in kept], snapshot.get("generators", generators)


def _take_over_declared(saver: Saver, saved: Layer) -> None:
    """envkit's layers stored some attributes under "state", without their underscores, and other private ones not."""
    state, only = saved.pop("state", {}), saver.rules.only
    assigned = reflection.assigned(tuple(b for b in type(saver.layer).__mro__ if reflection.package(b) == "envkit"))
    saved["left_out"] = [*saved["left_out"], *(assigned - {"_cut_short"})]
    for key, value in state.items():
        name = key if key in assigned and f"_{key}" not in assigned else f"_{key}"
        if name in (assigned if only is None else only):
            saved["attributes"][name] = value
    if only is not None and saved["own"] is None and state:
        saved["own"] = state


def _is_ours(layer: Layer) -> bool:
    return layer["origin"] == "envkit"


def _isolates(layer: Layer) -> bool:
    return _is_ours(layer) and layer["name"] in _ISOLATING
