"""The kinds of policy that `evaluate` and `collect` take, and what each is given."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.checks import signature
from envkit.outcomes import Outcome, Stepper, merged_infos

if TYPE_CHECKING:
    from stable_baselines3.common.vec_env import VecEnv


class Model(Protocol):
    """An object with Stable-Baselines3's `predict`, which returns the actions and the next recurrent state."""

    def predict(self, observation: Any, state: Any = ..., episode_start: Any = ..., deterministic: bool = ...) -> Any:
        """Choose an action for each row of `observation`."""


Policy = Callable[..., Any] | Model
Envs: TypeAlias = "VectorEnv | VecEnv"


class Actor:
    """Calls a policy on the latest `observations`. `episode_start` marks the rows in which they are the first."""

    def __init__(self, policy: Any, stepper: Stepper) -> None:
        self._policy, self._stepper = policy, stepper
        predict = getattr(policy, "predict", None)
        self._predicts = callable(predict) and (
            {"state", "deterministic"} <= _keywords(predict) or not callable(policy)
        )
        if not (self._predicts or callable(policy)):
            raise TypeError(
                "policy must be a function from a batch of observations to a batch of actions, or an object with "
                f"Stable-Baselines3's predict method, not {policy!r}."
            )
        # A torch module's own signature says nothing.
        self._wanted = _keywords(predict if self._predicts else getattr(policy, "forward", policy))
        if "action_masks" in self._wanted and not stepper.have("action_masks"):
            raise ValueError(
                "The policy takes action masks, but the envs have no action_masks() method, so it could choose any "
                "action. Wrap them as in training, for example in sb3_contrib's ActionMasker."
            )
        self.observations: Any = None
        self.episode_start, self._alive = np.ones((2, stepper.n), bool)
        self._infos: Any = None
        self._state: Any = None

    def see(self, outcome: Outcome) -> None:
        """Take in a step or a reset, which may have concerned only some rows."""
        rows, infos, self.observations = outcome.moved | outcome.reset, outcome.infos, outcome.observations
        self.episode_start = np.where(rows, outcome.began, self.episode_start)
        if self._stepper.agents is not None and not isinstance(infos, list):
            alive = np.where(rows, infos["alive"], self._alive)
            self.episode_start, self._alive = self.episode_start | (alive & ~self._alive), alive  # Those that joined.
        if "infos" in self._wanted:
            self._infos = infos if rows.all() else merged_infos(self._infos, infos, rows)

    def act(self) -> Any:
        """Return the policy's actions."""
        stepper, starts, extras = self._stepper, self.episode_start.copy(), {}
        if "action_masks" in self._wanted:
            masks = stepper.action_masks()
            extras["action_masks"] = masks if self._predicts else stepper.as_given(masks)
        if self._predicts:  # As Stable-Baselines3's `evaluate_policy`, and sb3-contrib's for masked agents, call it.
            actions, self._state = self._policy.predict(
                stepper.as_arrays(self.observations),
                state=self._state,
                episode_start=starts,
                deterministic=True,
                **extras,
            )
        else:
            if "infos" in self._wanted:
                extras["infos"] = self._infos
            if "episode_start" in self._wanted:
                extras["episode_start"] = stepper.as_given(starts)
            actions = self._policy(self.observations, **extras)
        if stepper.action_space.shape is not None:
            actions = np.asarray(actions) if isinstance(actions, list) else actions
            if tuple(getattr(actions, "shape", ()))[:1] != (stepper.n,):
                raise ValueError(
                    f"The policy must return one action for each of the {stepper.n} envs, but it returned "
                    f"{actions!r:.200}. With Stable-Baselines3, pass the model, or lambda obs: model.predict(obs)[0]."
                )
        return actions


def _keywords(function: Any) -> set[str]:
    """The parameters after the first that can be passed by name."""
    try:
        parameters = list(signature(function).parameters.values())
    except (TypeError, ValueError):  # Some compiled functions have no signature.
        return set()
    return {each.name for each in parameters[1:] if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
