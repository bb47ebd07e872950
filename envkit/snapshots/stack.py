"""Snapshots of a whole stack of wrappers, and their format.

A snapshot is a dict of built-in types, so reading its version and checking its fit depends on no class:

    format, version   What this is.
    layers            A description of each layer, outermost first, made by `compatibility.describe_layer`.
    versions          Those of the packages that the env is made of.
    generators        The state of each `IsolateRNG`, outermost first. It is no layer here, since it comes and goes.
    states            One pickle of every layer's state, so that what layers share stays shared.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from envkit.errors import SnapshotError
from envkit.introspection import reflection
from envkit.introspection.layers import layers, skip_passive_checker
from envkit.seeding import Streams
from envkit.snapshots import compatibility, constants, migration, serialization
from envkit.snapshots.ale import AtariSaver
from envkit.snapshots.savers import WRAPPERS, HookedSaver, Saver

_FORMAT = "envkit.snapshot"
_VERSION = 3
_PHYSICS = ("dm_control.mujoco.engine", "Physics")
_HELD = (("pettingzoo", "AECEnv"), ("pettingzoo", "ParallelEnv"), ("dm_control.rl.control", "Environment"), _PHYSICS)
# These have no bearing on results. `gymnasium.make` adds some of them for some render modes.
_WATCHERS = ("PassiveEnvChecker", "RenderCollection", "HumanRendering", "RecordVideo")


def snapshot(env: gymnasium.Env | VectorEnv) -> dict[str, Any]:
    """Return the whole state of `env`, a single or a vector env: simulator, wrappers and random generators.

    The env is not disturbed. Later steps do not change the result, and it can be pickled.

    Raises:
        SnapshotError: Some part cannot be saved exactly.
    """
    savers = _savers(env, held=True)
    data, kinds = serialization.dump([saver.save() for saver in savers], savers)
    return {
        "format": _FORMAT,
        "version": _VERSION,
        "layers": [compatibility.describe_layer(saver) for saver in savers],
        "versions": dict(compatibility.versions(kinds, reflection.package(type(savers[-1].layer)))),
        "generators": [each.get_state() for each in savers[-1].streams],
        "states": data,
    }


def restore(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Put `env` into a saved state. It need not have been reset, and `state` can be used again.

    `state` holds a pickle, so it must come from a trusted source. If it was taken under another version of the env's
    package, this warns.

    Raises:
        SnapshotError: The snapshot does not fit `env`, which is then unchanged.
    """
    steps = _steps(env, state)
    compatibility.warn_of_other_versions(state.get("versions", {}))
    for step in steps:
        step()
    skip_passive_checker(env)  # It would compare the next step with a reset that it never saw.


def check_fit(env: gymnasium.Env | VectorEnv, state: dict[str, Any]) -> None:
    """Raise `SnapshotError` if `restore(env, state)` would refuse. Change nothing."""
    _steps(env, state)


def _steps(env: Any, state: Any) -> list[Callable[[], None]]:
    """Check that `state` fits, and return the calls that restore a fresh copy of it, innermost layer first."""
    savers = _savers(env, held=not (isinstance(state, dict) and state.get("version") == 1))
    if not isinstance(state, dict) or state.get("format") != _FORMAT:
        raise SnapshotError(f"This {type(state).__name__} is no snapshot. Give what envkit.snapshot(env) returned.")
    if state.get("version") not in range(1, _VERSION + 1):
        raise SnapshotError(f"The snapshot has format version {state.get('version')!r}. Upgrade envkit to read it.")
    if not isinstance(state.get("layers"), list) or not isinstance(state.get("states"), bytes):
        raise SnapshotError("The snapshot is damaged: a part of it is missing.")
    found = [compatibility.describe_layer(saver) for saver in savers]
    if state["version"] == _VERSION:
        compatibility.compare(state["layers"], found)
        (states, refills), generators = serialization.load(state["states"], savers), state["generators"]
    else:
        compatibility.compare(migration.layers(state["layers"], found), found)
        states, refills = serialization.load(state["states"], migration.by_old_depth(state, savers))
        states, generators = migration.states(state, states, savers)
    streams = savers[-1].streams
    if any(saved.get("drawn", True) for saved in generators[::-1][len(streams) :]):
        raise SnapshotError(
            "The snapshot does not fit: its env had global random generators of its own, and this env has none. "
            "Build it with isolate_rng=True."
        )
    pairs = list(zip(savers, states, strict=True))[::-1]
    for saver, saved in pairs:
        saver.check(saved)
    return [
        *(partial(constants.refill, thing, contents) for thing, contents in refills),
        *(partial(saver.restore, saved) for saver, saved in pairs),
        *(partial(own.set_state, saved) for own, saved in zip(streams[::-1], generators[::-1], strict=False)),
    ]


def _savers(env: Any, held: bool) -> list[Saver]:
    """A saver for each layer, outermost first.

    With `held`, each saver is followed by those of other libraries' envs that the layer holds for its whole life.
    These are restored in place, as layers are.
    """
    if not isinstance(env, (gymnasium.Env, VectorEnv)):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
    kinds = tuple(getattr(sys.modules[module], name) for module, name in _HELD if held and module in sys.modules)
    found: dict[int, Saver] = {}
    streams: tuple[Streams, ...] = ()
    waiting = layers(env)[::-1]
    while waiting:
        layer = waiting.pop()
        if isinstance(own := vars(layer).get("streams"), Streams):
            streams += (own,)
        elif id(layer) not in found and not _only_watches(type(layer)):
            saver = found[id(layer)] = _saver_for(layer)
            saver.streams = streams
            if kinds and any(isinstance(value, kinds) for value in vars(layer).values()):
                replaced = reflection.assigned(type(layer).__mro__, "__init__")
                attributes = reversed(saver.attributes()[0].items())
                waiting += [value for name, value in attributes if isinstance(value, kinds) and name not in replaced]
    return list(found.values())


def _only_watches(kind: type) -> bool:
    return hasattr(kind, "_envkit_watches") or (kind.__name__ in _WATCHERS and reflection.from_library(kind))


def _saver_for(layer: Any) -> Saver:
    if isinstance(layer, VectorEnv) and layer.closed:
        raise SnapshotError("The vector env is closed.")
    saves, restores = hasattr(type(layer), "envkit_snapshot"), hasattr(type(layer), "envkit_restore")
    if saves != restores:
        raise SnapshotError(f"{type(layer).__name__} must define both envkit_snapshot and envkit_restore, or neither.")
    if saves:
        return HookedSaver(layer)
    if isinstance(layer, WRAPPERS):
        return Saver(layer)
    if isinstance(layer, SyncVectorEnv):
        return _SyncSaver(layer)
    if isinstance(layer, AsyncVectorEnv):
        raise SnapshotError("Gymnasium's AsyncVectorEnv keeps state out of reach in its workers. Use envkit.make_vec.")
    if reflection.derives(type(layer), "ale_py.env", "AtariEnv"):
        return AtariSaver(layer)
    is_physics = reflection.derives(type(layer), *_PHYSICS)
    if is_physics or reflection.derives(type(layer), "gymnasium.envs.mujoco.mujoco_env", "MujocoEnv"):
        from envkit.snapshots.physics import MujocoSaver, PhysicsSaver  # It imports MuJoCo.

        return PhysicsSaver(layer) if is_physics else MujocoSaver(layer)
    return Saver(layer)


class _SyncSaver(Saver):
    resources = ("envs", "env_fns")
    ignores = ("copy", "observation_mode")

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
