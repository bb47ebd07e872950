from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.checks import whole_number
from envkit.wrappers._base import Wrapper, step_limit


class TimeObservation(Wrapper):
    """Adds `steps / horizon` to the observation: 0 at a reset, and 1 at the horizon and after it.

    A float vector gains a last entry and keeps its dtype. A Dict gains the key "time" and a Tuple a last item,
    each a float32 array of shape (1,). Anything else, such as an image, becomes `{"obs": ..., "time": ...}`.
    By default, `horizon` is the step limit inside this wrapper.
    """

    def __init__(self, env: gymnasium.Env, horizon: int | None = None) -> None:
        horizon = step_limit(env) if horizon is None else horizon
        if horizon is None:
            raise ValueError("The env has no step limit, so TimeObservation needs horizon=, or a TimeLimit inside it.")
        self._horizon = whole_number("horizon", horizon)
        # The horizon that was found is recorded, because an outer wrapper may yet take that limit away.
        super().__init__(env, horizon=self._horizon)
        self._steps = 0

        space, clock = env.observation_space, spaces.Box(0, 1, (1,), np.float32)
        if isinstance(space, spaces.Box) and len(space.shape) == 1 and space.low.dtype.kind == "f":
            self._layout, dtype = "vector", space.low.dtype.type
            low, high = np.append(space.low, dtype(0)), np.append(space.high, dtype(1))
            self.observation_space = spaces.Box(low, high, dtype=dtype)
        elif isinstance(space, spaces.Dict):
            if "time" in space.spaces:
                raise ValueError("The observation already has the key 'time', which TimeObservation would overwrite.")
            self._layout, self.observation_space = "dict", spaces.Dict([*space.spaces.items(), ("time", clock)])
        elif isinstance(space, spaces.Tuple):
            self._layout, self.observation_space = "tuple", spaces.Tuple([*space.spaces, clock])
        else:
            self._layout, self.observation_space = "pair", spaces.Dict(obs=space, time=clock)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._steps = 0
        return self._with_time(observation), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        return self._with_time(observation), reward, terminated, truncated, info

    def _with_time(self, observation: Any) -> Any:
        elapsed = [min(self._steps / self._horizon, 1.0)]
        if self._layout == "vector":
            return np.concatenate([observation, elapsed], dtype=self.observation_space.dtype)
        time = np.array(elapsed, np.float32)
        if self._layout == "tuple":
            return (*observation, time)
        return {**observation, "time": time} if self._layout == "dict" else {"obs": observation, "time": time}
