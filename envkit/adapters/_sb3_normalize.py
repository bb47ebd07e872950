"""envkit's `VecNormalize` in the form that Stable-Baselines3's algorithms and callbacks look for."""

from copy import deepcopy
from operator import attrgetter
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize

from envkit import vec
from envkit.preprocessing.statistics import EPSILON, RETURNS
from envkit.spaces import copied

_NOT_SAVED = ("venv", "class_attributes", "_normalizer", "_is_last", "_names")


def _alias(holder: str, name: str) -> Any:
    return property(attrgetter(f"{holder}.{name}"), lambda self, value: setattr(getattr(self, holder), name, value))


class SB3Normalize(VecNormalize):
    """Stands for `normalizer`, which lies inside `venv` and goes on doing the work.

    Args:
        venv: What `to_sb3` made of the whole stack.
        normalizer: One of the stack's layers.
        is_last: Whether the trainer gets that layer's results unchanged. Only then can a replay buffer hold raw values.
    """

    reset_infos, training = _alias("venv", "reset_infos"), _alias("_normalizer", "update_running_mean")
    # They cannot be set, since the work would not follow.
    clip_obs = clip_reward = property(lambda self: self._normalizer.settings["clip"])  # type: ignore[assignment]
    gamma = property(lambda self: self._normalizer.settings["gamma"])  # type: ignore[assignment]
    norm_obs = property(lambda self: self._is_last and bool(self._names))  # type: ignore[assignment]

    def __init__(self, venv: VecEnv, normalizer: vec.VecNormalize, is_last: bool) -> None:
        self._normalizer, self._is_last = normalizer, is_last
        VecEnvWrapper.__init__(self, venv)
        self.metadata, self.epsilon = venv.metadata, EPSILON
        self._names: dict[Any, str] = {p[0] if len(p) == 1 else p: name for p, name in normalizer.names.items()}
        self.norm_obs_keys = None if () in self._names else list(self._names)
        for name, ours in normalizer.moments.items():  # From here on, it counts in Stable-Baselines3's own objects.
            if not isinstance(ours, RunningMeanStd):
                normalizer.moments[name] = theirs = RunningMeanStd()  # type: ignore[assignment]
                vars(theirs).update(vars(ours))

    def reset(self) -> Any:
        self.old_obs = self.venv.reset()  # type: ignore[assignment]
        return self.old_obs

    def step_wait(self) -> Any:
        step = self.venv.step_wait()
        self.old_obs, self.old_reward = step[:2]  # type: ignore[assignment]
        return step

    def get_original_obs(self) -> Any:
        return _for_buffer(self.observation_space, self._normalizer.raw_observations if self._is_last else self.old_obs)

    def get_original_reward(self) -> np.ndarray:
        return np.array(self._normalizer.raw_rewards if self._is_last else self.old_reward, np.float32)

    @property
    def norm_reward(self) -> bool:
        return self._is_last and self._normalizer.scales_rewards and RETURNS in self._normalizer.moments

    @norm_reward.setter
    def norm_reward(self, value: bool) -> None:
        self._normalizer.scales_rewards = value

    @property
    def obs_rms(self) -> Any:
        found = {key: self._normalizer.moments[name] for key, name in self._names.items()}
        return found.get((), found)

    @obs_rms.setter
    def obs_rms(self, moments: Any) -> None:
        given = moments if isinstance(moments, dict) else {(): moments}
        if given.keys() != self._names.keys():
            raise ValueError("These statistics are of other observations. Build both envs with the same normalize=.")
        self._normalizer.adopt({name: given[key] for key, name in self._names.items()})

    @property
    def ret_rms(self) -> Any:
        return self._normalizer.moments.get(RETURNS) or RunningMeanStd()

    @ret_rms.setter
    def ret_rms(self, moments: Any) -> None:
        if RETURNS in self._normalizer.moments:
            self._normalizer.adopt({RETURNS: moments})

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as Stable-Baselines3's own class, so that `VecNormalize.load` needs no envkit."""
        whole = object.__new__(SB3Normalize)  # Once loaded, it does the work itself.
        vars(whole).update(vars(self), _is_last=True)
        state = {name: value for name, value in vars(self).items() if name not in _NOT_SAVED}
        state |= {name: getattr(whole, name) for name, value in vars(SB3Normalize).items() if type(value) is property}
        state["observation_space"] = deepcopy(self._normalizer.single_observation_space)
        return object.__new__, (VecNormalize,), state


def _for_buffer(space: Any, batch: Any) -> Any:
    """A copy as off-policy algorithms must have it. They turn images channels-first, and index a second axis."""
    if isinstance(space, spaces.Dict):
        return {key: _for_buffer(part, batch[key]) if part.shape else batch[key].copy() for key, part in space.items()}
    if is_image_space(space) and not is_image_space_channels_first(space):
        return batch.transpose(0, 3, 1, 2).copy()
    return copied(space, batch[:, None] if isinstance(space, spaces.Discrete) else batch)
