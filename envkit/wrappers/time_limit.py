import time
import warnings
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.error import ResetNeeded

from envkit.checks import positive_number, whole_number
from envkit.introspection.layers import layers
from envkit.wrappers._base import Wrapper, step_limit
from envkit.wrappers.remove_time_limit import RemoveTimeLimit


class TimeLimit(Wrapper, gymnasium.wrappers.TimeLimit):
    """Truncates an episode at the first step that reaches `max_episode_steps` or `max_episode_seconds`.

    An episode that terminates on that very step has both flags set, as in Gymnasium. A wrapper can only
    shorten episodes, so this warns when a shorter step limit lies inside it. A run with a limit in seconds, by the
    wall clock, cannot be reproduced.
    """

    def __init__(
        self, env: gymnasium.Env, max_episode_steps: int | None = None, max_episode_seconds: float | None = None
    ) -> None:
        if max_episode_steps is None and max_episode_seconds is None:
            raise ValueError("TimeLimit needs max_episode_steps, max_episode_seconds or both.")
        steps = None if max_episode_steps is None else whole_number("max_episode_steps", max_episode_steps)
        seconds = None if max_episode_seconds is None else positive_number("max_episode_seconds", max_episode_seconds)
        # Gymnasium's class is a base only so that code which looks for a time limit finds this one.
        super().__init__(env, max_episode_steps=steps, max_episode_seconds=seconds)
        self._max_episode_steps: Any = steps
        self._max_episode_seconds = seconds
        self._elapsed_steps: Any = None
        self._started = time.monotonic()

        inner = step_limit(env)
        if steps is not None and inner is not None and inner < steps:
            warnings.warn(
                f"max_episode_steps={steps} is unreachable: a time limit inside this one ends episodes after {inner} "
                f"steps. To raise the limit, use TimeLimit(RemoveTimeLimit(env), {steps}).",
                stacklevel=2,
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options)
        self._elapsed_steps, self._started = 0, time.monotonic()
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._elapsed_steps is None:
            raise ResetNeeded("Call reset() before step().")
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._elapsed_steps += 1
        if self._max_episode_steps is not None and self._elapsed_steps >= self._max_episode_steps:
            truncated = True
        if self._max_episode_seconds is not None and time.monotonic() - self._started >= self._max_episode_seconds:
            truncated = True
        return observation, reward, terminated, truncated, info

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The inner spec with this wrapper added, and with this step limit if that rebuilds the same env.

        `gymnasium.make` applies `spec.max_episode_steps` beneath every listed wrapper, where a frame skip would
        change its meaning. It is harmless there when nothing lies between, or when RemoveTimeLimit takes it out.
        """
        if self._cached_spec is None:
            spec = gymnasium.Wrapper.spec.fget(self)  # type: ignore[attr-defined]
            if spec is not None and self._max_episode_steps is not None:
                alone = len(spec.additional_wrappers) == 1
                if alone or any(isinstance(layer, RemoveTimeLimit) for layer in layers(self)):
                    self._cached_spec = replace(spec, max_episode_steps=step_limit(self))
        return self._cached_spec

    def envkit_snapshot(self) -> tuple[int | None, float]:
        """Save the time used, because a clock reading means nothing later or on another machine."""
        return self._elapsed_steps, 0.0 if self._max_episode_seconds is None else time.monotonic() - self._started

    def envkit_restore(self, state: tuple[int | None, float]) -> None:
        """Go on from the steps and seconds that were used."""
        self._elapsed_steps, self._started = state[0], time.monotonic() - state[1]


def replace_time_limit(env: gymnasium.Env, steps: int | None) -> gymnasium.Env:
    """Return `env` with its step limits kept (None), removed (-1), or replaced by one of `steps` outer steps."""
    if steps is None:
        return env
    env = RemoveTimeLimit(env)
    return env if steps == -1 else TimeLimit(env, steps)


def limit(name: str, value: Any, maximum: int | None = None) -> int:
    """Return `value`, if it is a positive count or -1 for no limit."""
    if (number := whole_number(name, value, -1, maximum)) == 0:
        raise ValueError(f"{name} must be at least 1, or -1 for no limit, but {name}=0 was given.")
    return number
