"""Stepping a Stable-Baselines3 `VecEnv` for `evaluate` and `collect`, without importing that library."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from envkit.introspection.freezing import frozen
from envkit.introspection.monitors import survey
from envkit.introspection.sub_envs import Indices, spec_ids, sub_envs, task_ids
from envkit.rollout.drivers import Driver, Ending, Step, raw_scoring, unscaled_rewards
from envkit.spaces import copied

_MODULE = "stable_baselines3.common.vec_env"


def is_sb3(envs: Any) -> bool:
    """Return whether `envs` is a Stable-Baselines3 `VecEnv`. Whoever holds one has imported its module."""
    return isinstance(envs, getattr(sys.modules.get(_MODULE), "VecEnv", ()))


class SB3Driver(Driver):
    """Drives a Stable-Baselines3 `VecEnv`."""

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self._normalisers = []
        overwrites_reports = self._ignores_reports = False
        while "venv" in vars(envs):  # vars, because these wrappers forward every attribute.
            if hasattr(type(envs), "get_original_reward"):
                self._normalisers.append(envs)
                self._ignores_reports = overwrites_reports  # They would be sums of normalised rewards.
            overwrites_reports |= isinstance(envs, sys.modules[_MODULE].VecMonitor)
            envs = envs.venv
        self._base, envs = envs, self.envs
        self._adapted = getattr(self._base, "vector_env", None)  # What to_sb3 was given.
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        self.scoring = survey(self.call) if self._adapted is None else raw_scoring(self._adapted)
        if overwrites_reports:
            self.scoring = [each._replace(vector_monitor=True) for each in self.scoring]
        inner = None if self._adapted is None else self._adapted.unwrapped
        self.agents = getattr(inner, "agents", None)
        # The adapter may reset after a step, which replaces `inner.restarts`. So the info is read, where it is ours.
        self._restarts = "restarted" in getattr(inner, "_own_keys", ())
        if overwrites_reports and any(each.monitor for each in self.scoring):
            warnings.warn(
                "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores may be "
                "per life, clipped or shaped. Give the envs inside it.",
                stacklevel=5,
            )

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.envs.seed(seed)
        observations = self.envs.reset()
        self.infos = list(self._base.reset_infos)
        self._lives = _lives_in(self.infos)
        return observations

    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        observations, rewards, ended, infos = self.envs.step(actions)
        rewards = np.array(rewards, float)
        unscaled = self._normalisers[-1].get_original_reward() if self._normalisers else rewards
        unscaled = np.array(unscaled if self._adapted is None else unscaled_rewards(self._adapted, unscaled), float)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        endings = {index: self._ending(index, infos[index]) for index in np.flatnonzero(ended).tolist()}
        moved = wanted.copy()
        acted = moved if self.agents is None else moved & [bool(info.get("alive")) for info in self.infos]
        if self.watch and wanted[0] and not ended[0]:
            self.watch()
        self.infos = [self._base.reset_infos[i] if ended[i] else info for i, info in enumerate(infos)]
        self.episode_start = np.array(ended, bool)
        lives_before, self._lives = self._lives, _lives_in(self.infos)
        return Step(observations, rewards, unscaled, ended & ~truncated, truncated, moved, acted, endings, lives_before)

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> Sequence[Any]:
        if self._adapted is not None:
            return sub_envs(self._adapted).call(name, *args, indices=indices, **kwargs)
        return self.envs.env_method(name, *args, indices=indices, **kwargs)

    def apply(self, fn: Callable[[Any], Any], indices: list[int] | None) -> Sequence[Any]:
        if self._adapted is not None:
            return sub_envs(self._adapted).apply(fn, indices)
        if not hasattr(self._base, "envs"):
            raise NotImplementedError("Stable-Baselines3's workers run only named methods.")
        return [fn(self._base.envs[index]) for index in (range(self.n) if indices is None else indices)]

    def info(self, index: int) -> dict[str, Any]:
        return dict(self.infos[index])

    def env_ids(self) -> tuple[str | None, ...]:
        if self._adapted is not None:
            return task_ids(self._adapted)
        return tuple(spec_ids(self))

    def _ending(self, index: int, info: dict[str, Any]) -> Ending:
        last = dict(info)
        observation = copied(self.observation_space, last.pop("terminal_observation"))
        report = None if self._ignores_reports else self.scoring[index].report(last, last)
        return Ending(observation, last, report, failed=self._restarts and "restarted" in last and report is None)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with ExitStack() as stack:
            for normaliser in self._normalisers:
                stack.callback(setattr, normaliser, "training", normaliser.training)
                normaliser.training = False
            within_reach = getattr(self._base, "envs", []) if self._adapted is None else [self._adapted]
            for env in within_reach:
                stack.enter_context(frozen(env, raw_rewards=True))
            # SubprocVecEnv's workers run only named methods, and those find each env's outermost normaliser.
            have_one = [] if within_reach else self.call("has_wrapper_attr", "update_running_mean")
            for index in np.flatnonzero(have_one).tolist():
                switch = partial(self.envs.env_method, "set_wrapper_attr", "update_running_mean", indices=index)
                stack.callback(switch, *self.envs.get_attr("update_running_mean", index))
                switch(False)
            yield


def _lives_in(infos: list[dict[str, Any]]) -> np.ndarray:
    return np.array([lives if isinstance(lives := info.get("lives"), Real) else np.inf for info in infos], float)
