"""The state of one layer, an env or a wrapper: its attributes, or what its hooks return."""

import copyreg
from collections.abc import Callable
from functools import lru_cache
from itertools import takewhile
from types import FunctionType
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv, VectorWrapper

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.seeding import Streams
from envkit.snapshots import displays, draws

WRAPPERS = (gymnasium.Wrapper, VectorWrapper)
_SPACES = ("observation_space", "action_space", "single_observation_space", "single_action_space")
_WRAPPERS_SPACES = ("_observation_space", "_action_space", *_SPACES[2:])
_LEAVES = (spaces.Box, spaces.Discrete)
_PLAIN = frozenset({type(None), bool, int, float, str, np.ndarray, np.random.Generator})

# How a layer was built and how it is shown. These stay as they are in the env that is restored.
_SETUP = frozenset(
    {*_SPACES, *(f"_{name}" for name in _SPACES), "spec", "_cached_spec", "metadata", "_metadata", "render_mode"}
    | {"_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs", "envkit_ignores"}
)


class Saver:
    """Saves a layer's attributes and the generators of its spaces. Subclasses add what attributes cannot hold."""

    resources: tuple[str, ...] = ()  # Attributes that are never replaced. References lead to the restored env's own.
    ignores: tuple[str, ...] = ()  # As `envkit_ignores`, for a class of another library.
    streams: tuple[Streams, ...] = ()  # Those of each `IsolateRNG` around the layer, outermost first.

    def __init__(self, layer: Any) -> None:
        self.layer, self.name = layer, type(layer).__name__
        self.is_wrapper = isinstance(layer, WRAPPERS)
        own = vars(layer)
        ignores = own.get("envkit_ignores") or getattr(type(layer), "envkit_ignores", ())
        if isinstance(ignores, str):
            raise SnapshotError(f"{self.name}.envkit_ignores must be a tuple of names: write ({ignores!r},).")
        self.rules = _rules(type(layer), type(self), *ignores)  # type: ignore[arg-type]
        self.spaces: dict[str, Any] = {}  # Those that it does not take from the layer inside, by attribute.
        self.parts: list[Space[Any]] = []  # They and the spaces inside them, each with its own generator.
        if self.rules.passes_spaces and all(own.get(name) is None for name in _WRAPPERS_SPACES):
            return
        for name in _SPACES:
            space = getattr(layer, name, None)
            if space is not None and not (self.is_wrapper and space is getattr(layer.env, name, None)):
                self.spaces[name] = space
                self.parts += _parts(space)

    def save(self) -> dict[str, Any]:
        """The layer's state. It shares memory with the layer, and is pickled at once."""
        if isinstance(self.layer, VectorWrapper) and getattr(self.layer, "_cut_short", False):
            raise SnapshotError("Cannot take a snapshot now. The last step or reset did not finish, so reset first.")
        if not self.streams:
            draws.refuse_global_draws(type(self.layer))  # type: ignore[arg-type]
        if not self.is_wrapper and isinstance(self.layer, gymnasium.Env):
            _ = self.layer.np_random  # It would be made on first use, and every replay must draw the same numbers.
        attributes, left_out = self.attributes()
        generators = [make_generator(space) for space in self.parts]
        return {"attributes": attributes, "left_out": left_out, "generators": generators, "own": self._save_own()}

    def check(self, saved: dict[str, Any]) -> None:
        """Refuse a state that the layer's description did not show to be unfit."""

    def restore(self, saved: dict[str, Any]) -> None:
        """Take over `saved`, which nothing else refers to."""
        layer, attributes, (present, kept) = self.layer, saved["attributes"], self.attributes()
        for name in present.keys() - attributes.keys():
            # It was set after the snapshot was taken, unless a later release of a library has added it.
            if name not in saved["left_out"] and (hasattr(type(layer), name) or not self.rules.from_library):
                object.__delattr__(layer, name)
        for name in [*self.rules.ignored, *(name for name in kept if not _is_set(attributes.get(name)))]:
            attributes.pop(name, None)
        for name in self.rules.slots:
            if name in attributes:
                object.__setattr__(layer, name, attributes.pop(name))
        vars(layer).update(attributes)
        for space, generator in zip(self.parts, saved["generators"], strict=True):
            space._np_random = generator
        self._restore_own(saved["own"])

    def attributes(self) -> tuple[dict[str, Any], list[str]]:
        """The attributes that are state, and the names of those that the layer keeps because of their values."""
        layer, rules = self.layer, self.rules
        found = {name: value for name, value in vars(layer).items() if name not in rules.skipped}
        for name in rules.slots:
            if hasattr(layer, name):
                found[name] = getattr(layer, name)
        if rules.only is not None:
            found = {name: value for name, value in found.items() if name in rules.only}
        # A library's envs are known to observe none of their surfaces.
        kept = [
            name
            for name, value in found.items()
            if type(value) not in _PLAIN and (displays.is_display(value, rules.from_library) or _is_helper(value))
        ]
        for name in kept:
            del found[name]
        return found, kept

    def anchors(self) -> dict[str, Any]:
        """The objects that stand for themselves in a snapshot, by name."""
        found = {"": self.layer, "env": self.layer.env} if self.is_wrapper else {"": self.layer}
        for index, space in enumerate(self.parts):
            found[f"space {index}"] = space
        for name, space in self.spaces.items():
            if isinstance(space, Space):
                found[name] = space
        for name in self.resources:
            if (resource := getattr(self.layer, name, None)) is not None:
                found[name] = resource
        return found

    def facts(self) -> dict[str, Any]:
        """What else must be equal for a snapshot to fit."""
        return {}

    def memory(self) -> dict[str, np.ndarray]:
        """Arrays that are restored in place, and that attributes may be views of."""
        return {}

    def _save_own(self) -> Any:
        return None

    def _restore_own(self, own: Any) -> None:
        pass


class HookedSaver(Saver):
    """A layer that saves itself."""

    def check(self, saved: dict[str, Any]) -> None:
        if hasattr(type(self.layer), "envkit_check"):
            self._call(self.layer.envkit_check, saved["own"])

    def _save_own(self) -> Any:
        return self._call(self.layer.envkit_snapshot)

    def _restore_own(self, own: Any) -> None:
        self._call(self.layer.envkit_restore, own)

    def _call(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        if not self.streams or self.rules.from_library:
            return hook(*arguments)
        return self.streams[-1].call(hook, *arguments)


class Rules:
    """Which attributes of a class are state."""

    def __init__(self, kind: type, saver: type[Saver], *ignores: str) -> None:
        inherited = (name for base in kind.__mro__ for name in vars(base).get("envkit_ignores", ()))
        # Attributes to leave alone, and arguments that may differ.
        self.ignored = {*ignores, *inherited, *saver.ignores, *(["closed"] if issubclass(kind, VectorEnv) else [])}
        # All the attributes that are not stored.
        self.skipped = _SETUP | self.ignored | {*saver.resources, *(["env"] if issubclass(kind, WRAPPERS) else [])}
        self.only = _beyond_hooks(kind) if saver is HookedSaver else None
        self.slots = [name for name in copyreg._slotnames(kind) if name not in self.skipped]  # type: ignore[attr-defined]
        self.from_library = reflection.from_library(kind)
        # Whether it is a wrapper that has the spaces of the layer inside until it sets its own.
        self.passes_spaces = all(getattr(kind, n, None) is getattr(gymnasium.Wrapper, n, None) for n in _SPACES)


_rules = lru_cache(maxsize=512)(Rules)


def _beyond_hooks(kind: type) -> frozenset[str]:
    """The state of subclasses that inherit the hooks, and of envkit's hookless bases of wrappers."""
    heirs = takewhile(lambda b: "envkit_snapshot" not in vars(b) and not reflection.from_library(b), kind.__mro__)
    ours = [base for base in kind.__mro__ if reflection.package(base) == "envkit" and issubclass(base, WRAPPERS)]
    names = reflection.assigned((*heirs, *(base for base in ours if not hasattr(base, "envkit_snapshot"))))
    # A PettingZoo wrapper's `env` leads to the layers inside it.
    return names | {"_np_random", "_np_random_seed", *(["env"] if reflection.package(kind) == "envkit" else [])}


def make_generator(owner: Any) -> np.random.Generator | None:
    """Return the generator of a space or an env. If it would be made on first use, make it now."""
    if reflection.own_attribute(owner, "_np_random", False) is None:
        owner._np_random = np.random.default_rng()
    return reflection.own_attribute(owner, "_np_random", None)


def _parts(space: Any) -> list[Space[Any]]:
    if type(space) in _LEAVES:
        return [space]
    if not isinstance(space, Space):
        return []
    inside = getattr(space, "spaces", ())
    named = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
    members = (*(inside.values() if isinstance(inside, dict) else inside), *named)
    return [space, *(part for member in members if member is not None for part in _parts(member))]


def _is_helper(value: Any) -> bool:
    """Gymnasium's wrappers and ours make functions from their arguments, and keep no state in them."""
    return isinstance(value, FunctionType) and reflection.from_library(value) and "<locals>" in value.__qualname__


def _is_set(value: Any) -> bool:
    """False for what an attribute holds until the first `render()` fills it."""
    return value is not None and not (isinstance(value, (list, tuple, dict)) and not value)
