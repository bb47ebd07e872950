"""One call that checks a wrapper."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy
from itertools import cycle
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envkit.checks import whole_number
from envkit.testing._search import MOST_STEPS, Checks, ContractError, Plan, is_reward, search
from envkit.testing._values import brief, overwrite, scribble
from envkit.testing.envs import Wander

_NAMES = ("space", "actions", "seed", "reuse", "buffers", "reset", "spec", "episodes")
_Run = list[dict[str, Any]]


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
    steps = whole_number("max_steps", max_steps, maximum=MOST_STEPS)
    checker = _Checker(wrapper, env, Checks(_NAMES, skip, ignore_info), steps)
    with checker.build() as wrapped:
        action_space = wrapped.action_space
    search(checker.run, action_space, examples)
    if not checker.ended:
        checker.checks.fail(
            "episodes", f"No episode ended within max_steps={max_steps}. Raise that, or give the env a time limit."
        )


class _Probe(gymnasium.Wrapper):
    """Stands beneath the wrapper, so that the env's own habits neither hide its faults nor count against it."""

    def __init__(self, env: gymnasium.Env, checks: Checks, reuse: bool) -> None:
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


class _Checker:
    def __init__(self, wrapper: Callable[[Any], Any], source: Any, checks: Checks, max_steps: int) -> None:
        self.wrapper, self.source, self.checks, self.max_steps = wrapper, source, checks, max_steps
        self.ended = False

    @contextmanager
    def build(self, reuse: bool = False) -> Iterator[gymnasium.Env]:
        env = self.source() if callable(self.source) else gymnasium.make(self.source, disable_env_checker=True)
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"env must build a gymnasium.Env, but it returned {env!r}. See also check_vector_env.")
        try:
            if env.spec is None:
                env.unwrapped.spec = EnvSpec("Checked-v0", self.source, order_enforce=False, disable_env_checker=True)
            wrapped = self.wrapper(_Probe(env, self.checks, reuse))
            if not isinstance(wrapped, gymnasium.Env):
                raise TypeError(f"wrapper must return a gymnasium.Env, but it returned {wrapped!r}.")
            env = wrapped
            yield env
        finally:
            env.close()

    def run(self, plan: Plan) -> None:
        checks = self.checks
        with self.build() as env:
            returned: _Run = []
            first = self.play(env, plan, returned.append)
            if checks.wants("space"):
                self.check_spaces(env, first)
            checks.compare("reuse", "Data changed after it was returned; return a copy.", first, returned)
            if checks.wants("seed"):
                with self.build() as twin:
                    advice = "Two new envs differ under one seed; pass the seed on, and draw from self.np_random."
                    checks.compare("seed", advice, first, self.play(twin, plan))
            if checks.wants("reset"):
                advice = "A used env differs from a new one under the same seed; clear all episode state in reset()."
                checks.compare("reset", advice, first, self.play(env, plan))
        if checks.wants("reuse"):
            with self.build() as twin:
                advice = "The run changes when the caller overwrites its results and actions; keep copies of your own."
                checks.compare("reuse", advice, first, self.play(twin, plan, scribble))
        if checks.wants("buffers"):
            with self.build(reuse=True) as twin:
                advice = "The run changes when the env reuses its arrays and its info dict; copy what you keep."
                checks.compare("buffers", advice, first, self.play(twin, plan))
        if checks.wants("spec"):
            self.check_spec(env, plan, first)

    def play(self, env: gymnasium.Env, plan: Plan, then: Callable[[dict[str, Any]], None] | None = None) -> _Run:
        """Return a copy of each call's results, and hand the originals to `then`."""
        run: _Run = []

        def record(**results: Any) -> None:
            run.append(deepcopy(results))
            if then is not None:
                then(results)

        actions = cycle(plan.actions)
        for episode, steps in enumerate([self.max_steps, plan.cut] * 2):
            observation, info = env.reset(seed=None if episode else plan.seed)
            record(observation=observation, info=info)
            for _ in range(steps):
                action = deepcopy(next(actions))
                observation, reward, terminated, truncated, info = env.step(action)
                flags = {"terminated": terminated, "truncated": truncated}
                record(observation=observation, reward=reward, **flags, info=info, action=action)
                if terminated or truncated:
                    self.ended = True
                    break
        return run

    def check_spaces(self, env: gymnasium.Env, run: _Run) -> None:
        for call, results in enumerate(run):
            self.checks.contains(
                "space", f"The observation at call {call}", results["observation"], env.observation_space
            )
            for name, kind, right in [
                ("reward", "a finite number", is_reward(results.get("reward", 0))),
                ("terminated", "a bool", isinstance(results.get("terminated", False), bool | np.bool_)),
                ("truncated", "a bool", isinstance(results.get("truncated", False), bool | np.bool_)),
                ("info", "a dict", isinstance(results["info"], dict)),
            ]:
                if not right:
                    self.checks.fail("space", f"At call {call}, {name} is {brief(results[name])}, not {kind}.")

    def check_spec(self, env: gymnasium.Env, plan: Plan, first: _Run) -> None:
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
                    self.checks.fail("spec", f"Rebuilt from its spec, {name} is {theirs}, not {ours}. {advice}")
            self.checks.compare(
                "spec", f"The env rebuilt from its spec differs. {advice}", first, self.play(rebuilt, plan)
            )
