"""The base of envkit's vector wrappers."""

from collections.abc import Callable, Mapping
from copy import copy, deepcopy
from functools import partial
from typing import Any, ClassVar, TypeVar

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import Indices
from envkit.outcomes.record import Decoder, Moves, Outcome
from envkit.preprocessing.freezing import TrainingSwitch
from envkit.spaces import detached
from envkit.vec.gymnasium_api import NoCallError, OrderError, PendingCallError

Infos = dict[str, Any]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, Infos]
Options = dict[str, Any] | None
_Self = TypeVar("_Self", bound="VecWrapper")


class _Inner:
    """An attribute of the innermost vector env. Unlike a property, it lets a subclass use the name for its own."""

    def __init__(self, name: str, *default: None) -> None:
        self._arguments: Any = (name, *default)

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return None if wrapper is None else getattr(wrapper.env.unwrapped, *self._arguments)


class VecWrapper(TrainingSwitch, VectorWrapper):
    """Wraps any `VectorEnv`, in any autoreset mode, and gives it the methods of envkit's vector envs.

    A subclass overrides `after_reset` and `after_step`, which every way of resetting and stepping goes through. If
    one of them raises, or Ctrl-C cuts a step short, the stack refuses steps and snapshots until it is reset.

    Attributes:
        ended: For each env, whether its episode has ended and the next has not begun. Never True in same-step mode.
            During `after_step` it still describes the moment before that step, so in next-step mode
            `mask & self.ended` marks the rows that are resets and not transitions.
        restarts: None, unless the latest step or reset restarted an env. Then it has two masks, `restarted` and
            `placeholder`, which are `Outcome`'s `restarted` and `failed`.
        agents: Each row's agent, or None for single-agent envs.
        env_ids: Each row's task, if the envs inside have this attribute. So too `envs`, `backend` and `workers`.
    """

    envs, backend, workers, env_ids = _Inner("envs"), _Inner("backend"), _Inner("workers"), _Inner("env_ids")
    agents, restarts = _Inner("agents", None), _Inner("restarts", None)

    envkit_ignores: tuple[str, ...] = ("_decoder", "_moves", "_shared", "_pending", "_reset_mask")
    _needs_arrays: ClassVar[bool] = False
    _cut_short = False  # Only over another library's envs. envkit's own keep this for the whole stack.
    _pending: tuple[str, Callable[[], Any]] | None = None  # A call that runs in its wait, and its kind.
    _reset_mask: np.ndarray | None = None  # That of the latest `reset_async`.

    def __init__(self, envs: VectorEnv) -> None:
        name = type(self).__name__
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"{name} wraps a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Build one with envkit.make_vec; wrappers for a single env are in envkit.wrappers."
            )
        if getattr(envs.unwrapped, "batch_size", envs.num_envs) != envs.num_envs:
            raise ValueError(f"{name} needs a row for every env: leave batch_size equal to num_envs.")
        if self._needs_arrays and any(hasattr(layer, "to_tensors") for layer in layers(envs)):
            raise TypeError(f"{name} works on NumPy arrays. Put VecToTorch around it, not inside it.")
        super().__init__(envs)
        self._decoder, self._moves = Decoder(envs), Moves.everyone(self.num_envs)
        self._shared: Any = envs.unwrapped if hasattr(envs.unwrapped, "cut_short") else None
        self.metadata = {**(envs.metadata or {}), "autoreset_mode": self.autoreset_mode}
        self.ended = np.zeros(self.num_envs, bool)

    @property
    def autoreset_mode(self) -> AutoresetMode:
        """The mode of the envs inside."""
        return self._decoder.mode

    def latest_moves(self) -> Moves:
        """What the latest step or reset asked of each row."""
        return self._moves

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        """Return the `observations` and `infos` that `reset` should return. `mask` marks the envs that were reset."""
        return self._after_either(observations, infos)

    def after_step(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Infos, mask: np.ndarray
    ) -> Step:
        """Return a step's `observations`, `rewards`, `terminations`, `truncations` and `infos`, changed or not.

        `mask` marks the envs that moved. The arrays may be the inner env's own buffers: copy what you keep, and
        change none in place.
        """
        return self._after_either(observations, rewards, terminations, truncations, infos)

    def reset(self, *, seed: Any = None, options: Options = None) -> tuple[Any, Infos]:
        """Reset every env, or those marked by `options["reset_mask"]`."""
        options, mask = self._before_reset(seed, options)
        return self._run(mask, partial(self.env.reset, seed=seed, options=options))

    def reset_async(self, seed: Any = None, options: Options = None) -> None:
        """Start `reset(seed, options)`. If the layer inside has no `reset_async`, `reset_wait` does the work."""
        options, mask = self._before_reset(seed, options)
        self._start(self.env, "reset", seed=seed, options=options)
        self._reset_mask = mask

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """Finish the reset that `reset_async` started, waiting for workers at most `timeout` seconds."""
        return self._run(self._reset_mask, self._wait, self.env, "reset", timeout)

    def step(self, actions: Any) -> Step:
        """Step every env."""
        self._check_ready()
        return self._run(None, self.env.step, self._before_step(actions))

    def step_masked(self, actions: Any, mask: Any) -> Step:
        """Step only the envs that `mask` marks, with their rows of `actions`. Every layer inside must support this."""
        self._check_ready()
        step = _method("step_masked", [self.env])
        return self._run(None, step, self._before_step(actions), detached(mask))

    def step_async(self, actions: Any) -> None:
        """Start `step(actions)`. If the layer inside has no `step_async`, `step_wait` does the work."""
        self._check_ready()
        actions = self._before_step(actions)
        self._start(self.env, "step", actions if hasattr(self.env, "step_async") else deepcopy(actions))

    def step_wait(self, timeout: float | None = None) -> Step:
        """Finish the step that `step_async` started, waiting for workers at most `timeout` seconds."""
        return self._run(None, self._wait, self.env, "step", timeout)

    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `fn(env)` for each env in `indices`, by default all, run where that env lives."""
        return self._decoder.inside.apply(fn, indices)

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call `name(*args, **kwargs)` on the envs in `indices`. An attribute that is not callable is returned."""
        return self._decoder.inside.call(name, *args, indices=indices, **kwargs)

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start `call(name, *args, **kwargs)`. If the innermost vector env cannot, `call_wait` does the work."""
        self._check_ready(may_be_cut_short=True)
        inner = self.unwrapped if hasattr(self.unwrapped, "call_async") else self._decoder.inside
        self._start(inner, "call", name, *args, **kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish the call that `call_async` started, waiting for workers at most `timeout` seconds."""
        return self._wait(self.unwrapped, "call", timeout)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Return the attribute `name` of each env in `indices`."""
        return self._decoder.inside.get_attr(name, indices=indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set the attribute `name` of the envs in `indices`. If `values` is a list or a tuple, it has one for each."""
        self._decoder.inside.set_attr(name, values, indices=indices)

    def set_reset_options(self, options: Options, indices: Indices = None) -> None:
        """Set the `options` for every later reset of the envs in `indices`, autoresets and restarts included."""
        _method("set_reset_options", layers(self.env))(options, indices)

    def render(self, indices: Indices = None) -> Any:
        """Return the frame of each env in `indices`, by default all."""
        return self.env.render() if indices is None else self.call("render", indices=indices)

    def state(self) -> Any:
        """Return each multi-agent env's global state."""
        return _method("state", layers(self.env))()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        """Leave the envs open. Before version 1.4, Gymnasium closes them when any wrapper is collected."""

    def _after_either(self, *result: Any) -> Any:
        """Both hooks in one, for a wrapper that treats resets and steps alike. `result` is two values or five."""
        return result

    def _outcome(self, result: tuple[Any, ...]) -> Outcome:
        return Outcome(self._decoder, result, self._moves)

    def _before_step(self, actions: Any) -> Any:
        """Return the actions for the layer inside. Every way of stepping starts here."""
        return actions

    def _before_reset(self, seed: Any, options: Options) -> tuple[Options, np.ndarray]:
        """Check a reset, and return the options for the layer inside and the mask of the envs that it concerns."""
        given = detached(options.get("reset_mask")) if isinstance(options, Mapping) else None
        mask = np.ones(self.num_envs, bool) if given is None else np.array(given, bool)
        self._check_ready(may_be_cut_short=mask.all())
        if not mask.all() and type(self.unwrapped).__module__.startswith("gymnasium.envs."):
            raise NotImplementedError(
                f"{type(self.unwrapped).__name__} ignores reset_mask and would reset every env. "
                "Build the envs with envkit.make_vec, or with vectorization_mode='sync'."
            )
        # A new dict, because Gymnasium's vector envs take the mask out of the one that they are given.
        return copy(options) if given is None else dict(options or {}, reset_mask=given), mask

    def _run(self, reset: np.ndarray | None, call: Callable[..., Any], *arguments: Any) -> Any:
        """Make a step, or a reset of the rows `reset`. If the envs moved and their result is lost, require a reset."""
        shared, result = self._shared, None
        results = None if shared is None else shared.results
        try:
            result = call(*arguments)
            self._moves = moves = self._decoder.moves(self.ended, reset)
            mask = moves.moved | moves.reset
            if reset is not None:
                self.ended, self._cut_short = self.ended & ~mask, False
                return self.after_reset(result[0], result[1], mask)
            step = self.after_step(*result, mask)  # type: ignore[call-arg]
            if self.autoreset_mode is not AutoresetMode.SAME_STEP:
                self.ended = np.where(mask, np.logical_or(*map(detached, result[2:4])), self.ended)
            return step
        except BaseException as error:
            if shared is None:
                self._cut_short |= result is not None or not isinstance(error, Exception)
            elif shared.results != results:
                shared.cut_short()
            raise

    def _check_ready(self, may_be_cut_short: bool | np.bool_ = False) -> None:
        if self._pending:
            kind = self._pending[0]
            raise PendingCallError(f"A {kind} is under way. Call {kind}_wait() first.", kind)
        if self._cut_short and not may_be_cut_short:
            raise OrderError("The last step or reset did not finish, so the envs are out of step. Reset them all.")

    def _start(self, inner: Any, kind: str, /, *args: Any, **kwargs: Any) -> None:
        if hasattr(inner, f"{kind}_async"):
            getattr(inner, f"{kind}_async")(*args, **kwargs)
        else:
            self._pending = kind, partial(getattr(inner, kind), *args, **kwargs)

    def _wait(self, inner: Any, kind: str, timeout: float | None) -> Any:
        if wait := getattr(inner, f"{kind}_wait", None):
            return wait() if timeout is None else wait(timeout=timeout)
        if self._pending is None or self._pending[0] != kind:
            raise NoCallError(f"No {kind} is under way. Call {kind}_async() before {kind}_wait().", kind)
        (_, call), self._pending = self._pending, None
        return call()


def _method(name: str, stack: list[Any]) -> Callable[..., Any]:
    for layer in stack:
        if callable(method := getattr(layer, name, None)):
            return method
    raise NotImplementedError(f"{type(stack[-1]).__name__} has no {name}(). envkit's vector envs and wrappers have.")
