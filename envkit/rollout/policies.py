"""The kinds of policy that `evaluate` and `collect` take, and what each is given."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from envkit.checks import signature
from envkit.rollout.drivers import Driver


class Model(Protocol):
    """An object with Stable-Baselines3's `predict`, which returns the actions and the next recurrent state."""

    def predict(self, observation: Any, state: Any = ..., episode_start: Any = ..., deterministic: bool = ...) -> Any:
        """Choose an action for each row of `observation`."""


Policy = Callable[..., Any] | Model


def actor(policy: Policy, driver: Driver) -> Callable[[Any], Any]:
    """Return a function from the driver's latest observations to the policy's actions."""
    predict = getattr(policy, "predict", None)
    if callable(predict) and ({"state", "deterministic"} <= _keywords(predict) or not callable(policy)):
        return _Predictor(predict, driver)
    if not callable(policy):
        raise TypeError(
            "policy must be a function from a batch of observations to a batch of actions, or an object with "
            f"Stable-Baselines3's predict method, not {policy!r}."
        )
    wanted = _keywords(getattr(policy, "forward", policy))  # A torch module's own signature says nothing.
    driver.merges_infos = "infos" in wanted

    def act(observations: Any) -> Any:
        extras = {"infos": driver.infos} if driver.merges_infos else {}
        if "episode_start" in wanted:
            extras["episode_start"] = driver.as_given(driver.episode_start.copy())
        return policy(observations, **extras)

    return act


class _Predictor:
    """Calls `predict` as Stable-Baselines3's `evaluate_policy`, and sb3-contrib's for masked agents, do."""

    def __init__(self, predict: Callable[..., Any], driver: Driver) -> None:
        self._predict, self._driver, self._state = predict, driver, None
        self._masked = "action_masks" in _keywords(predict)
        if self._masked and not _has_masks(driver):
            self._masked = False
            warnings.warn(
                "The policy takes action masks, but the envs have no action_masks() method, so it may choose any "
                "action. Wrap them as in training, for example in sb3_contrib's ActionMasker.",
                stacklevel=5,
            )

    def __call__(self, observations: Any) -> Any:
        driver = self._driver
        masks = {"action_masks": np.stack(driver.call("action_masks")).reshape(driver.n, -1)} if self._masked else {}
        actions, self._state = self._predict(
            driver.as_arrays(observations),
            state=self._state,
            episode_start=driver.episode_start.copy(),
            deterministic=True,
            **masks,
        )
        return actions


def _has_masks(driver: Driver) -> bool:
    try:
        return all(driver.call("has_wrapper_attr", "action_masks"))
    except NotImplementedError:
        return False


def _keywords(function: Any) -> set[str]:
    """The parameters after the first that can be passed by name."""
    try:
        parameters = list(signature(function).parameters.values())
    except (TypeError, ValueError):  # Some compiled functions have no signature.
        return set()
    return {each.name for each in parameters[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
