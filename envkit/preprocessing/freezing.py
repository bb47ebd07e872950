"""Freezing whatever normalisers a stack holds, from its outermost object."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from gymnasium import Env

from envkit.checks import switch
from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import attributes, envs_with, sub_envs

# A normaliser is a layer with either of these switches. Gymnasium's have the first, and envkit's have both.
_UPDATING = "update_running_mean"
_SCALING = "scales_rewards"


def set_training(env: Any, training: bool) -> int:
    """Set whether the normalisers in `env` are `training` (updating their statistics). Return how many there are.

    `env` is a single env, a vector env, a pool or an adapter. This covers envkit's normalisers, Gymnasium's and
    Stable-Baselines3's, in workers too.
    """
    training, found = switch("training", training), _switches(env, _UPDATING)
    for _, put in found:
        put(training)
    return len(found)


@contextmanager
def frozen(env: Any, *, raw_rewards: bool = False) -> Iterator[None]:
    """Freeze every normaliser in `env` for a `with` block, then put each back as it was.

    With `raw_rewards`, envkit's normalisers also pass rewards on unscaled during the block.
    """
    with ExitStack() as stack:
        for value, put in _switches(env, _UPDATING) + (_switches(env, _SCALING) if raw_rewards else []):
            stack.callback(put, value)
            put(False)
        yield


def untrained(env: Any) -> bool:
    """Whether one of envkit's normalisers in `env` would scale observations by statistics that have seen no step."""
    return any(value for value, _ in _switches(env, "untrained"))


class TrainingSwitch:
    """Gives a wrapper or a vector env a `training` attribute that stands for the normalisers inside it."""

    @property
    def training(self) -> bool:
        """Whether any normaliser here or further in updates its statistics. Setting it sets them all."""
        if any(_values(_UPDATING, self)):
            return True  # Without a round trip to the workers.
        if not (found := _switches(self, _UPDATING)):
            raise AttributeError(f"{type(self).__name__} has no attribute 'training': it holds no normaliser.")
        return any(value for value, _ in found)

    @training.setter
    def training(self, value: bool) -> None:
        if not set_training(self, value):
            raise AttributeError(
                f"Setting 'training' would do nothing: this {type(self).__name__} holds no normaliser. "
                "envkit.set_training(env, ...) accepts any env."
            )


def _switches(env: Any, name: str) -> list[tuple[bool, Callable[[bool], None]]]:
    """Each switch of this name, around the envs or inside them: its value, and a function that sets it."""
    base = layers(env)[-1]
    if not (isinstance(base, Env) or hasattr(base, "num_envs")):
        raise TypeError(f"env must be a Gymnasium env, a vector env or a pool, not {type(env).__name__}.")
    found: list[Any] = [(getattr(*place), partial(setattr, *place)) for place in _places(name, env)]
    if isinstance(base, Env) or getattr(base, "closed", False):
        return found
    try:
        inside = dict(enumerate(sub_envs(base).apply(partial(_values, name))))
    except NotImplementedError:  # Other libraries' workers run only named methods.
        inside = {index: [value] for index, value in attributes(base, name).items()}
        if inside and name == _UPDATING and envs_with(base, "obs_rms") and envs_with(base, "return_rms"):
            warnings.warn(
                f"Inside {type(base).__name__} only the outermost normaliser of each env can be frozen, and these "
                "envs have two. Use envkit.vec.SubprocVecEnv.",
                stacklevel=2,
            )
    for index, values in inside.items():
        found += [(value, partial(_set_inside, base, index, name, number)) for number, value in enumerate(values)]
    return found


def _set_inside(envs: Any, index: int, name: str, number: int, value: bool) -> None:
    if getattr(envs, "closed", False):  # They may have failed inside a `frozen` block.
        return
    if number == 0:  # This reaches only the outermost, but an env that is rebuilt after a failure is given it again.
        sub_envs(envs).set_attr(name, value, [index])
    with suppress(NotImplementedError):
        sub_envs(envs).apply(partial(_set, name, number, value), [index])


def _places(name: str, env: Any) -> Iterator[tuple[Any, str]]:
    """Each layer that has the switch, and its name there. Stable-Baselines3's `VecNormalize` has one of its own."""
    for layer in layers(env):
        if hasattr(type(layer), name):
            yield layer, name
        elif name == _UPDATING and {"ret_rms", "venv"} <= vars(layer).keys():
            yield layer, "training"


def _values(name: str, env: Any) -> list[bool]:
    return [getattr(*place) for place in _places(name, env)]


def _set(name: str, number: int, value: bool, env: Any) -> None:
    setattr(*list(_places(name, env))[number], value)
