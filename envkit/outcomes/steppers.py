"""Resetting and stepping any vector env, with an `Outcome` for each call."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import rows_per_env, task_ids
from envkit.outcomes import games
from envkit.outcomes.record import Decoder, Outcome, merged_infos
from envkit.outcomes.scoring import ENVKIT, MONITORS, scoring
from envkit.spaces import assemble, copied, leaves, pick

Seeds = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None
# A key of a reset's options. It holds what `reset(options=[...])` takes, so that this can go with a "reset_mask".
OPTIONS_BY_ROW = "envkit_options_by_row"


class Stepper(Decoder):
    """Resets and steps `envs`, a Gymnasium vector env in any autoreset mode, and reaches the envs inside.

    Attributes:
        agents: Each row's agent, or None for single-agent envs.
        is_envkit: Whether the innermost vector env is envkit's, and `envs` has Gymnasium's interface.
        can_hold: Whether `step` leaves out the rows that its mask does not mark.
        can_reset_some: Whether `reset` takes a mask.
        reuses_arrays: Whether the envs may write over what they have returned.
    """

    _for_trainer = False  # Give arrays that may be kept even if the envs reuse theirs.

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        stack, base = layers(envs), envs.unwrapped
        if self.is_envpool and base.is_async:
            raise ValueError("This EnvPool returns only some of its envs at each step. Build it without batch_size.")
        if any(isinstance(layer, DictInfoToList) for layer in stack):
            raise TypeError("The infos must be in Gymnasium's own layout. Give the envs inside DictInfoToList.")
        self.rows_per_env, self.scoring = rows_per_env(envs), scoring(envs)  # Asked now, while every env is sound.
        self.agents: tuple[Any, ...] | None = getattr(stack[-1], "agents", None)
        self.is_envkit = hasattr(type(base), "latest_moves")
        self.can_hold = all(hasattr(layer, "step_masked") for layer in stack)
        # Others, such as EnvPool's, would take a reset_mask without complaint and reset every env.
        self.can_reset_some = self.is_envkit or isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        self._to_torch = next((layer for layer in stack if hasattr(layer, "to_tensors")), None)
        self._counters = [layer for layer in stack if isinstance(layer, RecordEpisodeStatistics)]
        fresh = self.is_envkit and base.copy and all(vars(type(each)).get("_reuses_no_array") for each in stack[:-1])
        self.reuses_arrays, self._copies = not fresh, self._for_trainer and not fresh
        self._waiting, self._has_been_reset = np.zeros(self.n, bool), False

    @cached_property
    def env_ids(self) -> tuple[str | None, ...]:
        """Each row's task."""
        return task_ids(self.envs)

    @property
    def needs_resets(self) -> bool:
        """Whether a row that has ended must be reset before it steps again."""
        return self.mode is AutoresetMode.DISABLED

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        """Step every env, or, if they can be held still, only those that have a row in `mask`."""
        if mask is None or not self.can_hold or mask.all():
            return self.read(self.envs.step(actions))
        whole_envs = mask.reshape(-1, self.rows_per_env).any(axis=1).repeat(self.rows_per_env)
        return self.read(self.envs.step_masked(actions, whole_envs))

    def read(self, step: tuple[Any, ...]) -> Outcome:
        """The outcome of the step that `envs` has just returned."""
        if self._copies:
            step = (copied(self.observation_space, step[0]), *map(np.array, step[1:4]), step[4])
        outcome = Outcome(self, step, self.moves(self._waiting))
        self._waiting = outcome.ended
        if self.reuses_arrays and outcome.ended_rows:
            lasts = outcome.last_observations.items()
            outcome.last_observations = {i: _copy(self.observation_space, self.as_arrays(last)) for i, last in lasts}
        if self._counters and self.mode is AutoresetMode.SAME_STEP:
            self._count_afresh(outcome.began, [vars(each) for each in self._counters])
        return outcome

    def reset(
        self, seeds: Seeds = None, options: Options = None, mask: np.ndarray | None = None, new_games: bool = False
    ) -> Outcome:
        """Reset every row, or those in `mask`. A list has an entry for every row.

        With `new_games`, no env takes the reset for the start of its next life.
        """
        mask = np.ones(self.n, bool) if mask is None else mask
        if not (self.can_reset_some or mask.all()):
            raise NotImplementedError(f"{type(self.envs).__name__} cannot reset only some of its envs.")
        if new_games and any(each.resumes for each in self.scoring):
            chosen = np.flatnonzero(mask[:: self.rows_per_env]).tolist()
            for name, value in games.NEW_GAME.items():
                self.inside.call("set_wrapper_attr", name, value, force=False, indices=chosen)
        return self._reset(seeds, options, mask)

    def so_far(self, row: int) -> tuple[float | None, int | None]:
        """The raw score and the length of a game that is going on, as far as a monitor inside its env knows them."""
        monitor = self.scoring[row].monitor
        if monitor is None or self.agents is not None:
            return None, None
        length = self.inside.get_attr("episode_length", [row])[0] if monitor == ENVKIT else None
        return float(np.sum(self.inside.get_attr(MONITORS[monitor], [row])[0])), length

    def have(self, name: str, indices: list[int] | None = None) -> bool:
        """Whether each of these envs, or of all, has the attribute on one of its layers."""
        try:
            return all(self.inside.call("has_wrapper_attr", name, indices=indices))
        except NotImplementedError:
            return False

    def action_masks(self) -> np.ndarray:
        """What the envs' `action_masks()` give, with a row for each row.

        An env with several agents may give a mask for each, in a dict or in rows, or one mask for them all.
        """
        found = self.inside.call("action_masks")
        if self.agents is None:
            return np.stack(found).reshape(self.n, -1)
        agents, space = self.agents[: self.rows_per_env], self.action_space
        anything = np.ones(spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1), bool)
        rows = []
        for masks in found:
            masks = [masks.get(agent, anything) for agent in agents] if isinstance(masks, Mapping) else masks
            if np.size(masks) not in (len(anything), len(agents) * len(anything)):
                raise ValueError(
                    f"action_masks() must give {len(anything)} flags for each of the {len(agents)} agents, in rows or "
                    f"in a dict, but it gave the shape {np.shape(masks)}."
                )
            rows.append(np.broadcast_to(np.reshape(masks, (-1, len(anything))), (len(agents), len(anything))))
        return np.concatenate(rows)

    def as_arrays(self, value: Any) -> Any:
        """Return a value that the envs gave, with NumPy's arrays for any tensors."""
        return value if self._to_torch is None else self._to_torch.to_arrays(value)

    def as_given(self, array: np.ndarray) -> Any:
        """Return an array in the form in which the envs give theirs."""
        return array if self._to_torch is None else self._to_torch.to_tensors(array)

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        if isinstance(options, Sequence) and not self.is_envkit:
            return self._reset_one_by_one(seeds, options, mask)
        options = {OPTIONS_BY_ROW: list(options)} if isinstance(options, Sequence) else options
        if not mask.all():
            options = {**(options or {}), "reset_mask": mask.copy()}
        totals = [dict(vars(each)) for each in self._counters]
        observations, infos = self.envs.reset(seed=_seed_argument(seeds), options=options)
        self._count_afresh(mask, totals)
        if self._copies:
            observations = copied(self.observation_space, observations)
        self._waiting, self._has_been_reset = self._waiting & ~mask, True
        return Outcome(self, (observations, infos), self.moves(self._waiting, mask))

    def _reset_one_by_one(self, seeds: Seeds, options: Sequence[Any], mask: np.ndarray) -> Outcome:
        """Gymnasium's resets carry one dict of options, and take a mask only after a whole reset."""
        if not self._has_been_reset:
            self.reset()
        infos: dict[str, Any] = {}
        for index in np.flatnonzero(mask).tolist():
            one = self.reset(seeds, options[index], np.arange(self.n) == index)
            infos = merged_infos(infos, one.infos, one.reset)
        return Outcome(self, (one.observations, infos), self.moves(self._waiting, mask))

    def _count_afresh(self, began: np.ndarray, totals: list[dict[str, Any]]) -> None:
        """Make each `RecordEpisodeStatistics` count afresh in the rows that began, and from its `totals` elsewhere.

        It forgets every row's totals at a partial reset, and before Gymnasium 1.4 it drops the step after a same-step
        autoreset.
        """
        for counter, own in zip(self._counters, totals, strict=True):
            for name in ("episode_returns", "episode_lengths", "prev_dones"):
                setattr(counter, name, np.where(began, own[name].dtype.type(0), own[name]))


def _copy(space: Space[Any], observation: Any) -> Any:
    """A copy of one env's observation, in its space's dtypes."""
    parts = ((leaf, copied(leaf, pick(observation, path))) for path, leaf in leaves(space))
    return assemble(space, (part[()] if isinstance(leaf, spaces.Discrete) else part for leaf, part in parts))


def _seed_argument(seeds: Any) -> Any:
    """Spell a list of seeds as an int or None where that means the same, since not every vector env takes a list."""
    if not isinstance(seeds, Sequence):
        return seeds
    if all(seed is None for seed in seeds):
        return None
    first = seeds[0]
    return int(first) if first is not None and list(seeds) == list(range(first, first + len(seeds))) else list(seeds)
