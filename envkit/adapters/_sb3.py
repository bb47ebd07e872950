"""Stable-Baselines3."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

from envkit import vec
from envkit.adapters._sb3_normalize import SB3Normalize
from envkit.adapters._source import Source, is_wrapped
from envkit.infos import info_rows
from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.make import old_gym
from envkit.outcomes import Outcome
from envkit.spaces import is_array, row
from envkit.vec.gymnasium_api import NoCallError, PendingCallError
from envkit.vec.wrappers.base import Step

_TRUNCATED, _TERMINAL = "TimeLimit.truncated", "terminal_observation"
_WATCHERS = (vec.VecMonitor, vec.VecVideo, RecordEpisodeStatistics)


def adapt(envs: VectorEnv) -> VecEnv:
    """`envs` as a `VecEnv`, inside a stand-in for each `VecNormalize` among its wrappers."""
    adapted: VecEnv = SB3VecEnv(envs)
    # Off-policy algorithms fail on observations without an axis under any VecNormalize.
    for layer in reversed(layers(envs)) if envs.single_observation_space.shape != () else ():
        if isinstance(layer, vec.VecNormalize):
            adapted = SB3Normalize(adapted, layer, is_last=layer is _last_normalizer(envs))
    return adapted


def _last_normalizer(envs: VectorEnv) -> vec.VecNormalize | None:
    """The layer that gives `envs` its observations and rewards, if it is a normaliser."""
    last = next(layer for layer in layers(envs) if type(layer) not in _WATCHERS)
    return last if isinstance(last, vec.VecNormalize) else None


class SB3VecEnv(VecEnv):
    """A Gymnasium vector env that behaves as Stable-Baselines3's `DummyVecEnv` over the same envs would.

    Attributes:
        vector_env: The Gymnasium vector env inside.
        stepper: What steps it, and `outcome` is the record of its latest step or reset.
        waiting: Whether `step_async` has been called, and `step_wait` has not.
    """

    def __init__(self, envs: VectorEnv) -> None:
        self.vector_env = envs
        self.waiting = False
        self.stepper = Source(envs, "to_sb3")
        self._array_actions = is_array(envs.single_action_space)
        # With no worker to run meanwhile, a step can wait for step_wait, so that reset() cancels it without a trace.
        self._postpones = hasattr(envs.unwrapped, "envs") or not hasattr(envs, "step_async")
        self._postponed: Any = None
        self._normalizer = _last_normalizer(envs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = {**(envs.metadata or {}), **self.metadata}

    @property
    def envs(self) -> list[gymnasium.Env]:
        """The envs themselves, if they all run in the caller."""
        return self.vector_env.unwrapped.envs  # type: ignore[attr-defined]

    @property
    def backend(self) -> str:
        """Where envkit runs the envs."""
        return self.vector_env.unwrapped.backend  # type: ignore[attr-defined]

    @property
    def workers(self) -> int:
        """How many processes step the envs."""
        return self.vector_env.unwrapped.workers  # type: ignore[attr-defined]

    @property
    def closed(self) -> bool:
        """Whether the envs have been closed."""
        return self.vector_env.unwrapped.closed

    def reset(self) -> VecEnvObs:
        """Reset every env, with the seeds and options given since the last reset. A pending step is cancelled."""
        if self.waiting:
            self.waiting = False
            if not self._postpones:
                self.vector_env.step_wait()  # type: ignore[attr-defined]
        if len(self._options) != self.num_envs:
            raise ValueError(f"set_options got {len(self._options)} dicts for {self.num_envs} envs. Give one each.")
        same = not any(self._options) or all(options is self._options[0] for options in self._options)
        each = [options or None for options in self._options]
        self.outcome = self.stepper.reset(self._seeds, each[0] if same else each)
        self.reset_infos = info_rows(self.outcome.infos, self.num_envs)
        self._reset_seeds()
        self._reset_options()
        return self.outcome.observations

    def step_async(self, actions: np.ndarray) -> None:
        """Start a step. Envs in workers move while the caller does something else."""
        if self.waiting:
            raise PendingCallError("A step is under way. Call step_wait() first, or reset() to cancel it.", "step")
        batch = actions if self._array_actions else self._batch(actions)
        if self._postpones:
            self._postponed = batch.copy() if type(batch) is np.ndarray else deepcopy(batch)
        else:
            self.vector_env.step_async(batch)  # type: ignore[attr-defined]
        self.waiting = True

    def step_wait(self) -> VecEnvStepReturn:
        """Finish the step that `step_async` started."""
        if not self.waiting:
            raise NoCallError("No step is under way. Call step_async(actions) before step_wait().", "step")
        self.waiting = False
        envs: Any = self.vector_env
        return self._convert(envs.step(self._postponed) if self._postpones else envs.step_wait())

    def close(self) -> None:
        """Close the envs. Calling it again does nothing."""
        self.waiting = False
        self.vector_env.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        """Return a frame of each env."""
        if self.render_mode != "rgb_array":
            warnings.warn("There are no images. Build the envs with render_mode='rgb_array'.", stacklevel=2)
            return [None] * self.num_envs
        return list(self.vector_env.render() or ())  # type: ignore[arg-type]

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env has the attribute, on any of its layers."""
        return self.stepper.have(attr_name, self.stepper.indices(None))

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """Return an attribute of each chosen env, from the outermost layer that has it."""
        chosen = self.stepper.indices(indices)
        if attr_name == "render_mode" and not self.has_attr(attr_name):  # No separate envs inside, as in ALE's.
            return [self.vector_env.render_mode] * len(chosen)
        return self.stepper.get(attr_name, chosen)

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        """Set the attribute on the layer that has it. A list is one value here, and every chosen env gets it."""
        self.stepper.write(attr_name, value, self.stepper.indices(indices))

    def env_method(
        self, method_name: str, *method_args: Any, indices: VecEnvIndices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each chosen env. With several agents, `action_masks` gives each row its own."""
        if method_name == "action_masks" and self.stepper.agents is not None and not (method_args or method_kwargs):
            return list(self.stepper.action_masks()[self.stepper.indices(indices)])
        call = partial(self.stepper.inside.call, method_name, *method_args, **method_kwargs)
        return self.stepper.ask(call, self.stepper.indices(indices))

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """Whether each chosen env has such a wrapper. For `Monitor`, anything that reports `info["episode"]` counts.

        That is what `evaluate_policy` means by the question. Told no, it would sum clipped rewards life by life.
        """
        chosen = self.stepper.indices(indices)
        if wrapper_class is Monitor:
            return [self.stepper.scoring[i].monitored for i in chosen]
        check = partial(is_wrapped, wrapper_class.__module__, wrapper_class.__name__)
        return self.stepper.ask(partial(self.stepper.inside.apply, check), chosen)

    def _batch(self, actions: Any) -> Any:
        """Gymnasium's own form of a batch is taken too, where it cannot be one action for each env."""
        is_tuple = isinstance(actions, tuple) and isinstance(self.action_space, spaces.Tuple)
        if isinstance(actions, Mapping) or (is_tuple and len(actions) != self.num_envs):
            return actions
        return self.stepper.batch_actions(actions)

    def _reset_ended(self, outcome: Outcome) -> None:
        """A replay buffer undoes the scaling of a last observation, with the statistics from after the reset."""
        normalizer, raw = self._normalizer, getattr(self._normalizer, "raw_observations", None)
        self.stepper.reset_ended(outcome)
        if normalizer is not None:
            for i in outcome.last_observations.keys() & np.flatnonzero(outcome.acted).tolist():
                outcome.last_observations[i] = normalizer.normalize_observation(row(self.observation_space, raw, i))

    def _convert(self, step: Step) -> VecEnvStepReturn:
        outcome = self.outcome = self.stepper.read(step)
        if outcome.ended_rows and not outcome.hidden_observations:
            self._reset_ended(outcome)
        infos, resets = self.stepper.infos_by_row(outcome)
        for i, info in enumerate(infos):
            if _TRUNCATED in info or _TERMINAL in info:
                info = infos[i] = set_aside(set_aside(info, _TRUNCATED), _TERMINAL)
            info[_TRUNCATED] = False
        for i, reset_info in resets.items():
            infos[i][_TRUNCATED], infos[i][_TERMINAL] = not outcome.terminated[i], outcome.last_observations[i]
            self.reset_infos[i] = reset_info
        return outcome.observations, outcome.rewards.astype(np.float32), outcome.ended, infos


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
