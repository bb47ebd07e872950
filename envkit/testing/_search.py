"""Generating runs until one breaks a check, and reporting the simplest that does."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import Space

from envkit.checks import one_of, whole_number
from envkit.extras import require
from envkit.testing._values import brief, difference

# Each run builds several envs, so simplifying a failure has to stop early.
_MOST_RUNS_AFTER_A_FAILURE = 20
_MOST_EXAMPLES = 10**6
MOST_STEPS = 10**7  # Every step's results are kept.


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


class Checks:
    """The options that checks of wrappers and of vector envs share."""

    def __init__(self, names: Collection[str], skip: Collection[str], ignore_info: Collection[str]) -> None:
        self._skip = {one_of("skip", name, names) for name in ([skip] if isinstance(skip, str) else skip)}
        self._ignore = [ignore_info] if isinstance(ignore_info, str) else list(ignore_info)

    def wants(self, check: str) -> bool:
        return check not in self._skip

    def fail(self, check: str, message: str) -> None:
        if self.wants(check):
            raise ContractError(f"The '{check}' check failed. {message}", check)

    def compare(self, check: str, message: str, first: list[dict[str, Any]], second: list[dict[str, Any]]) -> None:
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


def is_reward(value: Any) -> bool:
    scalar = isinstance(value, Real) or (isinstance(value, np.ndarray) and value.ndim == 0)
    return scalar and math.isfinite(value)


def search(run: Callable[[Plan], None], action_space: Space[Any], examples: int) -> None:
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
