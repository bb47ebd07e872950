"""Generating runs, and reporting the simplest that breaks a check."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from copy import deepcopy
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.testing._values import brief, difference, scribble

MOST_STEPS = 10**7  # Every step's results are kept.
RESET, STEP = ("observation", "info"), ("observation", "reward", "terminated", "truncated", "info")

Results = dict[str, Any]  # Those of one call, by name.


class ContractError(AssertionError):
    """A failed check. `message` says what differs, and `check` is its name, as `skip=` takes it."""

    def __init__(self, message: str, check: str | None = None) -> None:
        super().__init__(message)
        self.check = check


class Plan(NamedTuple):
    """One generated run: its seed, the actions that it repeats, and how many steps an unfinished episode gets."""

    seed: int
    actions: list[Any]
    cut: int


class Checker:
    """The checks that wrappers and vector envs share."""

    names: tuple[str, ...]  # The checks that can be skipped.
    build: Callable[..., AbstractContextManager[Any]]
    calls: Callable[..., Iterator[Results]]  # Plays a plan on an env, and yields the results of each call.
    check_call: Callable[..., None]  # Checks one call, given the env, its results, those before, and words for when.
    check_more: Callable[..., None]  # Makes the subclass's own checks, given the closed env, the plan and its run.

    def __init__(self, max_steps: int, skip: Collection[str], ignore_info: Collection[str]) -> None:
        self.max_steps, self._any_ended = whole_number("max_steps", max_steps, maximum=MOST_STEPS), False
        self._skip = {one_of("skip", name, self.names) for name in listed(skip)}
        self._ignore = listed(ignore_info)

    def check(self, action_space: Space[Any], examples: int) -> None:
        """Play generated plans, and raise the failure of the simplest."""
        failures = []
        for plan in _plans(action_space, examples):
            try:
                self._run(plan)
            except ContractError as error:
                actions = ", ".join(map(brief, plan.actions))
                run = f"The run had seed={plan.seed} and cut={plan.cut}, and repeated the actions [{actions}]."
                error.args = (f"{error}\n{run}",)
                if error.check == "seed":  # Such a run can fail any comparison by chance, so this cause comes first.
                    raise
                failures.append(error)
        if failures:
            raise failures[0]
        if not self._any_ended:
            advice = "Raise that, or give the env a time limit."
            self.fail("episodes", f"No episode ended within max_steps={self.max_steps}. {advice}")

    def play(self, env: Any, plan: Plan, then: Callable[[Results], None] | None = None) -> list[Results]:
        """Return a copy of each call's results, and hand the originals to `then`."""
        run = []
        for results in self.calls(env, plan):
            run.append(deepcopy(results))
            if then is not None:
                then(results)
        return run

    def _run(self, plan: Plan) -> None:
        returned: list[Results] = []
        with self.build() as env:
            first = self.play(env, plan, returned.append)
            for call, (before, now) in enumerate(pairwise([{}, *first])):
                self.contains("space", f"The observation at call {call}", now["observation"], env.observation_space)
                if not isinstance(now["info"], dict):
                    self.fail("space", f"At call {call}, info is {brief(now['info'])}, not a dict.")
                self.check_call(env, now, before, f"At call {call}")
                self._any_ended |= bool(ended(now).any())
            self.compare("reuse", "Data changed after it was returned; return a copy.", first, returned)
            advice = "Two new envs differ under one seed; pass the seed on, and draw from self.np_random."
            self.replay("seed", advice, self.build, plan, first)
            advice = "A used env differs from a new one under the same seed; clear all episode state in reset()."
            self.replay("reset", advice, lambda: nullcontext(env), plan, first)
        advice = "The run changes when the caller overwrites its results and actions; keep copies of your own."
        self.replay("reuse", advice, self.build, plan, first, scribble)
        self.check_more(env, plan, first)

    def replay(self, check: str, message: str, build: Any, plan: Plan, first: list[Results], then: Any = None) -> None:
        """Fail unless the env that `build()` manages gives the `first` run again."""
        if self.wants(check):
            with build() as env:
                self.compare(check, message, first, self.play(env, plan, then))

    def wants(self, check: str) -> bool:
        return check not in self._skip

    def fail(self, check: str, message: str) -> None:
        if self.wants(check):
            raise ContractError(f"The '{check}' check failed. {message}", check)

    def compare(self, check: str, message: str, first: list[Results], second: list[Results]) -> None:
        """Fail at the first call whose results differ between two runs."""
        for call, (one, other) in enumerate(zip(first, second, strict=False)):
            if found := difference_of_results(one, other, self._ignore):
                self.fail(check, f"{message} At call {call}, {found}.")
        if len(first) != len(second):
            self.fail(check, f"{message} One run made {len(first)} calls and the other {len(second)}.")

    def contains(self, check: str, name: str, value: Any, space: Space[Any]) -> None:
        if self.wants(check) and value not in space:
            self.fail(check, f"{name} is {brief(value)}, which is not in {space}.")


def built(name: str, make: Any, kind: Any, words: str) -> closing[Any]:
    """Call the user's function `name`, which must return an env of this `kind`."""
    if not callable(make):
        raise TypeError(f"The checks build many envs, so {name} must be a function that returns one, not {make!r}.")
    if not isinstance(env := make(), kind):
        raise TypeError(f"{name} must build {words}, but it returned {env!r:.80}.")
    return closing(env)


def ended(results: Results) -> np.ndarray:
    return np.logical_or(results.get("terminated", False), results.get("truncated", False))


def difference_of_results(one: Results, other: Results, ignore: list[str]) -> str | None:
    found = (difference(one.get(n), other.get(n), ignore if n.endswith("info") else (), n) for n in one | other)
    return next(filter(None, found), None)


def listed(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _plans(action_space: Space[Any], examples: int) -> list[Plan]:
    """The same plans every time, simplest first."""
    hypothesis = require("hypothesis", "testing")
    from envkit.testing.strategies import action_sequences, st

    plans: list[Plan] = []
    options = {"derandomize": True, "deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}

    @hypothesis.settings(max_examples=whole_number("examples", examples, maximum=10**6), database=None, **options)
    @hypothesis.given(st.builds(Plan, st.integers(0, 2**31 - 1), action_sequences(action_space), st.integers(1, 7)))
    def draw(plan: Plan) -> None:
        plans.append(plan)

    draw()
    return sorted(plans, key=lambda plan: (len(plan.actions), plan.cut, plan.seed))
