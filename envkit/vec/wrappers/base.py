"""The base of envkit's vector wrappers."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envkit.introspection.freezing import TrainingSwitch
from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import Indices, sub_envs

Infos = dict[str, Any]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos]
_Self = TypeVar("_Self", bound="VecWrapper")


class VecWrapper(TrainingSwitch, VectorWrapper):
    """Wraps any `VectorEnv`, in any autoreset mode, and gives it the methods of envkit's vector envs.

    A subclass overrides `after_reset` and `after_step`, which every way of resetting and stepping goes through.

    Attributes:
        ended: For each env, whether its episode has ended and the next has not begun. Never True in same-step mode.
            During `after_step` it still describes the moment before that step, so in next-step mode
            `mask & self.ended` marks the rows that are resets and not transitions.
    """

    _envkit_keeps = ("ended", "_postponed")  # In a snapshot, even if a subclass saves itself.

    def __init__(self, envs: VectorEnv) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"{type(self).__name__} wraps a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Build one with envkit.make_vec; wrappers for a single env are in envkit.wrappers."
            )
        if getattr(envs.unwrapped, "batch_size", envs.num_envs) != envs.num_envs:
            raise ValueError(f"{type(self).__name__} needs a row for every env: leave batch_size equal to num_envs.")
        super().__init__(envs)
        self._autoreset_mode = _autoreset_mode(envs)
        self.metadata = {**(envs.metadata or {}), "autoreset_mode": self._autoreset_mode}
        self.ended = np.zeros(self.num_envs, bool)
        self._postponed: tuple[Any] | None = None

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """The mode of the envs inside."""
        return self._autoreset_mode

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        """Return what `reset` should return. `mask` marks the envs that were reset."""
        return observations, infos

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        """Return what a step should return. `mask` marks the envs that moved.

        The arrays may be the inner env's own buffers: copy what is kept, and change none in place.
        """
        return observations, rewards, terminations, truncations, infos

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Infos]:
        """Reset every env, or those marked by `options["reset_mask"]`."""
        self._check_idle()
        mask = self._mask((options or {}).get("reset_mask"))
        if not mask.all() and type(self.unwrapped).__module__.startswith("gymnasium.envs."):
            raise NotImplementedError(
                f"{type(self.unwrapped).__name__} ignores reset_mask and would reset every env. "
                "Build the envs with envkit.make_vec, or with vectorization_mode='sync'."
            )
        # Gymnasium's vector envs take the mask out of the dict that they are given.
        observations, infos = self.env.reset(seed=seed, options=None if options is None else dict(options))
        self.ended = self.ended & ~mask
        return self.after_reset(observations, infos, mask)

    def step(self, actions: Any) -> Step:
        """Step every env."""
        self._check_idle()
        return self._finish(self.env.step(actions), None)

    def step_masked(self, actions: Any, mask: Any) -> Step:
        """Step only the envs that `mask` marks. Every layer inside must be able to."""
        self._check_idle()
        if not hasattr(self.env, "step_masked"):
            raise NotImplementedError(
                f"{type(self.env).__name__} cannot step only some of its envs. envkit's vector envs and wrappers can."
            )
        return self._finish(self.env.step_masked(actions, mask), mask)

    def step_async(self, actions: Any) -> None:
        """Start a step. If the layer inside has no `step_async`, the work is done in `step_wait`."""
        self._check_idle()
        if hasattr(self.env, "step_async"):
            self.env.step_async(actions)
        else:
            self._postponed = (deepcopy(actions),)

    def step_wait(self) -> Step:
        """Finish the step that `step_async` started."""
        if hasattr(self.env, "step_wait"):
            return self._finish(self.env.step_wait(), None)
        if self._postponed is None:
            raise RuntimeError("No step is under way. Call step_async(actions) before step_wait().")
        (actions,), self._postponed = self._postponed, None
        return self._finish(self.env.step(actions), None)

    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `fn(env)` for each chosen env, run where that env lives."""
        return sub_envs(self).apply(fn, indices)

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each chosen env. An attribute that is not callable is returned."""
        return sub_envs(self).call(name, *args, indices=indices, **kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Return an attribute of each chosen env."""
        return sub_envs(self).get_attr(name, indices=indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set an attribute of each chosen env. A list or tuple holds one value for each."""
        sub_envs(self).set_attr(name, values, indices=indices)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _finish(self, step: Step, chosen: Any) -> Step:
        mask = self._mask(chosen)
        if self._autoreset_mode is AutoresetMode.SAME_STEP:
            return self.after_step(*step, mask)
        ended = np.where(mask, np.logical_or(step[2], step[3]), self.ended)
        try:
            return self.after_step(*step, mask)
        finally:
            self.ended = ended

    def _mask(self, chosen: Any) -> np.ndarray:
        return np.ones(self.num_envs, bool) if chosen is None else np.array(chosen, bool)

    def _check_idle(self) -> None:
        if self._postponed is not None:
            raise RuntimeError("A step is under way. Call step_wait() first.")


def _autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # Attributes come first: ALE writes its mode into a metadata dict that all vector envs of the process share.
    for layer in layers(envs):
        if hasattr(layer, "autoreset_mode"):
            return AutoresetMode(layer.autoreset_mode)
    if envs.metadata is None or envs.metadata is VectorEnv.metadata:
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
