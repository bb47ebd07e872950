"""The state of one layer: an env or a wrapper.

A user's layer is saved as its attributes, or by its hooks. envkit's own layers declare their state instead, so that
stored snapshots do not depend on private names. A class sets these:

    _envkit_state     {stored key: attribute}. The values are plain data. The other private attributes that the class
                      assigns are not stored: they must follow from its arguments. Public ones are stored by name.
    _envkit_name      The layer's name in a snapshot. It is the class's name unless the class has been renamed.
    _envkit_version   1 unless the keys or their meaning have changed. Then `_envkit_upgrade(state, version)` returns
                      the current dict for an older one.
"""

from __future__ import annotations

import copyreg
from collections.abc import Iterator
from functools import lru_cache
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv, VectorWrapper

from envkit.errors import SnapshotError
from envkit.seeding import Streams
from envkit.snapshots import displays, inspection

SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")

# How a layer was built and how it is shown. These stay as they are in the env that is restored.
_SETUP = frozenset(
    {*SPACES, *(f"_{name}" for name in SPACES), "spec", "_cached_spec", "metadata", "_metadata", "render_mode"}
    | {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "envkit_ignores"}
)


class Saver:
    """Saves a layer's attributes and the generators of its spaces. Subclasses add what attributes cannot hold.

    Attributes:
        resources: Attributes that are never replaced. References to them from anywhere in the stack lead, after a
            restore, to the restored env's own.
        streams: The env's own `np.random` and `random`, if the layer lies inside `IsolateRNG`.
    """

    resources: tuple[str, ...] = ()
    streams: Streams | None = None

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.name = vars(type(layer)).get("_envkit_name", type(layer).__name__)
        self.version: int = getattr(type(layer), "_envkit_version", 1)
        self.declared, self._internal = _declarations(type(layer))  # type: ignore[arg-type]
        self.is_wrapper = isinstance(layer, (gymnasium.Wrapper, VectorWrapper))
        ignored = inspection.own_attribute(layer, "envkit_ignores", ())
        if isinstance(ignored, str):
            raise SnapshotError(f"{self.name}.envkit_ignores must be a tuple of names: write ({ignored!r},).")
        self.ignored = {*ignored, *(["closed"] if isinstance(layer, VectorEnv) else [])}

    @property
    def isolated(self) -> bool:
        """Whether what the layer draws from `np.random` and `random` is part of the snapshot."""
        return self.streams is not None

    def save(self) -> dict[str, Any]:
        """The layer's state. It shares memory with the layer, and is pickled at once."""
        if isinstance(self.layer, gymnasium.Env) and not self.is_wrapper:
            # Generators that would be made on first use are made now, so that every replay draws the same numbers.
            _ = self.layer.np_random
        for space in self._spaces():
            _ = space.np_random
        attributes, left_out = self._attributes()
        return {
            "attributes": attributes,
            "left_out": left_out,
            "state": {key: getattr(self.layer, name) for key, name in self.declared.items()},
            "version": self.version,
            "generators": [space._np_random for space in self._spaces()],
            "own": self._save_own(),
        }

    def upgraded(self, saved: dict[str, Any]) -> dict[str, Any]:
        """`saved`, with its declared state as this release of the layer has it."""
        state, version = saved["state"], saved["version"]
        if version > self.version:
            raise SnapshotError(f"The snapshot's {self.name} was saved by a later release. Upgrade envkit.")
        if version < self.version:
            state = self.layer._envkit_upgrade(state, version)
        if missing := self.declared.keys() - state.keys():
            raise SnapshotError(f"The snapshot is damaged: the state of {self.name} has no {min(missing)!r}.")
        return {**saved, "state": state}

    def is_internal(self, name: str) -> bool:
        """Whether an attribute is a private one of envkit's, which is stored under a declared key or not at all."""
        return name in self._internal

    def check(self, saved: dict[str, Any]) -> None:
        """Refuse a state that the layer's description did not show to be unfit."""

    def restore(self, saved: dict[str, Any]) -> None:
        """Take over `saved`, which nothing else refers to."""
        present, kept = self._attributes()
        for name in present.keys() - saved["attributes"].keys() - set(saved["left_out"]):
            # It was set after the snapshot was taken, unless a later release of a library has added it.
            if hasattr(type(self.layer), name) or not inspection.from_library(type(self.layer)):
                object.__delattr__(self.layer, name)
        slots = _slots(self.layer)
        for name, value in saved["attributes"].items():
            if name in self.ignored or (name in kept and not _is_set(value)):
                continue
            if name in slots:
                object.__setattr__(self.layer, name, value)
            else:
                vars(self.layer)[name] = value
        for key, name in self.declared.items():
            setattr(self.layer, name, saved["state"][key])
        for space, generator in zip(self._spaces(), saved["generators"], strict=True):
            space._np_random = generator
        self._restore_own(saved["own"])

    def facts(self) -> dict[str, Any]:
        """What else must be equal for a snapshot to fit."""
        return {}

    def anchors(self) -> dict[str, Any]:
        """The objects that stand for themselves in a snapshot, by name."""
        found = {name: getattr(self.layer, name, None) for name in (*SPACES, *self.resources)}
        found = {name: value for name, value in found.items() if name in self.resources or isinstance(value, Space)}
        found = {f"space {index}": space for index, space in enumerate(self._spaces())} | found
        return {"": self.layer, **{name: value for name, value in found.items() if value is not None}}

    def values(self) -> dict[str, Any]:
        """What the layer's state holds, by attribute."""
        return self._attributes()[0] | {name: vars(self.layer).get(name) for name in self.declared.values()}

    def memory(self) -> dict[str, np.ndarray]:
        """Arrays that are restored in place, and that attributes may be views of."""
        return {}

    def _attributes(self) -> tuple[dict[str, Any], list[str]]:
        """The attributes that are state, and the names of those that the layer keeps."""
        skipped = _SETUP | self.ignored | self._internal | {*self.resources, *(["env"] if self.is_wrapper else [])}
        slots = {name: getattr(self.layer, name) for name in _slots(self.layer) if hasattr(self.layer, name)}
        found = {name: value for name, value in (vars(self.layer) | slots).items() if name not in skipped}
        ours = inspection.from_library(type(self.layer))  # Those envs are known to observe none of their surfaces.
        kept = [name for name, v in found.items() if displays.is_display(v, ours) or _is_library_function(v)]
        return {name: value for name, value in found.items() if name not in kept}, kept

    def _save_own(self) -> Any:
        return None

    def _restore_own(self, own: Any) -> None:
        pass

    def _spaces(self) -> list[Space[Any]]:
        inner = self.layer.env if self.is_wrapper else None
        spaces = [(name, getattr(self.layer, name, None)) for name in SPACES]
        return [part for name, space in spaces if space is not getattr(inner, name, None) for part in _parts(space)]


class HookedSaver(Saver):
    """A layer that saves itself."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        if not (hasattr(type(layer), "envkit_snapshot") and hasattr(type(layer), "envkit_restore")):
            raise SnapshotError(f"{self.name} must define both envkit_snapshot and envkit_restore, or neither.")
        self._heirs = inspection.bases_above(type(layer), "envkit_snapshot")

    def check(self, saved: dict[str, Any]) -> None:
        if hasattr(type(self.layer), "envkit_check"):
            self.layer.envkit_check(saved["own"])

    def _attributes(self) -> tuple[dict[str, Any], list[str]]:
        """Only what the hook cannot know of: the state of base classes, and of subclasses that inherit the hook."""
        names = {*getattr(type(self.layer), "_envkit_keeps", ()), *inspection.assigned(self._heirs)}
        if isinstance(self.layer, gymnasium.Env):
            names |= {"_np_random", "_np_random_seed"}
        attributes, kept = super()._attributes()
        return {name: value for name, value in attributes.items() if name in names}, kept

    def _save_own(self) -> Any:
        return self.layer.envkit_snapshot()

    def _restore_own(self, own: Any) -> None:
        self.layer.envkit_restore(own)


@lru_cache(maxsize=256)
def _declarations(kind: type) -> tuple[dict[str, str], frozenset[str]]:
    """What `kind` and its bases declare, and all the attributes that are therefore not stored by name."""
    bases = tuple(base for base in reversed(kind.__mro__) if "_envkit_state" in vars(base))
    declared = {key: name for base in bases for key, name in vars(base)["_envkit_state"].items()}
    users = tuple(base for base in kind.__mro__ if not inspection.from_library(base))
    private = {name for name in inspection.assigned(bases) - inspection.assigned(users) if name.startswith("_")}
    return declared, frozenset({*private, *declared.values()})


def _slots(layer: Any) -> list[str]:
    return copyreg._slotnames(type(layer))  # type: ignore[attr-defined]


def _parts(space: Any) -> Iterator[Space[Any]]:
    """`space` and the spaces inside it, each of which samples from a generator of its own."""
    if isinstance(space, Space):
        yield space
        inside = getattr(space, "spaces", ())
        named = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
        for part in (*(inside.values() if isinstance(inside, dict) else inside), *named):
            yield from _parts(part)


def _is_library_function(value: Any) -> bool:
    """Gymnasium's wrappers and ours make functions from their arguments, and keep no state in them."""
    return isinstance(value, FunctionType) and inspection.from_library(value) and "<locals>" in value.__qualname__


def _is_set(value: Any) -> bool:
    """False for what an attribute holds until the first `render()` fills it."""
    return value is not None and not (isinstance(value, (list, tuple, dict)) and not value)
