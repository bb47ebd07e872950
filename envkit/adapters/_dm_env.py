"""dm_env, the interface of Acme and of DeepMind's other libraries."""

from typing import Any

import dm_env
import gymnasium
import numpy as np
from dm_env import specs
from gymnasium import spaces

from envkit.checks import whole_number
from envkit.spaces import assemble, bounds, copied, is_array, leaves, named_leaves, split


class DmEnv(dm_env.Environment):
    """A step before the first reset, or after an episode's last step, ignores its action and resets."""

    def __init__(self, env: gymnasium.Env, seed: int | None) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(
                f"to_dm_env takes a single gymnasium.Env, not {type(env).__name__}. Build one with envkit.make_env."
            )
        self.env = env
        self._seed = None if seed is None else whole_number("seed", seed, minimum=0)
        self._observation_spec = _spec("observation", env.observation_space)
        self._action_spec = _spec("action", env.action_space)
        self._needs_reset = True
        self._info: dict[str, Any] = {}

    def reset(self) -> dm_env.TimeStep:
        observation, self._info = self.env.reset(seed=self._seed)
        self._seed, self._needs_reset = None, False
        return dm_env.restart(copied(self.env.observation_space, observation))

    def step(self, action: Any) -> dm_env.TimeStep:
        if self._needs_reset:
            return self.reset()
        space = self.env.action_space
        parts = zip(leaves(space), split(space, action, "action"), strict=True)
        action = assemble(space, (_plain(leaf, part) for (_, leaf), part in parts))
        observation, reward, terminated, truncated, self._info = self.env.step(action)
        observation = copied(self.env.observation_space, observation)
        self._needs_reset = terminated or truncated
        if terminated:
            return dm_env.termination(float(reward), observation)
        return (dm_env.truncation if truncated else dm_env.transition)(float(reward), observation)

    def get_info(self) -> dict[str, Any]:
        """Return the info of the last reset or step, for which a `TimeStep` has no place."""
        return self._info

    def observation_spec(self) -> Any:
        return self._observation_spec

    def action_spec(self) -> Any:
        return self._action_spec

    def close(self) -> None:
        self.env.close()


def _plain(space: spaces.Space, action: Any) -> Any:
    """Agents give even scalars as arrays, often JAX's, which an env cannot use as an index or a key."""
    return np.asarray(action).item() if isinstance(space, (spaces.Discrete, spaces.Text)) else np.asarray(action)


def _spec(name: str, space: spaces.Space) -> Any:
    return assemble(space, (_leaf_spec(*named) for named in named_leaves(space, name)))


def _leaf_spec(name: str, space: spaces.Space) -> specs.Array:
    if isinstance(space, spaces.Discrete) and space.start == 0:
        return specs.DiscreteArray(int(space.n), space.dtype, name)
    if is_array(space):
        return specs.BoundedArray(space.shape, space.dtype, *bounds(space), name)
    if isinstance(space, spaces.Text):
        return specs.StringArray((), name=name)
    raise TypeError(f"dm_env has no spec for {name}, which is {space}. Wrap the env so that it has a fixed shape.")
