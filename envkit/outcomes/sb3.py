"""Stepping a Stable-Baselines3 `VecEnv`, without importing that library."""

import sys
import warnings
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.introspection.layers import layers
from envkit.outcomes.record import Moves, Outcome
from envkit.outcomes.scoring import scales_rewards
from envkit.outcomes.steppers import Options, Seeds, Stepper
from envkit.spaces import copied

_MODULE = "stable_baselines3.common.vec_env"


def stepper_for(envs: Any) -> Stepper:
    """Return the stepper that fits `envs`."""
    if isinstance(envs, VectorEnv):
        return Stepper(envs)
    if isinstance(envs, getattr(sys.modules.get(_MODULE), "VecEnv", ())):  # Whoever holds one has imported it.
        return SB3Stepper(envs)
    raise TypeError(
        f"envs must be a Gymnasium VectorEnv or a Stable-Baselines3 VecEnv, not {type(envs).__name__}. "
        "Build them with envkit.make_vec, not make_env or make_pool."
    )


class SB3Stepper(Stepper):
    """Steps a Stable-Baselines3 `VecEnv`. An outcome's `infos` is a list, of those that came with the observations."""

    mode = AutoresetMode.SAME_STEP

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        if monitor := next((each for each in layers(envs) if isinstance(each, sys.modules[_MODULE].VecMonitor)), None):
            if any(each.monitor for each in self.scoring):
                warnings.warn(
                    "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores "
                    "may be per life, clipped or shaped. Give the envs inside it.",
                    stacklevel=4,
                )
            raw = not scales_rewards(layers(monitor))
            self.scoring = [each._replace(vector_monitor=True, raw=raw) for each in self.scoring]

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        observations, rewards, ended, infos = self.envs.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        base, moves, raw = self.envs.unwrapped, Moves.everyone(self.n), rewards
        current = [base.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)]
        if hasattr(base, "vector_env"):  # It comes from `to_sb3`.
            inner = base.latest_outcome()
            moves, raw = Moves(*moves[:2], inner.acted, inner.restarted, inner.failed), inner.raw_rewards
        elif normalisers := [layer for layer in layers(self.envs) if hasattr(type(layer), "get_original_reward")]:
            raw = normalisers[-1].get_original_reward()
        outcome = Outcome(self, (observations, rewards, ended & ~truncated, truncated, current), moves)
        outcome.raw_rewards = np.array(raw, float)
        outcome.last_observations, outcome.last_infos, outcome.reports = {}, {}, {}
        for i in outcome.ended_rows:
            last = outcome.last_infos[i] = dict(infos[i])
            outcome.last_observations[i] = copied(self.observation_space, last.pop("terminal_observation"))
            if (report := self.scoring[i].report(last, last)) is not None:
                outcome.reports[i] = report
        return outcome

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        """`evaluate` and `collect` give these envs one seed or none, and no options."""
        if seeds is not None:
            self.envs.seed(seeds)
        result = self.envs.reset(), list(self.envs.unwrapped.reset_infos)
        outcome = Outcome(self, result, self.moves(~mask, mask))
        outcome.reports = {}
        return outcome
