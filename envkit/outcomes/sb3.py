"""Stepping a Stable-Baselines3 `VecEnv`, without importing that library."""

import sys
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.introspection.layers import layers
from envkit.outcomes.record import Moves, Outcome
from envkit.outcomes.scoring import Scoring, scales_rewards, scoring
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

    @cached_property
    def scoring(self) -> list[Scoring]:
        found = scoring(self.envs)
        monitor = next((each for each in layers(self.envs) if isinstance(each, sys.modules[_MODULE].VecMonitor)), None)
        if monitor is None:
            return found
        if any(each.monitor for each in found):
            warnings.warn(
                "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores may be "
                "per life, clipped or shaped. Give the envs inside it.",
                stacklevel=7,
            )
        return [each._replace(vector_monitor=True, raw=not scales_rewards(layers(monitor))) for each in found]

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        observations, rewards, ended, infos = self.envs.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        base, moves, raw = self.envs.unwrapped, Moves.everyone(self.n), rewards
        current = [base.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)]
        if inner := hasattr(base, "vector_env") and base.outcome:  # It comes from `to_sb3`.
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
        return self._lives.note(outcome)

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        if isinstance(seeds, Sequence):
            self.envs.unwrapped._seeds = list(seeds)  # `seed` takes only the first.
        elif seeds is not None:
            self.envs.seed(seeds)
        if options is not None:
            self.envs.set_options([each or {} for each in options] if isinstance(options, Sequence) else options)
        result = self.envs.reset(), list(self.envs.unwrapped.reset_infos)
        outcome = Outcome(self, result, self.moves(~mask, mask))
        outcome.reports = {}
        return outcome
