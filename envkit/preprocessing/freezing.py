"""Freezing whatever normalisers a stack holds, from its outermost object."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gymnasium import Env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import has_sub_envs, sub_envs

# A normaliser is a layer with either of these switches. Gymnasium's have the first, and envkit's have both.
_UPDATING = "update_running_mean"
_SCALING = "scales_rewards"

# Where a switch is: the env's index (None outside the envs) and the layer's depth (None for the outermost with one).
_Place = tuple[int | None, int | None]


def set_training(env: Any, training: bool) -> int:
    """Set whether the normalisers in `env` are `training` (updating their statistics). Return how many there are.

    `env` is a single env, a vector env or a pool. This covers envkit's normalisers and Gymnasium's, in workers too.
    """
    if training not in (True, False):
        raise TypeError(f"training must be True or False, not {training!r}.")
    places = _read(env, _UPDATING)
    _write(env, _UPDATING, dict.fromkeys(places, bool(training)))
    return len(places)


@contextmanager
def frozen(env: Any, *, raw_rewards: bool = False) -> Iterator[None]:
    """Freeze every normaliser in `env` for a `with` block, then put each back as it was.

    With `raw_rewards`, envkit's normalisers also pass rewards on unscaled during the block.
    """
    before = {name: _read(env, name) for name in ((_UPDATING, _SCALING) if raw_rewards else (_UPDATING,))}
    try:
        for name, places in before.items():
            _write(env, name, dict.fromkeys(places, False))
        yield
    finally:
        for name, places in before.items():
            _write(env, name, places)


def untrained(env: Any) -> bool:
    """Whether one of envkit's normalisers in `env` would scale observations by statistics that have seen no step."""
    return any(_read(env, "untrained").values())


class TrainingSwitch:
    """Gives a wrapper or a vector env a `training` attribute that stands for the normalisers inside it."""

    @property
    def training(self) -> bool:
        """Whether any normaliser here or further in updates its statistics. Setting it sets them all."""
        if any(_read_layers(_UPDATING, self).values()):
            return True  # Without a round trip to the workers.
        switches = _read(self, _UPDATING)
        if not switches:
            raise AttributeError(f"{type(self).__name__} has no attribute 'training': it holds no normaliser.")
        return any(switches.values())

    @training.setter
    def training(self, value: bool) -> None:
        if not set_training(self, value):
            raise AttributeError(
                f"Setting 'training' would do nothing: this {type(self).__name__} holds no normaliser. "
                "envkit.set_training(env, ...) accepts any env."
            )


def _read(env: Any, name: str) -> dict[_Place, bool]:
    if not (isinstance(env, (Env, VectorEnv)) or has_sub_envs(env)):
        raise TypeError(
            f"env must be a Gymnasium env, a vector env or a pool, not {type(env).__name__}. "
            "If it is an adapter, give the envs inside it."
        )
    found: dict[_Place, bool] = {(None, depth): value for depth, value in _read_layers(name, env).items()}
    base = layers(env)[-1]
    if isinstance(base, Env) or base.closed:
        return found
    if isinstance(base, AsyncVectorEnv):
        return found | _read_async(sub_envs(base), name)
    if isinstance(base, SyncVectorEnv) or has_sub_envs(base):
        for index, inside in enumerate(sub_envs(base).apply(partial(_read_layers, name))):
            found.update({(index, depth): value for depth, value in inside.items()})
    return found


def _read_async(envs: Any, name: str) -> dict[_Place, bool]:
    indices = [index for index, has in enumerate(envs.call("has_wrapper_attr", name)) if has]
    held = (any(envs.call("has_wrapper_attr", statistics)) for statistics in ("obs_rms", "return_rms"))
    if indices and name == _UPDATING and all(held):
        warnings.warn(
            "Inside Gymnasium's AsyncVectorEnv only the outermost normaliser of each env can be frozen, and these envs "
            "have two. Use envkit.vec.SubprocVecEnv.",
            stacklevel=2,
        )
    return {(index, None): value for index, value in zip(indices, envs.get_attr(name, indices), strict=True)}


def _write(env: Any, name: str, values: dict[_Place, bool]) -> None:
    by_env: dict[int | None, dict[Any, bool]] = {}
    for (index, depth), value in values.items():
        by_env.setdefault(index, {})[depth] = value
    _write_layers(name, by_env.pop(None, {}), env)
    # The envs may have been closed, or have failed, inside a `frozen` block.
    if not by_env or env.closed:
        return
    for index, inside in by_env.items():
        # This reaches only the outermost normaliser, but an env that is rebuilt after a failure is given it again.
        sub_envs(env).set_attr(name, next(iter(inside.values())), [index])
        if None not in inside:
            sub_envs(env).apply(partial(_write_layers, name, inside), [index])


def _read_layers(name: str, env: Any) -> dict[int, bool]:
    return {depth: getattr(layer, name) for depth, layer in enumerate(layers(env)) if hasattr(type(layer), name)}


def _write_layers(name: str, values: dict[int, bool], env: Any) -> None:
    stack = layers(env)
    for depth, value in values.items():
        setattr(stack[depth], name, value)
