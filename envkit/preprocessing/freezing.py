"""Freezing whatever normalisers a stack holds, from its outermost object."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from gymnasium import Env

from envkit.checks import switch
from envkit.introspection.sub_envs import all_layers, sub_envs

# A normaliser is a layer with either of these switches. Gymnasium's have the first, and envkit's have both.
_UPDATING = "update_running_mean"
_SCALING = "scales_rewards"

# By the env's index (None outside the envs), and then by the layer's depth (None for the outermost with a switch).
_Switches = dict[int | None, dict[Any, bool]]


def set_training(env: Any, training: bool) -> int:
    """Set whether the normalisers in `env` are `training` (updating their statistics). Return how many there are.

    `env` is a single env, a vector env, a pool or an adapter. This covers envkit's normalisers, Gymnasium's and
    Stable-Baselines3's, in workers too.
    """
    found = _read(env, _UPDATING)
    _write(env, _UPDATING, found, switch("training", training))
    return len(_values(found))


@contextmanager
def frozen(env: Any, *, raw_rewards: bool = False) -> Iterator[None]:
    """Freeze every normaliser in `env` for a `with` block, then put each back as it was.

    With `raw_rewards`, envkit's normalisers also pass rewards on unscaled during the block.
    """
    before = {name: _read(env, name) for name in ((_UPDATING, _SCALING) if raw_rewards else (_UPDATING,))}
    try:
        for name, found in before.items():
            _write(env, name, found, False)
        yield
    finally:
        for name, found in before.items():
            _write(env, name, found)


def untrained(env: Any) -> bool:
    """Whether one of envkit's normalisers in `env` would scale observations by statistics that have seen no step."""
    return any(_values(_read(env, "untrained")))


class TrainingSwitch:
    """Gives a wrapper or a vector env a `training` attribute that stands for the normalisers inside it."""

    @property
    def training(self) -> bool:
        """Whether any normaliser here or further in updates its statistics. Setting it sets them all."""
        if any(_read_layers(_UPDATING, self).values()):
            return True  # Without a round trip to the workers.
        if not (switches := _values(_read(self, _UPDATING))):
            raise AttributeError(f"{type(self).__name__} has no attribute 'training': it holds no normaliser.")
        return any(switches)

    @training.setter
    def training(self, value: bool) -> None:
        if not set_training(self, value):
            raise AttributeError(
                f"Setting 'training' would do nothing: this {type(self).__name__} holds no normaliser. "
                "envkit.set_training(env, ...) accepts any env."
            )


def _values(found: _Switches) -> list[bool]:
    return [value for inside in found.values() for value in inside.values()]


def _read(env: Any, name: str) -> _Switches:
    base = all_layers(env)[-1]
    if not (isinstance(base, Env) or hasattr(base, "num_envs")):
        raise TypeError(f"env must be a Gymnasium env, a vector env or a pool, not {type(env).__name__}.")
    found: _Switches = {None: _read_layers(name, env)}
    if isinstance(base, Env) or getattr(base, "closed", False):
        return found
    envs = sub_envs(base)
    with suppress(NotImplementedError):
        return found | dict(enumerate(envs.apply(partial(_read_layers, name))))
    with suppress(NotImplementedError):  # Other libraries' workers run only named methods.
        indices = [index for index, has in enumerate(envs.call("has_wrapper_attr", name)) if has]
        found |= {index: {None: value} for index, value in zip(indices, envs.get_attr(name, indices), strict=True)}
        held = (any(envs.call("has_wrapper_attr", statistics)) for statistics in ("obs_rms", "return_rms"))
        if indices and name == _UPDATING and all(held):
            warnings.warn(
                f"Inside {type(base).__name__} only the outermost normaliser of each env can be frozen, and these "
                "envs have two. Use envkit.vec.SubprocVecEnv.",
                stacklevel=2,
            )
    return found


def _write(env: Any, name: str, found: _Switches, value: bool | None = None) -> None:
    """Set the switches that were `found` to `value`, or back to what they were."""
    for index, inside in found.items():
        inside = inside if value is None else dict.fromkeys(inside, value)
        if index is None:
            _write_layers(name, inside, env)
        elif inside and not getattr(env, "closed", False):  # They may have failed inside a `frozen` block.
            # This reaches only the outermost normaliser, but an env that is rebuilt after a failure is given it again.
            sub_envs(env).set_attr(name, next(iter(inside.values())), [index])
            if None not in inside:
                sub_envs(env).apply(partial(_write_layers, name, inside), [index])


def _attribute(layer: Any, name: str) -> str | None:
    """What this layer calls the switch, if it has it. Stable-Baselines3's `VecNormalize` has a name of its own."""
    if hasattr(type(layer), name):
        return name
    return "training" if name == _UPDATING and {"ret_rms", "venv"} <= vars(layer).keys() else None


def _read_layers(name: str, env: Any) -> dict[int, bool]:
    stack = enumerate(all_layers(env))
    return {depth: getattr(layer, found) for depth, layer in stack if (found := _attribute(layer, name))}


def _write_layers(name: str, values: dict[int, bool], env: Any) -> None:
    stack = all_layers(env)
    for depth, value in values.items():
        setattr(stack[depth], _attribute(stack[depth], name) or name, value)
