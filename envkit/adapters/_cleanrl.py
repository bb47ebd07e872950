"""Loops written in the manner of CleanRL."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.adapters._source import Source
from envkit.spaces import copied
from envkit.vec.wrappers.base import Infos, Step, VecWrapper


class CleanRLEnvs(VecWrapper):
    """A same-step vector env with the `final_info` and `final_observation` of Gymnasium 0.29."""

    def __init__(self, envs: VectorEnv) -> None:
        self._source = Source(envs, "to_cleanrl")
        super().__init__(self._source)
        self._autoreset_mode = self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        return copied(self.single_observation_space, observations), infos

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        infos = dict(infos)
        outcome = self._source.outcome_after_resets((observations, rewards, terminations, truncations, infos))
        if outcome.last_observations:
            ended = outcome.terminated | outcome.truncated
            infos["final_info"] = [info if over else None for info, over in zip(outcome.infos, ended, strict=True)]
            infos["final_observation"] = [outcome.last_observations.get(i) for i in range(self.num_envs)]
            infos["final_obs"] = infos["final_observation"]
            infos.update({f"_{key}": ended.copy() for key in ("final_info", "final_observation", "final_obs")})
        return outcome.observations, outcome.rewards, outcome.terminated, outcome.truncated, infos
