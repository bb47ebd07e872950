"""Loops written in the manner of CleanRL."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.adapters._source import Outcome, Source
from envkit.infos import info_row, own
from envkit.logs.episodes import set_aside
from envkit.spaces import copied
from envkit.vec.infos import batch_infos
from envkit.vec.wrappers.base import Infos, Step, VecWrapper

_KEYS = ("final_observation", "final_obs", "final_info")


class CleanRLEnvs(VecWrapper):
    """A same-step vector env with the `final_info` and `final_observation` of Gymnasium 0.29."""

    def __init__(self, envs: VectorEnv) -> None:
        self._source = Source(envs, "to_cleanrl")
        super().__init__(self._source)
        self._autoreset_mode = self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        return copied(self.single_observation_space, observations), self._with_keys_free(infos)

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        outcome = self._source.outcome((observations, rewards, terminations, truncations, infos))
        if outcome.last_observations and not self._source.same_step:
            infos = self._reset_ended(outcome, infos)
        infos = self._with_keys_free(infos)
        if outcome.last_observations:
            ended = outcome.dones
            infos["final_info"] = [info if over else None for info, over in zip(outcome.infos, ended, strict=True)]
            infos["final_observation"] = [outcome.last_observations.get(i) for i in range(self.num_envs)]
            infos["final_obs"] = infos["final_observation"]
            infos.update({f"_{key}": ended.copy() for key in _KEYS})
        return outcome.observations, outcome.rewards, outcome.terminated, outcome.truncated, infos

    def _reset_ended(self, outcome: Outcome, infos: Infos) -> Infos:
        """Return the infos of same-step mode, in which each row describes the observation that is returned."""
        resets = self._source.reset_ended(outcome)
        rows = [(i, info_row(resets if over else infos, i, as_python="b")) for i, over in enumerate(outcome.dones)]
        signals = [] if own(infos, "restarted") is None else ["restarted", "_restarted"]
        signals += ["episode", "_episode"] if any(each.monitored for each in self._source.scoring) else []
        return batch_infos(rows, self.num_envs) | {key: infos[key] for key in signals if key in infos}

    def _with_keys_free(self, infos: Infos) -> Infos:
        for key in _KEYS[:1] if self._source.same_step else _KEYS:  # In same-step mode, the others are not the env's.
            infos = set_aside(set_aside(infos, key, batched=True), f"_{key}", batched=True)
        return infos
