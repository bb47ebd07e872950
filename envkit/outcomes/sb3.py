"""Stepping a Stable-Baselines3 `VecEnv`, without importing that library."""

import sys
import warnings
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.introspection.sub_envs import all_layers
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

    def __init__(self, envs: Any) -> None:
        self._stack, self._base = all_layers(envs), envs.unwrapped
        self._adapted = hasattr(self._base, "vector_env")  # It comes from `to_sb3`.
        self._normalisers = [layer for layer in self._stack if hasattr(type(layer), "get_original_reward")]
        super().__init__(envs)

    @cached_property
    def scoring(self) -> list[Scoring]:
        found = scoring(self._base.vector_env if self._adapted else self._base)
        monitor = next((each for each in self._stack if isinstance(each, sys.modules[_MODULE].VecMonitor)), None)
        if monitor is None:
            return found
        if any(each.monitor for each in found):
            warnings.warn(
                "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores may be "
                "per life, clipped or shaped. Give the envs inside it.",
                stacklevel=7,
            )
        return [each._replace(vector_monitor=True, raw=not scales_rewards(all_layers(monitor))) for each in found]

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        observations, rewards, ended, infos = self.envs.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        current = [self._base.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)]
        moves, raw = Moves.everyone(self.n), rewards
        if self._adapted:
            inner = self._base.outcome
            moves, raw = Moves(*moves[:2], inner.acted, inner.restarted, inner.failed), inner.raw_rewards
        elif self._normalisers:
            raw = self._normalisers[-1].get_original_reward()
        outcome = Outcome(self, (observations, rewards, ended & ~truncated, truncated, current), moves)
        outcome.raw_rewards = np.array(raw, float)
        outcome.last_observations, outcome.last_infos, outcome.reports = {}, {}, {}
        for i in outcome.ended_rows:
            last = outcome.last_infos[i] = dict(infos[i])
            outcome.last_observations[i] = copied(self.observation_space, last.pop("terminal_observation"))
            if (report := self.scoring[i].report(last, last)) is not None:
                outcome.reports[i] = report
        return outcome if self._lives is None else self._lives.note(outcome)

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        if isinstance(seeds, Sequence):
            self._base._seeds = list(seeds)  # `seed` takes only the first.
        elif seeds is not None:
            self.envs.seed(seeds)
        if options is not None:
            self.envs.set_options([each or {} for each in options] if isinstance(options, Sequence) else options)
        outcome = Outcome(self, (self.envs.reset(), list(self._base.reset_infos)), Moves.of(~mask, mask))
        outcome.reports = {}
        return outcome
