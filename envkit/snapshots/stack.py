"""Snapshots of a whole stack of wrappers, and their format.

A snapshot is a dict of built-in types, so reading its version and checking its fit depends on no class:

    format, version   What this is.
    layers            A description of each layer, outermost first, made by `compatibility.describe_layer`.
    states            One pickle of every layer's state, so that what layers share stays shared.
"""

from __future__ import annotations

import sys
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from envkit.errors import SnapshotError
from envkit.introspection.layers import layers
from envkit.snapshots import ale, compatibility, migration, serialization
from envkit.snapshots.savers import HookedSaver, Saver

_FORMAT = "envkit.snapshot"
_VERSION = 2


def snapshot(env: gymnasium.Env | VectorEnv) -> dict[str, Any]:
    """Return the whole state of an env or a vector env: simulator, wrappers and random generators.

    The env goes on as if nothing had happened, and later steps do not change the result, which pickles.

    Raises:
        SnapshotError: Some part cannot be saved exactly.
    """
    savers = _savers(env)
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "layers": [compatibility.describe_layer(saver) for saver in savers],
        "states": serialization.dump([saver.save() for saver in savers], savers),
    }


def restore(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Put `env` into a saved state. It need not have been reset, and `state` can be used again.

    `state` holds a pickle, so it must come from a trusted source.

    Raises:
        SnapshotError: The snapshot does not fit `env`, which is then unchanged.
    """
    for saver, saved in _checked(env, state):
        saver.restore(saved)
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.PassiveEnvChecker):
            # It would compare the next step with a reset that it never saw.
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True


def check_fit(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Raise `SnapshotError` if `restore(env, state)` would refuse. Change nothing."""
    _checked(env, state)


def _checked(env: Any, state: Any) -> list[tuple[Saver, Any]]:
    """Each layer's saver with a fresh copy of its state, innermost first."""
    savers = _savers(env)
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise SnapshotError(f"This {type(state).__name__} is no snapshot. Give what envkit.snapshot(env) returned.")
    if state.get("version") not in range(1, _VERSION + 1):
        raise SnapshotError(
            f"The snapshot has format version {state.get('version')!r}, and this envkit reads versions up to "
            f"{_VERSION}. Upgrade envkit."
        )
    if not isinstance(state.get("layers"), list) or not isinstance(state.get("states"), bytes):
        raise SnapshotError("The snapshot is damaged: a part of it is missing.")
    old, found = state["version"] == 1, [compatibility.describe_layer(saver) for saver in savers]
    compatibility.compare(migration.layers_from_version_1(state["layers"], found) if old else state["layers"], found)
    states = serialization.load(state["states"], savers)
    if old:
        states = list(map(migration.state_from_version_1, savers, states))
    pairs = [(saver, saver.upgraded(saved)) for saver, saved in zip(savers, states, strict=True)][::-1]
    for saver, saved in pairs:
        saver.check(saved)
    return pairs


def _savers(env: Any) -> list[Saver]:
    if not isinstance(env, (gymnasium.Env, VectorEnv)):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
    return [_saver_for(layer) for layer in layers(env) if not _only_watches(layer)]


class _AtariSaver(Saver):
    resources = ("ale", "_action_set")

    def check(self, saved: dict[str, Any]) -> None:
        getattr(ale, "check", lambda env, _: ale._emulator(env))(self.layer, saved["own"])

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
    if _is_a(layer, "ale_py.env", "AtariEnv"):
        return _AtariSaver(layer)
    if _is_a(layer, "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        from envkit.snapshots.physics import MujocoSaver  # It imports MuJoCo.

        return MujocoSaver(layer)
    return Saver(layer)


def _is_a(layer: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a simulator that is not in use."""
    return isinstance(layer, getattr(sys.modules.get(module), name, ()))


def _only_watches(layer: Any) -> bool:
    """Whether a wrapper has no bearing on results. `gymnasium.make` adds some of these for some render modes."""
    watchers = ("PassiveEnvChecker", "RenderCollection", "HumanRendering", "RecordVideo")
    return type(layer).__module__.startswith("gymnasium.") and type(layer).__name__ in watchers
