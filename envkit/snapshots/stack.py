"""Snapshots of a whole stack of wrappers, and their format.

A snapshot is a dict of built-in types, so reading its version and checking its fit depends on no class:

    format, version   What this is.
    layers            A description of each layer, outermost first, made by `fit.describe_layer`.
    states            One pickle of every layer's state, so that what layers share stays shared.
"""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from envkit.errors import SnapshotError
from envkit.introspection.layers import layers
from envkit.snapshots import fit, pickling
from envkit.snapshots.savers import Saver, saver_for

_FORMAT = "envkit.snapshot"
_VERSION = 1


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
        "layers": [fit.describe_layer(saver) for saver in savers],
        "states": pickling.dump([saver.save() for saver in savers], savers),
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
    if state.get("version") != _VERSION:
        raise SnapshotError(
            f"The snapshot has format version {state.get('version')!r}, and this envkit reads version {_VERSION}. "
            "Upgrade envkit."
        )
    if not isinstance(state.get("layers"), list) or not isinstance(state.get("states"), bytes):
        raise SnapshotError("The snapshot is damaged: a part of it is missing.")
    fit.compare(state["layers"], [fit.describe_layer(saver) for saver in savers])
    pairs = list(zip(savers, pickling.load(state["states"], savers), strict=True))[::-1]
    for saver, saved in pairs:
        saver.check(saved)
    return pairs


def _savers(env: Any) -> list[Saver]:
    if not isinstance(env, (gymnasium.Env, VectorEnv)):
        raise TypeError(f"env must be a gymnasium.Env or a gymnasium.vector.VectorEnv, not {type(env).__name__}.")
    return [saver_for(layer) for layer in layers(env) if not _only_watches(layer)]


def _only_watches(layer: Any) -> bool:
    """Whether a wrapper has no bearing on results. `gymnasium.make` adds some of these for some render modes."""
    watchers = ("PassiveEnvChecker", "RenderCollection", "HumanRendering", "RecordVideo")
    return type(layer).__module__.startswith("gymnasium.") and type(layer).__name__ in watchers
