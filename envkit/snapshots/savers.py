"""What the state of one layer is, for each kind of layer."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from envkit.errors import SnapshotError
from envkit.snapshots import ale, inspection, randomness

SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")

# How a layer was built and how it is shown. These stay as they are in the env that is restored.
_SETUP = frozenset(
    {*SPACES, *(f"_{name}" for name in SPACES), "spec", "_cached_spec", "metadata", "_metadata", "render_mode"}
    | {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "envkit_ignores"}
)
_PYGAME_DISPLAY = ("Surface", "Clock", "Font", "Window")


class Saver:
    """Saves a layer's attributes and the generators of its spaces. Subclasses add what attributes cannot hold.

    Attributes:
        resources: Attributes that are never replaced. References to them from anywhere in the stack lead, after a
            restore, to the restored env's own.
    """

    resources: tuple[str, ...] = ()

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.name = type(layer).__name__
        self.is_wrapper = isinstance(layer, (gymnasium.Wrapper, VectorWrapper))
        ignored = inspection.own_attribute(layer, "envkit_ignores", ())
        if isinstance(ignored, str):
            raise SnapshotError(f"{self.name}.envkit_ignores must be a tuple of names: write ({ignored!r},).")
        self.ignored = {*ignored, *(["closed"] if isinstance(layer, VectorEnv) else [])}

    def save(self) -> dict[str, Any]:
        """The layer's state. It shares memory with the layer, and is pickled at once."""
        if isinstance(self.layer, gymnasium.Env) and not self.is_wrapper:
            # Generators that would be made on first use are made now, so that every replay draws the same numbers.
            _ = self.layer.np_random
        for space in self._spaces():
            if space._np_random is None:
                space._np_random = np.random.default_rng()
        attributes, left_out = self._attributes()
        return {
            "attributes": attributes,
            "left_out": left_out,
            "generators": [space._np_random for space in self._spaces()],
            "own": self._save_own(),
        }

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
        for space, generator in zip(self._spaces(), saved["generators"], strict=True):
            space._np_random = generator
        self._restore_own(saved["own"])

    def facts(self) -> dict[str, Any]:
        """What else must be equal for a snapshot to fit."""
        return {}

    def anchors(self) -> dict[str, Any]:
        """The objects that stand for themselves in a snapshot, by name."""
        found = {name: getattr(self.layer, name, None) for name in (*SPACES, *self.resources)}
        return {"": self.layer, **{name: value for name, value in found.items() if value is not None}}

    def memory(self) -> dict[str, np.ndarray]:
        """Arrays that are restored in place, and that attributes may be views of."""
        return {}

    def _attributes(self) -> tuple[dict[str, Any], list[str]]:
        """The attributes that are state, and the names of those that the layer keeps."""
        skipped = _SETUP | self.ignored | {*self.resources, *(["env"] if self.is_wrapper else [])}
        slots = {name: getattr(self.layer, name) for name in _slots(self.layer) if hasattr(self.layer, name)}
        found = {name: value for name, value in (vars(self.layer) | slots).items() if name not in skipped}
        kept = [name for name, value in found.items() if _is_display(value) or _is_library_function(value)]
        return {name: value for name, value in found.items() if name not in kept}, kept

    def _save_own(self) -> Any:
        randomness.refuse_in_class(type(self.layer))  # type: ignore[arg-type]

    def _restore_own(self, own: Any) -> None:
        pass

    def _spaces(self) -> list[Space[Any]]:
        inner = self.layer.env if self.is_wrapper else None
        spaces = [(name, getattr(self.layer, name, None)) for name in SPACES]
        return [part for name, space in spaces if space is not getattr(inner, name, None) for part in _parts(space)]


class _Hooked(Saver):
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
        if self._heirs:
            randomness.refuse_in_class(type(self.layer), self._heirs)  # type: ignore[arg-type]
        return self.layer.envkit_snapshot()

    def _restore_own(self, own: Any) -> None:
        self.layer.envkit_restore(own)


class _Atari(Saver):
    resources = ("ale", "_action_set")

    def check(self, saved: dict[str, Any]) -> None:
        ale._emulator(self.layer)  # Refuses the settings under which `load` would.

    def _save_own(self) -> Any:
        super()._save_own()
        return ale.save(self.layer)

    def _restore_own(self, own: Any) -> None:
        ale.load(self.layer, own)


class _Sync(Saver):
    resources = ("envs", "env_fns")

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.ignored |= {"copy", "observation_mode"}

    def check(self, saved: dict[str, Any]) -> None:
        from envkit.snapshots import check_fit

        for index, (env, state) in enumerate(zip(self.layer.envs, saved["own"], strict=True)):
            try:
                check_fit(env, state)
            except SnapshotError as error:
                raise SnapshotError(f"Env {index}: {error}") from None

    def _save_own(self) -> Any:
        from envkit.snapshots import snapshot

        return [snapshot(env) for env in self.layer.envs]

    def _restore_own(self, own: Any) -> None:
        from envkit.snapshots import restore

        for env, state in zip(self.layer.envs, own, strict=True):
            restore(env, state)


def saver_for(layer: Any) -> Saver:
    """The saver for this kind of layer."""
    if isinstance(layer, VectorEnv) and layer.closed:
        raise SnapshotError("The vector env is closed.")
    if hasattr(type(layer), "envkit_snapshot") or hasattr(type(layer), "envkit_restore"):
        return _Hooked(layer)
    if isinstance(layer, SyncVectorEnv):
        return _Sync(layer)
    if isinstance(layer, AsyncVectorEnv):
        raise SnapshotError(
            "Gymnasium's AsyncVectorEnv keeps state in its workers that cannot be reached. "
            "Use envkit.make_vec or envkit.vec.SubprocVecEnv."
        )
    if _is_a(layer, "ale_py.env", "AtariEnv"):
        return _Atari(layer)
    if _is_a(layer, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        from envkit.snapshots.physics import MujocoSaver

        return MujocoSaver(layer)
    return Saver(layer)


def _is_a(layer: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a simulator that is not in use."""
    return isinstance(layer, getattr(sys.modules.get(module), name, ()))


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


def _is_display(value: Any) -> bool:
    """Whether `value` is a window, a figure or a sprite, or a list or dict of nothing else."""
    if isinstance(value, (list, tuple, dict)):
        return len(value) > 0 and all(map(_is_display, value.values() if isinstance(value, dict) else value))
    package = inspection.package(type(value))
    return package == "matplotlib" or (package == "pygame" and type(value).__name__ in _PYGAME_DISPLAY)


def _is_library_function(value: Any) -> bool:
    """Gymnasium's wrappers and ours make functions from their arguments, and keep no state in them."""
    return isinstance(value, FunctionType) and inspection.from_library(value) and "<locals>" in value.__qualname__


def _is_set(value: Any) -> bool:
    """False for what an attribute holds until the first `render()` fills it."""
    return value is not None and not (isinstance(value, (list, tuple, dict)) and not value)
