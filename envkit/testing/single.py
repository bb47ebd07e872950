"""One call that checks a wrapper."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from itertools import cycle
from numbers import Real
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envkit.testing._search import RESET, STEP, Checker, ContractError, Plan, Results, ended
from envkit.testing._values import brief, overwrite
from envkit.testing.envs import Wander


def check_wrapper(
    wrapper: Callable[[gymnasium.Env], gymnasium.Env],
    env: str | EnvSpec | Callable[[], gymnasium.Env] = Wander,
    *,
    examples: int = 20,
    max_steps: int = 1000,
    skip: Collection[str] = (),
    ignore_info: Collection[str] = (),
) -> None:
    """Play generated action sequences through a wrapper, and raise `ContractError` if it fails a check.

    Each run has one seed and four episodes: a whole one, one cut short by a reset, and the same again.

    - "space": observations are in the space, rewards are finite numbers, flags are bools, and infos are dicts.
    - "actions": the actions that reach the env are in its action space.
    - "seed": a second env gives the same run from the same seed.
    - "reuse": what a call returned never changes later, and the caller may overwrite it, or its own action.
    - "buffers": the run is the same over an env that reuses its arrays and its info dict.
    - "reset": an env that has been used gives the same run as a new one.
    - "spec": `gymnasium.make(env.spec)` has the same spaces and gives the same run.
    - "episodes": an episode ended, for otherwise the other checks have not seen an ending.

    Args:
        wrapper: A function from an env to a wrapped env, such as a wrapper class or a `functools.partial` of one.
        env: What to wrap: a Gymnasium id, an `EnvSpec`, or a function that builds a new env.
        examples: How many runs to generate. Each builds five envs.
        max_steps: How long to wait for an episode to end.
        skip: Names of checks to leave out. A wrapper that learns across episodes must skip "reset".
        ignore_info: Info keys that may differ between runs. The wall-clock `info["episode"]["t"]` always may.
    """
    if isinstance(wrapper, gymnasium.Env) or not callable(wrapper):
        raise TypeError(f"wrapper must be a wrapper class, or a function from an env to an env, not {wrapper!r}.")
    if not (isinstance(env, str | EnvSpec) or callable(env)):
        raise TypeError(f"The checks build many envs, so env must be an id, an EnvSpec or a function, not {env!r}.")
    checker = _Checker(wrapper, env, max_steps, skip, ignore_info)
    with checker.build() as wrapped:
        action_space = wrapped.action_space
    checker.check(action_space, examples)


class _Probe(gymnasium.Wrapper):
    """Stands beneath the wrapper, so that the env's own habits neither hide its faults nor count against it."""

    def __init__(self, env: gymnasium.Env, checks: Checker, reuse: bool) -> None:
        super().__init__(env)
        self._checks, self._reuse = checks, reuse
        self._last: Any = None

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._hand_over(*self.env.reset(seed=seed, options=options))

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self._checks.contains("actions", "The action that reached the env", action, self.env.action_space)
        observation, reward, terminated, truncated, info = self.env.step(deepcopy(action))
        observation, info = self._hand_over(observation, info)
        return observation, reward, terminated, truncated, info

    def _hand_over(self, observation: Any, info: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        fresh = deepcopy(observation), deepcopy(info)
        self._last = overwrite(self._last, fresh) if self._reuse else fresh
        return self._last


class _Checker(Checker):
    names = ("space", "actions", "seed", "reuse", "buffers", "reset", "spec", "episodes")

    def __init__(self, wrapper: Callable[[Any], Any], source: Any, *options: Any) -> None:
        super().__init__(*options)
        self.wrapper, self.source = wrapper, source

    @contextmanager
    def build(self, reuse: bool = False) -> Iterator[gymnasium.Env]:
        env = self.source() if callable(self.source) else gymnasium.make(self.source, disable_env_checker=True)
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"env must build a gymnasium.Env, but it returned {env!r}. See also check_vector_env.")
        try:
            if env.spec is None:
                env.unwrapped.spec = EnvSpec("Checked-v0", self.source, order_enforce=False, disable_env_checker=True)
            wrapped = self.wrapper(_Probe(env, self, reuse))
            if not isinstance(wrapped, gymnasium.Env):
                raise TypeError(f"wrapper must return a gymnasium.Env, but it returned {wrapped!r}.")
            env = wrapped
            yield env
        finally:
            env.close()

    def calls(self, env: gymnasium.Env, plan: Plan) -> Iterator[Results]:
        actions = cycle(plan.actions)
        for episode, steps in enumerate([self.max_steps, plan.cut] * 2):
            yield dict(zip(RESET, env.reset(seed=None if episode else plan.seed), strict=True))
            for _ in range(steps):
                action = deepcopy(next(actions))
                results = dict(zip(STEP, env.step(action), strict=True), action=action)
                is_last = ended(results).any()  # The caller may overwrite them.
                yield results
                if is_last:
                    break

    def check_call(self, env: gymnasium.Env, now: Results, before: Results, at: str) -> None:
        reward = now.get("reward", 0)
        is_number = isinstance(reward, Real) or (isinstance(reward, np.ndarray) and reward.ndim == 0)
        if not (is_number and math.isfinite(reward)):
            self.fail("space", f"{at}, reward is {brief(reward)}, not a finite number.")
        for name in ("terminated", "truncated"):
            if not isinstance(now.get(name, False), bool | np.bool_):
                self.fail("space", f"{at}, {name} is {brief(now[name])}, not a bool.")

    def check_more(self, env: gymnasium.Env, plan: Plan, first: list[Results]) -> None:
        advice = "The run changes when the env reuses its arrays and its info dict; copy what you keep."
        self.replay("buffers", advice, lambda: self.build(reuse=True), plan, first)
        if not self.wants("spec"):
            return
        advice = "Record every argument with gymnasium.utils.RecordConstructorArgs, and keep the class importable."
        try:
            rebuilt = gymnasium.make(env.spec)  # type: ignore[arg-type]
        except Exception as error:
            message = f"The 'spec' check failed. gymnasium.make(env.spec) raised {error!r}. {advice}"
            raise ContractError(message, "spec") from error
        with closing(rebuilt):
            for name in ("observation_space", "action_space"):
                ours, theirs = getattr(env, name), getattr(rebuilt, name)
                if ours != theirs:
                    self.fail("spec", f"Rebuilt from its spec, {name} is {theirs}, not {ours}. {advice}")
            self.compare("spec", f"Rebuilt from its spec, the env differs. {advice}", first, self.play(rebuilt, plan))
