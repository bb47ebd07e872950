"""Stable-Baselines3."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from envkit.adapters._source import Source, is_wrapped
from envkit.introspection.layers import layers
from envkit.introspection.monitors import MONITORS
from envkit.vec import VecMonitor


class SB3VecEnv(VecEnv):
    """A Gymnasium vector env that behaves as Stable-Baselines3's `DummyVecEnv` over the same envs would."""

    def __init__(self, envs: VectorEnv) -> None:
        self.vector_env = envs
        self._source = Source(envs, "to_sb3")
        self._has_been_reset = False
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {**(envs.metadata or {}), **self.metadata}

    def reset(self) -> VecEnvObs:
        """Reset every env, with the seeds and options given since the last reset."""
        if not any(self._options) or all(options is self._options[0] for options in self._options):
            observations, self.reset_infos = self._source.reset_some(None, self._seeds, self._options[0] or None)
        else:
            # One reset carries one dict of options, and a vector env resets single envs only after a whole reset.
            if not self._has_been_reset:
                self._source.reset()
            for i, options in enumerate(self._options):
                observations, infos = self._source.reset_some(np.arange(self.num_envs) == i, self._seeds, options)
                self.reset_infos[i] = infos[i]
        self._has_been_reset = True
        self._reset_seeds()
        self._reset_options()
        return observations

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        return self._convert(self._source.step(actions))

    def step_async(self, actions: np.ndarray) -> None:
        self._source.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        return self._convert(self._source.step_wait())

    def _convert(self, step: Any) -> VecEnvStepReturn:
        outcome = self._source.outcome_after_resets(step)
        for info in outcome.infos:
            info["TimeLimit.truncated"] = False
        for i, observation in outcome.last_observations.items():
            outcome.infos[i]["TimeLimit.truncated"] = not outcome.terminated[i]
            outcome.infos[i]["terminal_observation"] = observation
            self.reset_infos[i] = outcome.reset_infos[i]
        dones = outcome.terminated | outcome.truncated
        return outcome.observations, outcome.rewards.astype(np.float32), dones, outcome.infos

    def close(self) -> None:
        self._source.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn("There are no images. Build the envs with render_mode='rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        return list(self.vector_env.render() or ())  # type: ignore[arg-type]

    def has_attr(self, attr_name: str) -> bool:
        return all(self._have(attr_name, None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        chosen = self._source.indices(indices)
        if all(self._have(attr_name, chosen)):
            return list(self._source.get_attr(attr_name, chosen))
        if attr_name == "render_mode":  # Of a vector env with no separate envs inside, such as ALE's.
            return [self.vector_env.render_mode] * len(chosen)
        raise AttributeError(f"Not every one of the envs {chosen} has an attribute {attr_name!r}.")

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set the attribute on the layer that has it. A list is one value here, and every chosen env gets it."""
        chosen = self._source.indices(indices)
        self._source.set_attr(attr_name, [value] * len(chosen), chosen)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        return list(self._source.call(method_name, *args, indices=self._source.indices(indices), **kwargs))

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """For Stable-Baselines3's `Monitor`, anything that reports `info["episode"]` counts.

        That is what `evaluate_policy` means by the question. Told no, it would sum clipped rewards life by life.
        """
        chosen = self._source.indices(indices)
        if wrapper_class is not Monitor:
            check = partial(is_wrapped, wrapper_class.__module__, wrapper_class.__name__)
            return list(self._source.apply(check, chosen))
        if any(isinstance(layer, (VecMonitor, RecordEpisodeStatistics)) for layer in layers(self.vector_env)):
            return [True] * len(chosen)
        return np.any([self._have(monitor.mark, chosen) for monitor in MONITORS], axis=0).tolist()

    def _have(self, name: str, indices: VecEnvIndices) -> list[bool]:
        chosen = self._source.indices(indices)
        if not hasattr(self.vector_env.unwrapped, "call"):
            return [False] * len(chosen)
        return list(self._source.call("has_wrapper_attr", name, indices=chosen))
