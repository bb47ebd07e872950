"""What the vector adapters share: each env's own action and result, whatever the autoreset mode."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from operator import index as as_index
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from envkit.infos import NUMBERS, info_row, info_rows, own
from envkit.introspection.layers import layers
from envkit.introspection.monitors import Scoring, is_report, scoring
from envkit.multi import rows as parallel
from envkit.spaces import assemble, copied, is_array, leaves, named_leaves, numbers, pick, row, split
from envkit.vec import VecEnv, VecMonitor, VecNormalize
from envkit.vec.wrappers.base import Infos, Step, VecWrapper

_FINALS = frozenset(("final_obs", "_final_obs", "final_info", "_final_info"))


@dataclass(slots=True)
class Outcome:
    """One step, in arrays that a trainer may keep, even if the envs have `copy=False`.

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
    dones: np.ndarray
    infos: list[Infos]
    last_observations: dict[int, Any]
    reset_infos: dict[int, Infos]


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

    @cached_property
    def same_step(self) -> bool:
        return self.autoreset_mode is AutoresetMode.SAME_STEP

    @cached_property
    def returns_new_arrays(self) -> bool:
        """Whether every layer is known never to reuse an array that it has returned."""
        *wrappers, base = layers(self.env)
        return isinstance(base, VecEnv) and base.copy and all(type(w) in (VecMonitor, VecNormalize) for w in wrappers)

    @cached_property
    def scoring(self) -> list[Scoring]:
        return scoring(self.env)

    def outcome(self, step: Step) -> Outcome:
        """Take the five values of a step apart."""
        observations, rewards, terminated, truncated, infos = step
        if not self.returns_new_arrays:
            observations = copied(self.single_observation_space, observations)
            rewards, terminated, truncated = np.array(rewards), np.array(terminated), np.array(truncated)
        dones = terminated | truncated
        ended = dones.nonzero()[0].tolist()
        if not (ended and self.same_step):
            last = {i: row(self.single_observation_space, observations, i) for i in ended}
            rows = info_rows(infos, len(dones))
            return Outcome(observations, rewards, terminated, truncated, dones, rows, last, {})
        others = {} if _FINALS.issuperset(infos) else {key: infos[key] for key in infos if key not in _FINALS}
        rows = info_rows(others, len(dones))
        outcome = Outcome(observations, rewards, terminated, truncated, dones, rows, {}, {})
        for i in ended:
            outcome.last_observations[i] = self._observation(infos["final_obs"][i])
            reset_info, rows[i] = rows[i], info_row(infos.get("final_info", {}), i, NUMBERS)
            self._add_reset(outcome, i, reset_info)
            if "restarted" in reset_info and own(infos, "restarted") is not None:
                rows[i]["restarted"] = reset_info.pop("restarted")
        return outcome

    def reset_ended(self, outcome: Outcome) -> Infos:
        """Reset the envs whose episodes ended, as same-step mode would have. Returns the reset's batch of infos."""
        outcome.observations, infos = self.reset_some(outcome.dones)
        for i in outcome.last_observations:
            self._add_reset(outcome, i, info_row(infos, i, NUMBERS))
        return infos

    def reset_some(
        self, mask: np.ndarray | None = None, seeds: list[int | None] | None = None, options: Any = None
    ) -> tuple[Any, Infos]:
        """Reset the envs that `mask` marks, or all. Returns a copy of the whole batch, and the infos."""
        if mask is not None and not mask.all():
            options = {**(options or {}), "reset_mask": mask}
        observations, infos = self.reset(seed=_seed_argument(seeds), options=options)
        return copied(self.single_observation_space, observations), infos

    def batch_actions(self, actions: Any) -> Any:
        """Turn one action for each env into Gymnasium's batch, which has a column for each part of the space."""
        space, n = self.single_action_space, self.num_envs
        if is_array(space):
            return numbers(actions, (n, *(space.shape or ())), "actions")
        if not isinstance(actions, (list, tuple, np.ndarray)) or len(actions) != n:
            raise ValueError(f"actions must be a list of {n} actions, one for each env, not {actions!r:.80}.")
        columns = zip(*(split(space, action, f"actions[{i}]") for i, action in enumerate(actions)), strict=True)
        return assemble(
            space,
            (
                numbers(column, (n, *leaf.shape), name) if is_array(leaf) else column
                for (name, leaf), column in zip(named_leaves(space, "actions"), columns, strict=True)
            ),
        )

    def indices(self, chosen: int | Iterable[int] | None) -> list[int]:
        """Turn None, one index or several, as trainers spell them, into a list. Negative ones count from the end."""
        everyone = range(self.num_envs)
        if chosen is None:
            return list(everyone)
        try:
            return [everyone[as_index(i)] for i in (chosen if np.iterable(chosen) else [chosen])]  # type: ignore[arg-type]
        except (IndexError, TypeError):
            raise IndexError(f"Env indices must be integers below {self.num_envs}, not {chosen!r}.") from None

    def ask(self, question: Callable[..., Iterable[Any]], rows: list[int]) -> list[Any]:
        """Return `question(indices=...)`'s answer for each row. An env with several agents is asked only once."""
        agents = 1 if self.agents is None else len(set(self.agents))
        envs = list(dict.fromkeys(i // agents for i in rows))
        answers = dict(zip(envs, question(indices=envs), strict=True))
        return [answers[i // agents] for i in rows]

    def have(self, name: str, rows: list[int]) -> bool:
        """Whether each chosen env has the attribute, on any of its layers."""
        return hasattr(self.unwrapped, "call") and all(self.ask(partial(self.call, "has_wrapper_attr", name), rows))

    def read(self, name: str, rows: list[int]) -> list[Any]:
        """Return an attribute of each chosen env."""
        self.require(name, rows)
        return self.ask(partial(self.get_attr, name), rows)

    def write(self, name: str, value: Any, rows: list[int]) -> None:
        """Give every chosen env the same value, even if it is a list."""

        def set_all(indices: list[int]) -> list[int]:
            self.set_attr(name, [value] * len(indices), indices)
            return indices

        self.ask(set_all, rows)

    def require(self, name: str, rows: list[int]) -> None:
        """Raise the `AttributeError` that trainers catch, unless each chosen env has the attribute."""
        if not self.have(name, rows):
            raise AttributeError(f"Not every one of the envs {rows} has an attribute {name!r}.")

    def _add_reset(self, outcome: Outcome, i: int, info: Infos) -> None:
        outcome.reset_infos[i] = info
        # Vector monitors report beside the reset's info, and an Atari game can end during a reset.
        if "episode" in info and is_report(info["episode"]):
            report = self.scoring[i].report(info, outcome.infos[i])
            if report is info["episode"] or (report is not None and self.scoring[i].vector_monitor):
                del info["episode"]
                outcome.infos[i]["episode"] = report

    def _observation(self, value: Any) -> Any:
        """A copy of one env's observation, in its space's dtypes."""
        space = self.env.single_observation_space
        if type(space) is spaces.Box:
            return np.array(value, space.dtype)
        value = copied(space, value)
        parts = ((leaf, pick(value, path)) for path, leaf in leaves(space))
        return assemble(space, (part[()] if isinstance(leaf, spaces.Discrete) else part for leaf, part in parts))


def _seed_argument(seeds: list[int | None] | None) -> Any:
    """Spell the seeds as an int where that means the same, since not every vector env takes a list."""
    if not seeds or all(seed is None for seed in seeds):
        return None
    first = seeds[0]
    return int(first) if first is not None and seeds == list(range(first, first + len(seeds))) else seeds


def is_wrapped(module: str, name: str, env: Any) -> bool:
    """Whether a wrapper of `env` is of the named class. By name, so that workers need not import a trainer."""
    kinds = (kind for layer in parallel.layers(env)[:-1] for kind in type(layer).__mro__)
    return any((kind.__module__, kind.__name__) == (module, name) for kind in kinds)
