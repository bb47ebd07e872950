"""Snapshots of a whole stack of wrappers, and their format.

A snapshot is a dict of built-in types, so reading its version and checking its fit depends on no class:

    format, version   What this is.
    layers            A description of each layer, outermost first, made by `compatibility.describe_layer`.
    versions          Those of the packages that the env is made of. Format 1 has none.
    states            One pickle of every layer's state, so that what layers share stays shared.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from envkit.errors import SnapshotError
from envkit.introspection.layers import layers
from envkit.seeding import Streams
from envkit.snapshots import ale, compatibility, constants, inspection, migration, serialization
from envkit.snapshots.savers import HookedSaver, Saver

_FORMAT = "envkit.snapshot"
_VERSION = 2
_PHYSICS = ("dm_control.mujoco.engine", "Physics")
_HELD = (("pettingzoo", "AECEnv"), ("pettingzoo", "ParallelEnv"), ("dm_control.rl.control", "Environment"), _PHYSICS)


def snapshot(env: gymnasium.Env | VectorEnv) -> dict[str, Any]:
    """Return the whole state of `env`, a single or a vector env: simulator, wrappers and random generators.

    The env is not disturbed. Later steps do not change the result, and it can be pickled.

    Raises:
        SnapshotError: Some part cannot be saved exactly.
    """
    savers, states = _savers(env, held=True), []
    for saver in savers:
        states.append(saver.save())
    data, packages = serialization.dump(states, savers)
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "layers": [compatibility.describe_layer(saver) for saver in savers],
        "versions": compatibility.versions(packages, savers),
        "states": data,
        "generators": [streams.get_state() for streams in _streams(env)],
    }


def restore(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Put `env` into a saved state. It need not have been reset, and `state` can be used again.

    `state` holds a pickle, so it must come from a trusted source. If it was taken under another version of the env's
    package, this warns.

    Raises:
        SnapshotError: The snapshot does not fit `env`, which is then unchanged.
    """
    pairs, refills = _checked(env, state)
    compatibility.warn_of_other_versions(state.get("versions", {}))
    for thing, contents in refills:
        constants.refill(thing, contents)
    for saver, saved in pairs:
        saver.restore(saved)
    for streams, generators in zip(_streams(env)[::-1], state.get("generators", [])[::-1], strict=False):
        streams.set_state(generators)
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.PassiveEnvChecker):
            # It would compare the next step with a reset that it never saw.
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True


def check_fit(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Raise `SnapshotError` if `restore(env, state)` would refuse. Change nothing."""
    _checked(env, state)


def _checked(env: Any, state: Any) -> tuple[list[tuple[Saver, Any]], serialization.Refills]:
    """Each layer's saver with a fresh copy of its state, innermost first, and the module-level objects to put back."""
    old = isinstance(state, dict) and state.get("version") == 1
    savers = _savers(env, held=not old)
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise SnapshotError(f"This {type(state).__name__} is no snapshot. Give what envkit.snapshot(env) returned.")
    if state.get("version") not in range(1, _VERSION + 1):
        raise SnapshotError(
            f"The snapshot has format version {state.get('version')!r}, and this envkit reads versions up to "
            f"{_VERSION}. Upgrade envkit."
        )
    if not isinstance(state.get("layers"), list) or not isinstance(state.get("states"), bytes):
        raise SnapshotError("The snapshot is damaged: a part of it is missing.")
    found = [compatibility.describe_layer(saver) for saver in savers]
    compatibility.compare(migration.layers_from_version_1(state["layers"], found) if old else state["layers"], found)
    states, refills = serialization.load(state["states"], savers)
    if old:
        states = list(map(migration.state_from_version_1, savers, states))
    pairs = [(saver, saver.upgraded(saved)) for saver, saved in zip(savers, states, strict=True)][::-1]
    for saver, saved in pairs:
        saver.check(saved)
    return pairs, refills


def _savers(env: Any, held: bool) -> list[Saver]:
    """A saver for each layer, outermost first. With `held`, each is followed by those of the envs that it holds."""
    if not isinstance(env, (gymnasium.Env, VectorEnv)):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
    found: dict[int, Saver] = {}

    def add(layer: Any, streams: Streams | None) -> None:
        if id(layer) not in found:
            saver = found[id(layer)] = _saver_for(layer)
            saver.streams = streams
            for part in _held(saver) if held else ():
                add(part, _streams_inside(layer, streams))

    streams = None
    for layer in layers(env):
        if not _only_watches(layer):
            add(layer, streams)
        streams = _streams_inside(layer, streams)
    return list(found.values())


def _streams(env: Any) -> list[Streams]:
    return [own for layer in layers(env) if (own := _streams_inside(layer, None))]


def _streams_inside(layer: Any, around: Streams | None) -> Streams | None:
    own = getattr(layer, "__dict__", {}).get("streams")
    return own if isinstance(own, Streams) else around


def _held(saver: Saver) -> Iterator[Any]:
    """Other libraries' envs that a layer holds for its whole life. They are restored in place, as layers are."""
    for name, value in saver.values().items():
        is_env = type(value).__module__ != "builtins" and any(inspection.is_a(value, *kind) for kind in _HELD)
        if is_env and name not in inspection.assigned(type(saver.layer).__mro__, "__init__"):
            yield value


class _AtariSaver(Saver):
    resources = ("ale", "_action_set")

    def check(self, saved: dict[str, Any]) -> None:
        ale.check(self.layer, saved["own"])

    def _save_own(self) -> Any:
        super()._save_own()
        return ale.save(self.layer)

    def _restore_own(self, own: Any) -> None:
        ale.load(self.layer, own)


class _SyncSaver(Saver):
    resources = ("envs", "env_fns")

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.ignored |= {"copy", "observation_mode"}

    def check(self, saved: dict[str, Any]) -> None:
        for index, (env, state) in enumerate(zip(self.layer.envs, saved["own"], strict=True)):
            try:
                check_fit(env, state)
            except SnapshotError as error:
                raise SnapshotError(f"Env {index}: {error}") from None

    def _save_own(self) -> Any:
        return [snapshot(env) for env in self.layer.envs]

    def _restore_own(self, own: Any) -> None:
        for env, state in zip(self.layer.envs, own, strict=True):
            restore(env, state)


def _saver_for(layer: Any) -> Saver:
    """The saver for this kind of layer."""
    if isinstance(layer, VectorEnv) and layer.closed:
        raise SnapshotError("The vector env is closed.")
    if hasattr(type(layer), "envkit_snapshot") or hasattr(type(layer), "envkit_restore"):
        return HookedSaver(layer)
    if isinstance(layer, SyncVectorEnv):
        return _SyncSaver(layer)
    if isinstance(layer, AsyncVectorEnv):
        raise SnapshotError(
            "Gymnasium's AsyncVectorEnv keeps state in its workers that cannot be reached. "
            "Use envkit.make_vec or envkit.vec.SubprocVecEnv."
        )
    if inspection.is_a(layer, "ale_py.env", "AtariEnv"):
        return _AtariSaver(layer)
    if inspection.is_a(layer, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        from envkit.snapshots.physics import MujocoSaver  # It imports MuJoCo.

        return MujocoSaver(layer)
    if inspection.is_a(layer, *_PHYSICS):
        from envkit.snapshots.physics import PhysicsSaver

        return PhysicsSaver(layer)
    return Saver(layer)


def _only_watches(layer: Any) -> bool:
    """Whether a wrapper has no bearing on results. `gymnasium.make` adds some of these for some render modes."""
    watchers = ("PassiveEnvChecker", "RenderCollection", "HumanRendering", "RecordVideo")
    if hasattr(type(layer), "_envkit_watches") or _streams_inside(layer, None):
        return True
    return type(layer).__module__.startswith("gymnasium.") and type(layer).__name__ in watchers
