"""Generating runs until one breaks a check, and reporting the simplest that does."""

import contextlib
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from gymnasium import Space

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.testing._values import brief, difference, scribble

# Each run builds several envs, so simplifying a failure has to stop early.
_MOST_RUNS_AFTER_A_FAILURE = 20
_MOST_EXAMPLES = 10**6
MOST_STEPS = 10**7  # Every step's results are kept.

Results = dict[str, Any]  # Those of one call, by name.


class ContractError(AssertionError):
    """A wrapper, a vector env or a snapshot failed one of the checks.

    Args:
        message: The values that differ, and how to repeat the failure.
        check: The check's name, as `skip=` takes it. It is kept as an attribute.
    """

    def __init__(self, message: str, check: str | None = None) -> None:
        super().__init__(message)
        self.check = check


@dataclass(frozen=True)
class Plan:
    """One generated run: its seed, the actions that it repeats, and how many steps an unfinished episode gets."""

    seed: int
    actions: list[Any]
    cut: int


class Checker:
    """The checks that wrappers and vector envs share. A subclass says how to build and play them.

    Attributes:
        names: The checks that can be skipped.
        noun: What is checked.
        ended: Whether any run has seen an episode end.
    """

    names: tuple[str, ...]
    noun: str

    def __init__(self, max_steps: int, skip: Collection[str], ignore_info: Collection[str]) -> None:
        self.max_steps, self.ended = whole_number("max_steps", max_steps, maximum=MOST_STEPS), False
        self._skip = {one_of("skip", name, self.names) for name in listed(skip)}
        self._ignore = listed(ignore_info)

    def build(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def play(self, env: Any, plan: Plan, then: Callable[[Results], None] | None = None) -> list[Results]:
        """Return a copy of each call's results, and hand the originals to `then`."""
        raise NotImplementedError

    def check_results(self, env: Any, run: list[Results]) -> None:
        """Check a run by itself."""
        raise NotImplementedError

    def check_more(self, env: Any, plan: Plan, first: list[Results]) -> None:
        """Make the subclass's own checks, given the first run and the closed env that played it."""
        raise NotImplementedError

    def check(self, action_space: Space[Any], examples: int) -> None:
        _search(self._run, action_space, examples)
        if not self.ended:
            advice = "Raise that, or give the env a time limit."
            self.fail("episodes", f"No episode ended within max_steps={self.max_steps}. {advice}")

    def _run(self, plan: Plan) -> None:
        returned: list[Results] = []
        with self.build() as env:
            first = self.play(env, plan, returned.append)
            self.check_results(env, first)
            self.compare("reuse", "Data changed after it was returned; return a copy.", first, returned)
            advice = "differ under one seed; pass the seed on, and draw from self.np_random."
            self.replay("seed", f"Two new {self.noun}s {advice}", self.build, plan, first)
            advice = "differs from a new one under the same seed; clear all episode state in reset()."
            self.replay("reset", f"A used {self.noun} {advice}", lambda: contextlib.nullcontext(env), plan, first)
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
            for name in [*one, *(other.keys() - one.keys())]:
                ignore = self._ignore if name in ("info", "infos") else ()
                if found := difference(one.get(name), other.get(name), ignore, name):
                    self.fail(check, f"{message} At call {call}, {found}.")
        if len(first) != len(second):
            self.fail(check, f"{message} One run made {len(first)} calls and the other {len(second)}.")

    def contains(self, check: str, name: str, value: Any, space: Space[Any]) -> None:
        if self.wants(check) and value not in space:
            self.fail(check, f"{name} is {brief(value)}, which is not in {space}.")


def listed(names: Collection[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _search(run: Callable[[Plan], None], action_space: Space[Any], examples: int) -> None:
    """Call `run` with generated plans, the same ones every time, and raise the simplest failure that is found."""
    hypothesis = require("hypothesis", "testing")
    from envkit.testing.strategies import action_sequences, st

    failures: list[tuple[Plan, Exception]] = []
    runs_left = _MOST_RUNS_AFTER_A_FAILURE

    @hypothesis.settings(
        max_examples=whole_number("examples", examples, maximum=_MOST_EXAMPLES),
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(st.builds(Plan, st.integers(0, 2**31 - 1), action_sequences(action_space), st.integers(1, 7)))
    def attempt(plan: Plan) -> None:
        nonlocal runs_left
        runs_left -= bool(failures)
        if runs_left < 0:
            raise _Enough
        try:
            run(plan)
        except Exception as error:
            failures.append((plan, error))
            raise

    try:
        with contextlib.suppress(_Enough):
            attempt()
    except Exception:
        # What is reported is our own record: for a wrapper that is not reproducible, Hypothesis says only "flaky".
        if not failures:
            raise
    if failures:
        # A run that is not reproducible can fail any comparison by chance, so that cause comes first.
        unseeded = [pair for pair in failures if isinstance(pair[1], ContractError) and pair[1].check == "seed"]
        plan, error = (unseeded or failures)[-1]
        if not isinstance(error, ContractError):
            raise error
        actions = ", ".join(map(brief, plan.actions))
        message = f"{error}\nThe run had seed={plan.seed} and cut={plan.cut}, and repeated the actions [{actions}]."
        raise ContractError(message, error.check) from error.__cause__


class _Enough(BaseException):
    """Stops Hypothesis, which would take an Exception for one more failure to simplify."""
