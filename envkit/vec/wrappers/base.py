"""The base of envkit's vector wrappers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium.error import AlreadyPendingCallError, NoAsyncCallError
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envkit.introspection.freezing import TrainingSwitch
from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import Indices, sub_envs
from envkit.spaces import detached
from envkit.vec.gymnasium_api import WaitTimeout
from envkit.vec.wrappers.finals import final_observations

Infos = dict[str, Any]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos]
Options = dict[str, Any] | None
_Self = TypeVar("_Self", bound="VecWrapper")
_SAME_STEP = AutoresetMode.SAME_STEP


class _Busy(AlreadyPendingCallError, RuntimeError):
    """A second call came before the first was waited for."""


class _Idle(NoAsyncCallError, RuntimeError):
    """There is nothing to wait for."""


class _Inner:
    """An attribute of the innermost vector env. Unlike a property, it lets a subclass use the name for its own."""

    def __init__(self, optional: bool = False) -> None:
        self._optional = optional

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: VecWrapper | None, owner: type | None = None) -> Any:
        if wrapper is None:
            return None
        base = wrapper.env.unwrapped
        return getattr(base, self._name, None) if self._optional else getattr(base, self._name)


class VecWrapper(TrainingSwitch, VectorWrapper):
    """Wraps any `VectorEnv`, in any autoreset mode, and gives it the methods of envkit's vector envs.

    A subclass overrides `after_reset` and `after_step`, which every way of resetting and stepping goes through.

    Attributes:
        ended: For each env, whether its episode has ended and the next has not begun. Never True in same-step mode.
            During `after_step` it still describes the moment before that step, so in next-step mode
            `mask & self.ended` marks the rows that are resets and not transitions.
        restarts: None, unless the latest step or reset restarted an env. Then it has two masks. `restarted` marks each
            env's first result since a restart. `placeholder` marks the rows that are no real transitions: they repeat
            the last good observation, with a reward of 0 and `truncated` set.
        agents: Each row's agent, or None for single-agent envs.
        env_ids: Each row's task, if the envs inside have this attribute. So too `envs`, `backend` and `workers`.
    """

    envs, backend, workers, env_ids = _Inner(), _Inner(), _Inner(), _Inner()
    agents, restarts = _Inner(optional=True), _Inner(optional=True)

    _envkit_state: ClassVar[dict[str, str]] = {"ended": "ended", "postponed": "_postponed", "alive": "_alive"}
    _envkit_version = 2
    _needs_arrays: ClassVar[bool] = False
    _alive: np.ndarray | None = None  # With several agents: whose actions count, before the step as for `ended`.
    _pending: tuple[Any, ...] | None = None  # "reset" or "call", and its arguments, until it is waited for.

    def __init__(self, envs: VectorEnv) -> None:
        name = type(self).__name__
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"{name} wraps a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Build one with envkit.make_vec; wrappers for a single env are in envkit.wrappers."
            )
        if getattr(envs.unwrapped, "batch_size", envs.num_envs) != envs.num_envs:
            raise ValueError(f"{name} needs a row for every env: leave batch_size equal to num_envs.")
        if self._needs_arrays and any(hasattr(layer, "_gives_tensors") for layer in layers(envs)):
            raise TypeError(f"{name} works on NumPy arrays. Put VecToTorch around it, not inside it.")
        super().__init__(envs)
        self._autoreset_mode = autoreset_mode(envs)
        self.metadata = {**(envs.metadata or {}), "autoreset_mode": self._autoreset_mode}
        self.ended = np.zeros(self.num_envs, bool)
        self._postponed: tuple[Any] | None = None
        if getattr(envs.unwrapped, "agents", None) is not None:
            self._alive = np.ones(self.num_envs, bool)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """The mode of the envs inside."""
        return self._autoreset_mode

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        """Return the `observations` and `infos` that `reset` should return. `mask` marks the envs that were reset."""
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
        """Return a step's `observations`, `rewards`, `terminations`, `truncations` and `infos`, changed or not.

        `mask` marks the envs that moved. The arrays may be the inner env's own buffers: copy what you keep, and
        change none in place.
        """
        return observations, rewards, terminations, truncations, infos

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Any, Infos]:
        """Reset every env, or those marked by `options["reset_mask"]`."""
        options, mask = self._before_reset(seed, options)
        return self._finish_reset(*self.env.reset(seed=seed, options=options), mask)

    def reset_async(self, seed: Any = None, options: Options = None) -> None:
        """Start `reset(seed, options)`. If the layer inside has no `reset_async`, `reset_wait` does the work."""
        options, mask = self._before_reset(seed, options)
        if hasattr(self.env, "reset_async"):
            self.env.reset_async(seed=seed, options=options)
        self._pending = ("reset", seed, options, mask)

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """Finish the reset that `reset_async` started, waiting for workers at most `timeout` seconds."""
        with self._taking("reset") as (seed, options, mask):
            if hasattr(self.env, "reset_wait"):
                observations, infos = self.env.reset_wait(**_waiting(timeout))
            else:
                observations, infos = self.env.reset(seed=seed, options=options)
        return self._finish_reset(observations, infos, mask)

    def step(self, actions: Any) -> Step:
        """Step every env."""
        if self._postponed or self._pending:
            self._check_idle()
        return self._finish(self.env.step(actions), None)

    def step_masked(self, actions: Any, mask: Any) -> Step:
        """Step only the envs that `mask` marks, with their rows of `actions`. Every layer inside must support this."""
        self._check_idle()
        if not hasattr(self.env, "step_masked"):
            raise NotImplementedError(
                f"{type(self.env).__name__} cannot step only some of its envs. envkit's vector envs and wrappers can."
            )
        mask = detached(mask)
        return self._finish(self.env.step_masked(actions, mask), mask)

    def step_async(self, actions: Any) -> None:
        """Start `step(actions)`. If the layer inside has no `step_async`, `step_wait` does the work."""
        self._check_idle()
        if hasattr(self.env, "step_async"):
            self.env.step_async(actions)
        else:
            self._postponed = (deepcopy(actions),)

    def step_wait(self, timeout: float | None = None) -> Step:
        """Finish the step that `step_async` started, waiting for workers at most `timeout` seconds."""
        if hasattr(self.env, "step_wait"):
            return self._finish(self.env.step_wait(**_waiting(timeout)), None)
        if self._postponed is None:
            raise _Idle("No step is under way. Call step_async(actions) before step_wait().", "step")
        (actions,), self._postponed = self._postponed, None
        return self._finish(self.env.step(actions), None)

    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `fn(env)` for each env in `indices`, by default all, run where that env lives."""
        return sub_envs(self).apply(fn, indices)

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call `name(*args, **kwargs)` on the envs in `indices`. An attribute that is not callable is returned."""
        return sub_envs(self).call(name, *args, indices=indices, **kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start `call(name, *args, **kwargs)`. If the innermost vector env cannot, `call_wait` does the work."""
        self._check_idle()
        if hasattr(self.unwrapped, "call_async"):
            self.unwrapped.call_async(name, *args, **kwargs)
        self._pending = ("call", name, args, kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish the call that `call_async` started, waiting for workers at most `timeout` seconds."""
        with self._taking("call") as (name, args, kwargs):
            if hasattr(self.unwrapped, "call_wait"):
                return self.unwrapped.call_wait(**_waiting(timeout))
            return self.call(name, *args, **kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Return the attribute `name` of each env in `indices`."""
        return sub_envs(self).get_attr(name, indices=indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set the attribute `name` of the envs in `indices`. If `values` is a list or a tuple, it has one for each."""
        sub_envs(self).set_attr(name, values, indices=indices)

    def set_reset_options(self, options: Options, indices: Indices = None) -> None:
        """Set the `options` for every later reset of the envs in `indices`, autoresets and restarts included."""
        self._inner_method("set_reset_options")(options, indices)

    def state(self) -> Any:
        """Return each multi-agent env's global state."""
        return self._inner_method("state")()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Leave the envs open. Before version 1.4, Gymnasium closes them when any wrapper is collected."""

    def _envkit_upgrade(self, state: dict[str, Any], version: int) -> dict[str, Any]:
        return {**state, "alive": None}

    def _before_reset(self, seed: Any, options: Options) -> tuple[Options, np.ndarray]:
        """Check a reset, and return the options for the layer inside and the mask of the envs that it concerns."""
        self._check_idle()
        if options is None or options.get("reset_mask") is None:
            return options and dict(options), _all_true(len(self.ended)).copy()
        # A new dict, because Gymnasium's vector envs take the mask out of the one that they are given.
        options = {**options, "reset_mask": detached(options["reset_mask"])}
        mask = np.array(options["reset_mask"], bool)
        if not mask.all() and type(self.unwrapped).__module__.startswith("gymnasium.envs."):
            raise NotImplementedError(
                f"{type(self.unwrapped).__name__} ignores reset_mask and would reset every env. "
                "Build the envs with envkit.make_vec, or with vectorization_mode='sync'."
            )
        return options, mask

    def _finish_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        self.ended = self.ended & ~mask
        if self._alive is not None:
            self._alive = np.where(mask, infos["alive"], self._alive)
        return self.after_reset(observations, infos, mask)

    def _finish(self, step: Step, chosen: Any) -> Step:
        mask = _all_true(len(self.ended)).copy() if chosen is None else np.array(chosen, bool)
        ended, alive = self.ended, self._alive
        if self._autoreset_mode is not _SAME_STEP:
            terminations, truncations = step[2:4]
            if type(terminations) is not np.ndarray:
                terminations, truncations = detached(terminations), detached(truncations)
            over = np.logical_or(terminations, truncations)
            ended = over if chosen is None else np.where(mask, over, ended)
        if alive is not None:
            alive = np.where(mask, step[4].get("alive", False), alive)
        try:
            return self.after_step(*step, mask)
        finally:
            self.ended = ended
            if alive is not None:
                self._alive = alive

    def _finals(self, infos: Infos, terminations: np.ndarray, truncations: np.ndarray) -> dict[int, Any]:
        """The last observations in `infos`, by row. Outside same-step mode, "final_obs" is the env's own key."""
        if "final_obs" not in infos or self._autoreset_mode is not _SAME_STEP:
            return {}
        return final_observations(self.env.single_observation_space, infos, terminations, truncations)

    def _check_idle(self) -> None:
        kind = "step" if self._postponed else self._pending and self._pending[0]
        if kind:
            raise _Busy(f"A {kind} is under way. Call {kind}_wait() first.", kind)

    @contextmanager
    def _taking(self, kind: str) -> Iterator[tuple[Any, ...]]:
        """The arguments of the call under way. If the wait runs out, it stays under way, as it does in the envs."""
        if self._pending is None or self._pending[0] != kind:
            raise _Idle(f"No {kind} is under way. Call {kind}_async() before {kind}_wait().", kind)
        pending, self._pending = self._pending, None
        try:
            yield pending[1:]
        except WaitTimeout:
            self._pending = pending
            raise

    def _inner_method(self, name: str) -> Callable[..., Any]:
        for layer in layers(self.env):
            if callable(method := getattr(layer, name, None)):
                return method
        raise NotImplementedError(f"{type(self.unwrapped).__name__} has no {name}(). Build the envs with make_vec.")


def autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    """Return the autoreset mode of any vector env."""
    # Attributes come first: ALE writes its mode into a metadata dict that all vector envs of the process share.
    for layer in layers(envs):
        if hasattr(layer, "autoreset_mode"):
            return AutoresetMode(layer.autoreset_mode)
    if envs.metadata is None or envs.metadata is VectorEnv.metadata:
        return AutoresetMode.NEXT_STEP
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def _waiting(timeout: float | None) -> dict[str, float]:
    return {} if timeout is None else {"timeout": timeout}


@lru_cache(maxsize=16)
def _all_true(n: int) -> np.ndarray:
    return np.ones(n, bool)  # Copying this takes a fifth of the time that making it does.
