"""envkit's `VecNormalize` in the form that Stable-Baselines3's algorithms and callbacks look for."""

from __future__ import annotations

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecNormalize
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from envkit import vec
from envkit.preprocessing.statistics import EPSILON, RETURNS
from envkit.spaces import copied

_PARTS = ("mean", "var", "count")


class SB3Normalize(VecNormalize):
    """Stands for `normalizer`, which lies inside `venv` and goes on doing the work.

    Args:
        venv: What `to_sb3` made of the whole stack.
        normalizer: One of the stack's layers.
        is_last: Whether the trainer gets that layer's results unchanged. Only then can a replay buffer hold raw values.
    """

    def __init__(self, venv: VecEnv, normalizer: vec.VecNormalize, is_last: bool) -> None:
        self._normalizer, self._is_last = normalizer, is_last
        VecEnvWrapper.__init__(self, venv)
        self.metadata = venv.metadata
        self.clip_obs = self.clip_reward = normalizer.settings["clip"]
        self.gamma, self.epsilon = normalizer.settings["gamma"], EPSILON
        self._names: dict[Any, str] = {
            path[0] if len(path) == 1 else path: name for path, name in normalizer.names.items()
        }
        self.norm_obs_keys = None if () in self._names else list(self._names)

    def reset(self) -> Any:
        self.old_obs = self.venv.reset()  # type: ignore[assignment]
        return self.old_obs

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        self.old_obs, self.old_reward = step[:2]  # type: ignore[assignment]
        return step

    def get_original_obs(self) -> Any:
        return copied(self.observation_space, self._normalizer.raw_observations if self._is_last else self.old_obs)

    def get_original_reward(self) -> np.ndarray:
        return np.array(self._normalizer.raw_rewards if self._is_last else self.old_reward, np.float32)

    @property
    def reset_infos(self) -> list[dict[str, Any]]:
        return self.venv.reset_infos

    @reset_infos.setter
    def reset_infos(self, infos: list[dict[str, Any]]) -> None:
        self.venv.reset_infos = infos

    @property
    def training(self) -> bool:
        return self._normalizer.update_running_mean

    @training.setter
    def training(self, value: bool) -> None:
        self._normalizer.update_running_mean = value

    @property
    def norm_obs(self) -> bool:  # type: ignore[override]
        return self._is_last and bool(self._names)

    @property
    def norm_reward(self) -> bool:
        return self._is_last and self._scales_rewards

    @norm_reward.setter
    def norm_reward(self, value: bool) -> None:
        self._normalizer.scales_rewards = value

    @property
    def obs_rms(self) -> Any:
        found = {key: _LiveMoments(self._normalizer, name) for key, name in self._names.items()}
        return found.get((), found)

    @obs_rms.setter
    def obs_rms(self, moments: Any) -> None:
        given = moments if isinstance(moments, dict) else {(): moments}
        if given.keys() != self._names.keys():
            raise ValueError("These statistics are of other observations. Build both envs with the same normalize=.")
        for key, name in self._names.items():
            _write(self._normalizer, name, **{part: getattr(given[key], part) for part in _PARTS})

    @property
    def ret_rms(self) -> RunningMeanStd:
        return _LiveMoments(self._normalizer, RETURNS) if self._normalizer.settings["reward"] else RunningMeanStd()

    @ret_rms.setter
    def ret_rms(self, moments: RunningMeanStd) -> None:
        if self._normalizer.settings["reward"]:
            _write(self._normalizer, RETURNS, **{part: getattr(moments, part) for part in _PARTS})

    @property
    def _scales_rewards(self) -> bool:
        return self._normalizer.settings["reward"] and self._normalizer.scales_rewards

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as Stable-Baselines3's own class, so that `VecNormalize.load` needs no envkit."""
        state = {name: value for name, value in vars(self).items() if name not in ("venv", "class_attributes")}
        del state["_normalizer"], state["_is_last"], state["_names"]
        state |= {name: getattr(self, name) for name in ("training", "obs_rms", "ret_rms", "reset_infos")}
        state |= {"norm_obs": bool(self._names), "norm_reward": self._scales_rewards}
        state["observation_space"] = deepcopy(self._normalizer.single_observation_space)
        return object.__new__, (VecNormalize,), state


class _LiveMoments(RunningMeanStd):
    """Reads and writes one of a normaliser's statistics. A copy or a pickle is a plain `RunningMeanStd`."""

    def __init__(self, normalizer: vec.VecNormalize, name: str) -> None:
        vars(self).update(_normalizer=normalizer, _name=name)

    def __getattr__(self, part: str) -> Any:
        if part not in _PARTS:
            raise AttributeError(part)
        return self._normalizer.moments[self._name][_PARTS.index(part)]

    def __setattr__(self, part: str, value: Any) -> None:
        _write(self._normalizer, self._name, **{part: value})

    def __reduce__(self) -> tuple[Any, ...]:
        return RunningMeanStd, (), {part: getattr(self, part) for part in _PARTS}


def _write(normalizer: vec.VecNormalize, name: str, **parts: Any) -> None:
    normalizer.statistics |= {f"{name}.{part}": value for part, value in parts.items()}
