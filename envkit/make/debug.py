"""`debug=True`: check every layer's observations and rewards."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from envkit.errors import EnvError
from envkit.introspection.layers import layers
from envkit.make.probes import attach, watchable
from envkit.multi.rows import is_pettingzoo
from envkit.spaces import describe, is_array, named_leaves, numbers, split


class LayerChecker:
    """Raises `EnvError`, about the env `name`, once a layer gives a NaN, an infinity or a value outside its space.

    Inner layers return first, so the first bad output is the innermost. Steps are counted at the outermost. Turn-based
    layers inside a PettingZoo env are judged by the parallel one around them.
    """

    def __init__(self, env: Any, name: str) -> None:
        stack = watchable(env) if isinstance(env, gymnasium.Env) else list(filter(is_pettingzoo, layers(env)))
        self._name, self._stack = name, stack[::-1]
        self._episodes = self._steps = 0
        for depth, layer in enumerate(self._stack):
            attach(layer, "reset", partial(self.reset, depth))
            attach(layer, "step", partial(self.step, depth))

    def reset(self, depth: int, reset: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if depth == len(self._stack) - 1:
            self._episodes, self._steps = self._episodes + 1, 0
        result = reset(*args, **kwargs)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise self._error(depth, "reset", f"The result must be (observation, info), but it is {result!r:.80}.")
        if fault := _fault(self._stack[depth], result[0]):
            raise self._error(depth, "reset", fault)
        return result

    def step(self, depth: int, step: Callable[..., Any], /, action: Any) -> Any:
        self._steps += depth == len(self._stack) - 1
        result = step(action)
        if not (isinstance(result, tuple) and len(result) == 5):
            raise self._error(depth, "step", f"The result must be a tuple of five values, but it is {result!r:.80}.")
        if fault := _fault(self._stack[depth], *result[:2]):
            raise self._error(depth, "step", f"{fault} Its action was {' '.join(str(action).split()):.120}.")
        return result

    def _error(self, depth: int, method: str, fault: str) -> EnvError:
        when = f"step {self._steps}" if self._steps else "the reset"
        layer = f"{type(self._stack[depth]).__name__}.{method}()"
        place = f"wrapper {depth} of {len(self._stack) - 1}, from the inside" if depth else "the env itself"
        episode = f"of episode {self._episodes}" if self._episodes else "after a restore"
        return EnvError(f"{self._name}, at {when} {episode}: bad output from {layer} ({place}). {fault}")


def _fault(layer: Any, observation: Any, *reward: Any) -> str | None:
    if isinstance(layer, gymnasium.Env):
        return _observation_fault(layer.observation_space, observation) or _reward_fault(*reward)
    if not all(isinstance(each, Mapping) for each in (observation, *reward)):
        return "The observations and the rewards must be dicts with an entry for each agent."
    for agent in filter(observation.__contains__, layer.possible_agents):
        paid = [each.get(agent, 0.0) for each in reward]
        if fault := _observation_fault(layer.observation_space(agent), observation[agent]) or _reward_fault(*paid):
            return f"Agent {agent!r}: {fault}"
    return None


def _reward_fault(reward: Any = 0.0) -> str | None:
    if np.ndim(reward) and np.asarray(reward).dtype.kind in "biuf":  # A wrapper may yet sum a vector of rewards.
        return None if np.isfinite(reward).all() else f"The reward holds {_spelled(np.sum(reward))}."
    try:
        return None if math.isfinite(reward) else f"The reward is {_spelled(reward)}."
    except TypeError:
        return f"The reward must be a number, but it is {reward!r:.80}."


def _observation_fault(space: Space[Any], observation: Any) -> str | None:
    try:
        values = split(space, observation, "observation")
        for (name, leaf), value in zip(named_leaves(space, "observation"), values, strict=True):
            if is_array(leaf) and (fault := _array_fault(name, leaf, numbers(value, leaf.shape, name), value)):
                return f"The {fault}."
    except ValueError as error:
        return f"The {error}"
    return None if observation in space else f"The observation {observation!r:.80} is not in its space, {space}."


def _array_fault(name: str, leaf: Space[Any], array: np.ndarray, value: Any) -> str | None:
    def first(mask: np.ndarray) -> tuple[int, ...]:
        return tuple(np.argwhere(mask)[0].tolist())

    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        return f"{describe(name, first(~finite))} is {_spelled(array[first(~finite)])}"
    if isinstance(leaf, spaces.Box):
        if (outside := (array < leaf.low) | (array > leaf.high)).any():
            at = first(outside)
            return f"{describe(name, at)} is {array[at]}, outside its space's bounds, {leaf.low[at]} to {leaf.high[at]}"
        if isinstance(value, np.ndarray) and not np.can_cast(array.dtype, leaf.low.dtype):
            return f"{name} has the dtype {array.dtype}, but its space says {leaf.dtype}"
    return None


def _spelled(number: Any) -> str:
    return "NaN" if math.isnan(number) else str(float(number))
