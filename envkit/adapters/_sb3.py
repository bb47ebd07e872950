"""Stable-Baselines3."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from operator import attrgetter
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from envkit import vec
from envkit.adapters._sb3_normalize import SB3Normalize
from envkit.adapters._source import Source, is_wrapped
from envkit.infos import NUMBERS, info_row, info_rows
from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.make import old_gym
from envkit.outcomes.record import FINAL_KEYS, Outcome
from envkit.spaces import is_array, row
from envkit.vec.gymnasium_api import NoCallError, PendingCallError
from envkit.vec.wrappers.base import Step

_TRUNCATED, _TERMINAL = "TimeLimit.truncated", "terminal_observation"
_OURS = frozenset((_TRUNCATED, _TERMINAL))
_MOVED = _OURS | {"episode", "restarted"}  # These may belong to the step, where the rest is from a reset.
_WATCHERS = (vec.VecMonitor, vec.VecVideo, RecordEpisodeStatistics)


def adapt(envs: VectorEnv) -> VecEnv:
    """`envs` as a `VecEnv`, inside a stand-in for each `VecNormalize` among its wrappers."""
    adapted: VecEnv = SB3VecEnv(envs)
    for layer in reversed(layers(envs)):
        if isinstance(layer, vec.VecNormalize):
            adapted = SB3Normalize(adapted, layer, is_last=layer is _last_normalizer(envs))
    return adapted


def _last_normalizer(envs: VectorEnv) -> vec.VecNormalize | None:
    """The layer that gives `envs` its observations and rewards, if it is a normaliser."""
    last = next(layer for layer in layers(envs) if type(layer) not in _WATCHERS)
    return last if isinstance(last, vec.VecNormalize) else None


class SB3VecEnv(VecEnv):
    """A Gymnasium vector env that behaves as Stable-Baselines3's `DummyVecEnv` over the same envs would.

    It keeps that env as `vector_env`.
    """

    envs, backend, workers, closed = (
        property(attrgetter(f"vector_env.unwrapped.{name}")) for name in ("envs", "backend", "workers", "closed")
    )

    def __init__(self, envs: VectorEnv) -> None:
        self.vector_env: Any = envs
        self._source, self.waiting = Source(envs, "to_sb3"), False
        self._array_actions = is_array(envs.single_action_space)
        # With no worker to run meanwhile, a step can wait for step_wait, so that reset() cancels it without a trace.
        self._postpones = hasattr(envs.unwrapped, "envs") or not hasattr(envs, "step_async")
        self._normalizer: Any = _last_normalizer(envs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {**(envs.metadata or {}), **self.metadata}

    def reset(self) -> VecEnvObs:
        """Reset every env, with the seeds and options given since the last reset. A pending step is cancelled."""
        cancelled, self.waiting = self.waiting, False
        if cancelled and not self._postpones:
            self.vector_env.step_wait()
        if len(self._options) != self.num_envs:
            raise ValueError(f"set_options got {len(self._options)} dicts for {self.num_envs} envs. Give one each.")
        same = not any(self._options) or all(options is self._options[0] for options in self._options)
        each = [options or None for options in self._options]
        outcome = self._source.reset(self._seeds, each[0] if same else each)
        self.reset_infos = info_rows(outcome.infos, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return outcome.observations

    def step(self, actions: np.ndarray) -> VecEnvStepReturn:
        return self._convert(self.vector_env.step(self._batch(actions)))

    def step_async(self, actions: np.ndarray) -> None:
        batch = self._batch(actions)
        if self._postpones:
            self._postponed = batch.copy() if type(batch) is np.ndarray else deepcopy(batch)
        else:
            self.vector_env.step_async(batch)
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        if not self.waiting:
            raise NoCallError("No step is under way. Call step_async(actions) before step_wait().", "step")
        self.waiting, envs = False, self.vector_env
        return self._convert(envs.step(self._postponed) if self._postpones else envs.step_wait())

    def close(self) -> None:
        self.waiting = False
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        if self.render_mode != "rgb_array":
            warnings.warn("There are no images. Build the envs with render_mode='rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        return list(self.vector_env.render() or ())

    def has_attr(self, attr_name: str) -> bool:
        return self._source.have(attr_name)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        chosen = self._source.indices(indices)
        if attr_name == "render_mode" and not self.has_attr(attr_name):  # No separate envs inside, as in ALE's.
            return [self.vector_env.render_mode] * len(chosen)
        return self._source.get(attr_name, chosen)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        self._source.write(attr_name, value, self._source.indices(indices))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each chosen env. With several agents, `action_masks` gives each row its own."""
        if method_name == "action_masks" and self._source.agents is not None and not (method_args or method_kwargs):
            return list(self._source.action_masks()[self._source.indices(indices)])
        call = partial(self._source.inside.call, method_name, *method_args, **method_kwargs)
        return self._source.ask(call, self._source.indices(indices))

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Whether each chosen env has such a wrapper. For `Monitor`, anything that reports `info["episode"]` counts.

        That is what `evaluate_policy` means by the question. Told no, it would sum clipped rewards life by life.
        """
        chosen = self._source.indices(indices)
        if wrapper_class is Monitor:
            return [self._source.scoring[i].monitored for i in chosen]
        check = partial(is_wrapped, wrapper_class.__module__, wrapper_class.__name__)
        return self._source.ask(partial(self._source.inside.apply, check), chosen)

    def latest_outcome(self) -> Outcome:
        """The record of the latest step."""
        return self._latest if isinstance(self._latest, Outcome) else self._source.read(self._latest)

    def _batch(self, actions: Any) -> Any:
        """Gymnasium's own form of a batch is taken too, where it cannot be one action for each env."""
        if self.waiting:
            raise PendingCallError("A step is under way. Call step_wait() first, or reset() to cancel it.", "step")
        if self._array_actions or isinstance(actions, Mapping):
            return actions
        is_tuple = isinstance(actions, tuple) and isinstance(self.action_space, spaces.Tuple)
        return actions if is_tuple and len(actions) != self.num_envs else self._source.batch_actions(actions)

    def _convert(self, step: Step) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, batch = step
        source, finals = self._source, batch.get("final_info", {})
        same_step = source.mode is AutoresetMode.SAME_STEP and not source.reuses_arrays
        if same_step and _MOVED.isdisjoint(batch) and _OURS.isdisjoint(finals):
            # envkit's usual step needs only to be split by row, which takes half the time without its record.
            self._latest: Step | Outcome = step
            ended, lasts = terminated | truncated, batch.get("final_obs", ())
            infos, resets = info_rows(batch, self.num_envs, FINAL_KEYS), {}
            for i in ended.nonzero()[0].tolist() if len(lasts) else ():
                resets[i], infos[i] = infos[i], info_row(finals, i, NUMBERS)
        else:
            outcome = self._latest = self._in_same_step(step)
            observations, rewards, terminated = outcome.observations, outcome.rewards, outcome.terminated
            ended, lasts, (infos, resets) = outcome.ended, outcome.last_observations, source.infos_by_row(outcome)
            infos = [i if _OURS.isdisjoint(i) else set_aside(set_aside(i, _TRUNCATED), _TERMINAL) for i in infos]
        for info in infos:
            info[_TRUNCATED] = False
        for i, reset_info in resets.items():
            infos[i][_TRUNCATED], infos[i][_TERMINAL], self.reset_infos[i] = not terminated[i], lasts[i], reset_info
        return observations, rewards.astype(np.float32), ended, infos

    def _in_same_step(self, step: Step) -> Outcome:
        """The record of a step, once the envs that it ended have been reset."""
        outcome, normalizer = self._source.read(step), self._normalizer
        if outcome.ended_rows and not outcome.hides_last:
            raw = getattr(normalizer, "raw_observations", None)
            self._source.reset_ended(outcome)
            # A replay buffer undoes the scaling of a last observation, with the statistics from after the reset.
            for i in np.flatnonzero(outcome.ended & outcome.acted).tolist() if normalizer else ():
                outcome.last_observations[i] = normalizer.normalize_observation(row(self.observation_space, raw, i))
        return outcome


class SB3SubprocVecEnv(SB3VecEnv):
    """A replacement for Stable-Baselines3's `SubprocVecEnv`, also as the `vec_env_cls` of its `make_vec_env`.

    Each worker process steps several envs. Pass `workers=len(env_fns)` if every env needs a process of its own.

    Args:
        env_fns: One function for each env, which builds it.
        start_method: As for `envkit.vec.VecEnv`.
        options: Those of `envkit.vec.SubprocVecEnv`, such as `workers`, `timeout` and `on_error`.
    """

    def __init__(
        self, env_fns: Iterable[Callable[[], gymnasium.Env]], start_method: str | None = None, **options: Any
    ) -> None:
        options = {"observation_mode": "different", "start_method": start_method, **options}  # Bounds may differ.
        if isinstance(env_fns, (list, tuple)):  # Stable-Baselines3 takes envs of the old Gym too.
            env_fns = [partial(old_gym.build, fn) if callable(fn) else fn for fn in env_fns]
        envs = vec.SubprocVecEnv(env_fns, **options)
        try:
            super().__init__(envs)
        except BaseException:
            envs.close()
            raise
