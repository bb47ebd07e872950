"""Stepping a Stable-Baselines3 `VecEnv`, without importing that library."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.introspection.sub_envs import spec_ids
from envkit.outcomes.lives import Lives
from envkit.outcomes.record import Moves, Outcome
from envkit.outcomes.scoring import Scoring, survey
from envkit.outcomes.steppers import GymnasiumStepper, Options, Seeds, Stepper
from envkit.preprocessing.freezing import frozen, untrained
from envkit.spaces import copied

_MODULE = "stable_baselines3.common.vec_env"


def stepper_for(envs: Any) -> Stepper:
    """Return the stepper that fits `envs`."""
    if isinstance(envs, VectorEnv):
        return GymnasiumStepper(envs)
    if isinstance(envs, getattr(sys.modules.get(_MODULE), "VecEnv", ())):  # Whoever holds one has imported it.
        return SB3Stepper(envs)
    raise TypeError(
        f"envs must be a Gymnasium VectorEnv or a Stable-Baselines3 VecEnv, not {type(envs).__name__}. "
        "For a single env, use envkit.make_vec(id) in place of make_env(id)."
    )


class SB3Stepper(Stepper):
    """Steps a Stable-Baselines3 `VecEnv`. An outcome's `infos` is a list, of those that came with the observations."""

    mode = AutoresetMode.SAME_STEP  # With `scoring`, all that its outcomes ask of a decoder.

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self._normalisers = []
        self._overwrites_reports = self._reports_scaled = False
        while "venv" in vars(envs):  # vars, because these wrappers forward every attribute.
            if hasattr(type(envs), "get_original_reward"):
                self._normalisers.append(envs)
                self._reports_scaled = self._overwrites_reports
            self._overwrites_reports |= isinstance(envs, sys.modules[_MODULE].VecMonitor)
            envs = envs.venv
        self._base = envs
        self._adapted: GymnasiumStepper | None = getattr(envs, "stepper", None)  # Under to_sb3.
        self.inside = _Inside(envs) if self._adapted is None else self._adapted.inside
        if self._adapted is not None:
            self.agents, self.rows_per_env = self._adapted.agents, self._adapted.rows_per_env
        if self._overwrites_reports and any(each.monitor for each in self.scoring):
            warnings.warn(
                "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores may be "
                "per life, clipped or shaped. Give the envs inside it.",
                stacklevel=5,
            )
        self._lives = Lives(self.scoring, self.inside)

    @cached_property
    def scoring(self) -> list[Scoring]:
        found = survey(self.inside.call) if self._adapted is None else self._adapted.scoring
        if not self._overwrites_reports:
            return found
        return [each._replace(vector_monitor=True, raw=not self._reports_scaled) for each in found]

    @cached_property
    def env_ids(self) -> tuple[str | None, ...]:
        return tuple(spec_ids(self.inside)) if self._adapted is None else self._adapted.env_ids

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        observations, rewards, ended, infos = self.envs.step(actions)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        current = [self._base.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)]
        moves, raw = Moves.everyone(self.n), rewards
        if self._adapted is not None:
            inner = self._base.outcome
            moves, raw = Moves(*moves[:2], inner.acted, inner.restarted, inner.failed), inner.raw_rewards
        elif self._normalisers:
            raw = self._normalisers[-1].get_original_reward()
        outcome = _SB3Outcome(self, (observations, rewards, ended & ~truncated, truncated, current), moves)  # type: ignore[arg-type]
        outcome.raw_rewards = np.array(raw, float)
        outcome.last_observations, outcome.last_infos, outcome.reports = {}, {}, {}
        for i in outcome.ended_rows:
            last = outcome.last_infos[i] = dict(infos[i])
            outcome.last_observations[i] = copied(self.observation_space, last.pop("terminal_observation"))
            if (report := self.scoring[i].report(last, last)) is not None:
                outcome.reports[i] = report
        self._lives.note(outcome)
        return outcome

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        if isinstance(seeds, Sequence):
            self._base._seeds = list(seeds)  # `seed` takes only the first.
        elif seeds is not None:
            self.envs.seed(seeds)
        if options is not None:
            self.envs.set_options([each or {} for each in options] if isinstance(options, Sequence) else options)
        result = self.envs.reset(), list(self._base.reset_infos)
        outcome = _SB3Outcome(self, result, Moves.of(~mask, mask))  # type: ignore[arg-type]
        outcome.raw_rewards, outcome.reports = outcome.rewards, {}
        self._lives.note(outcome)
        return outcome

    def untrained(self) -> bool:
        return any(map(untrained, self._within_reach()))

    @contextmanager
    def frozen(self, raw_rewards: bool = True) -> Iterator[None]:
        with ExitStack() as stack:
            for normaliser in self._normalisers:
                stack.callback(setattr, normaliser, "training", normaliser.training)
                normaliser.training = False
            for env in self._within_reach():
                stack.enter_context(frozen(env, raw_rewards=raw_rewards))
            # SubprocVecEnv's workers run only named methods, and those find each env's outermost normaliser.
            have_one = [] if self._within_reach() else self.inside.call("has_wrapper_attr", "update_running_mean")
            for index in np.flatnonzero(have_one).tolist():
                switch = partial(self.envs.env_method, "set_wrapper_attr", "update_running_mean", indices=index)
                stack.callback(switch, *self.envs.get_attr("update_running_mean", index))
                switch(False)
            yield

    def _within_reach(self) -> list[Any]:
        return getattr(self._base, "envs", []) if self._adapted is None else [self._adapted.envs]


class _SB3Outcome(Outcome):
    def info(self, index: int) -> dict[str, Any]:
        return dict(self.infos[index])


class _Inside:
    """envkit's `call` and `apply` for the envs inside a `VecEnv`."""

    def __init__(self, base: Any) -> None:
        self._base, self.call = base, base.env_method

    def apply(self, fn: Callable[[Any], Any], indices: list[int] | None = None) -> list[Any]:
        if not hasattr(self._base, "envs"):
            raise NotImplementedError("Stable-Baselines3's workers run only named methods.")
        return [fn(self._base.envs[index]) for index in (range(self._base.num_envs) if indices is None else indices)]
