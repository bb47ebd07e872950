"""What the vector adapters share: each env's own result of a step, whatever the autoreset mode."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envkit.infos import info_rows
from envkit.introspection.layers import layers
from envkit.spaces import copied, row
from envkit.vec.wrappers.base import Step, VecWrapper

# Same-step infos keep these at the top level, beside the reset's info, though they tell of the episode that ended.
_ABOUT_THE_ENDING = ("episode", "restarted")


@dataclass
class Outcome:
    """One step, in arrays of its own, so that a trainer may keep them even if the envs have `copy=False`.

    Attributes:
        observations: The batch. The rows of the envs in `reset_infos` already belong to new episodes.
        infos: Each env's info from the step itself, never from a reset.
        last_observations: By index, for the envs whose episodes ended.
        reset_infos: By index, for those of them that have been reset since.
    """

    observations: Any
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]]
    last_observations: dict[int, Any]
    reset_infos: dict[int, dict[str, Any]]


class Source(VecWrapper):
    """The vector env under the adapter called `adapter`."""

    def __init__(self, envs: VectorEnv, adapter: str) -> None:
        if not isinstance(envs, VectorEnv):
            raise TypeError(
                f"{adapter} takes a gymnasium.vector.VectorEnv, not {type(envs).__name__}. "
                "Build one with envkit.make_vec."
            )
        super().__init__(envs)
        base = envs.unwrapped
        # Others, such as EnvPool's, would take a reset_mask without complaint and reset every env.
        resets_some = isinstance(base, (SyncVectorEnv, AsyncVectorEnv)) or hasattr(base, "step_masked")
        if self.autoreset_mode is not AutoresetMode.SAME_STEP and not resets_some:
            raise ValueError(
                f"{adapter} cannot use {type(base).__name__} in {self.autoreset_mode.name} autoreset mode: the trainer "
                "would store resets as transitions. Build it in same-step mode, or use envkit.make_vec."
            )

    def outcome(self, step: Step) -> Outcome:
        """Take the five values of a step apart."""
        observations, rewards, terminated, truncated, infos = step
        space = self.single_observation_space
        outcome = Outcome(
            copied(space, observations),
            np.array(rewards),
            np.array(terminated),
            np.array(truncated),
            info_rows(infos, self.num_envs),
            {},
            {},
        )
        for i in np.flatnonzero(outcome.terminated | outcome.truncated).tolist():
            if self.autoreset_mode is AutoresetMode.SAME_STEP:
                info = outcome.reset_infos[i] = outcome.infos[i]
                outcome.last_observations[i] = copied(space, info.pop("final_obs"))
                outcome.infos[i] = info.pop("final_info", {})
                outcome.infos[i].update({key: info.pop(key) for key in _ABOUT_THE_ENDING if key in info})
            else:
                outcome.last_observations[i] = row(space, observations, i)
        return outcome

    def outcome_after_resets(self, step: Step) -> Outcome:
        """As `outcome`, and reset the envs whose episodes ended if they have not done so themselves."""
        outcome = self.outcome(step)
        if len(outcome.reset_infos) < len(outcome.last_observations):
            outcome.observations, infos = self.reset_some(outcome.terminated | outcome.truncated)
            outcome.reset_infos = {i: infos[i] for i in outcome.last_observations}
        return outcome

    def reset_some(
        self, mask: np.ndarray | None = None, seeds: list[int | None] | None = None, options: Any = None
    ) -> tuple[Any, list[dict[str, Any]]]:
        """Reset the envs that `mask` marks, or all, and return a copy of the whole batch and each env's info."""
        if mask is not None and not mask.all():
            options = {**(options or {}), "reset_mask": mask}
        observations, infos = self.reset(seed=_seed_argument(seeds), options=options)
        return copied(self.single_observation_space, observations), info_rows(infos, self.num_envs)

    def indices(self, chosen: Any) -> list[int]:
        """Turn None, one index or several, as trainers spell them, into a list. Negative ones count from the end."""
        everyone = range(self.num_envs)
        try:
            return list(everyone) if chosen is None else [everyone[i] for i in np.atleast_1d(chosen)]
        except (IndexError, TypeError):
            raise IndexError(f"Env indices must be integers below {self.num_envs}, not {chosen!r}.") from None


def _seed_argument(seeds: list[int | None] | None) -> Any:
    """Spell the seeds as an int where that means the same, since not every vector env takes a list."""
    if not seeds or all(seed is None for seed in seeds):
        return None
    first = seeds[0]
    return int(first) if first is not None and seeds == list(range(first, first + len(seeds))) else seeds


def is_wrapped(module: str, name: str, env: Any) -> bool:
    """Whether a wrapper of `env` is of the named class. By name, so that workers need not import a trainer."""
    kinds = (kind for layer in layers(env)[:-1] for kind in type(layer).__mro__)
    return any((kind.__module__, kind.__name__) == (module, name) for kind in kinds)
