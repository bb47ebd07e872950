"""Resetting and stepping any vector env, with an `Outcome` for each call."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import rows_per_env, sub_envs, task_ids
from envkit.outcomes import games
from envkit.outcomes.lives import Lives
from envkit.outcomes.record import Decoder, Moves, Outcome, merged_infos
from envkit.outcomes.scoring import ENVKIT, Resumes, Scoring
from envkit.preprocessing.freezing import frozen, untrained
from envkit.spaces import assemble, copied, leaves, pick

Seeds = int | Sequence[int | None] | None
Options = dict[str, Any] | Sequence[dict[str, Any] | None] | None
# A key of a reset's options. It holds what `reset(options=[...])` takes, so that this can go with a "reset_mask".
OPTIONS_BY_ROW = "envkit_options_by_row"


class Stepper(ABC):
    """Resets and steps `envs`, and reaches the envs inside.

    Attributes:
        inside: Has envkit's `call` and `apply`, which raise NotImplementedError where they cannot reach an env.
        agents: Each row's agent, or None for single-agent envs.
        is_envkit: Whether the innermost vector env is envkit's, and `envs` has Gymnasium's interface.
        can_hold: Whether `step` leaves out the rows that its mask does not mark.
        can_reset_some: Whether `reset` takes a mask.
    """

    observation_space: Space[Any]
    action_space: Space[Any]
    inside: Any
    agents: tuple[Any, ...] | None = None
    rows_per_env = 1
    is_envkit = can_hold = can_reset_some = False

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.n: int = envs.num_envs

    @property
    @abstractmethod
    def scoring(self) -> list[Scoring]:
        """How each row is scored."""

    @property
    @abstractmethod
    def env_ids(self) -> tuple[str | None, ...]:
        """Each row's task."""

    @property
    def needs_resets(self) -> bool:
        """Whether a row that has ended must be reset before it steps again."""
        return False

    @abstractmethod
    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        """Step every env, or, if they can be held still, only those that have a row in `mask`."""

    @abstractmethod
    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome: ...

    @abstractmethod
    def frozen(self, raw_rewards: bool = True) -> AbstractContextManager[None]:
        """Stop every normaliser, around the vector env or inside it, from updating until the block ends."""

    @abstractmethod
    def untrained(self) -> bool:
        """Whether one of envkit's normalisers would scale observations by statistics that have seen nothing."""

    def reset(
        self, seeds: Seeds = None, options: Options = None, mask: np.ndarray | None = None, new_games: bool = False
    ) -> Outcome:
        """Reset every row, or those in `mask`. A list has an entry for every row.

        With `new_games`, no env takes the reset for the start of its next life.
        """
        mask = np.ones(self.n, bool) if mask is None else mask
        if not (self.can_reset_some or mask.all()):
            raise NotImplementedError(f"{type(self.envs).__name__} cannot reset only some of its envs.")
        if new_games and any(each.resumes is not Resumes.NEVER for each in self.scoring):
            chosen = np.flatnonzero(mask[:: self.rows_per_env]).tolist()
            for name, value in games.NEW_GAME.items():
                self.inside.call("set_wrapper_attr", name, value, force=False, indices=chosen)
        return self._reset(seeds, options, mask)

    def reset_ended(self, outcome: Outcome) -> None:  # noqa: B027
        """Reset the rows of a step that ended and have not begun, if that is possible, and add that to `outcome`."""

    def score_so_far(self, row: int) -> float | None:
        """The raw score of a game that is still going on, if a monitor inside its env knows it."""
        monitor = self.scoring[row].monitor
        if monitor is None or self.agents is not None:
            return None
        return float(np.sum(self.inside.call("get_wrapper_attr", monitor.score, indices=[row])[0]))

    def length_so_far(self, row: int) -> int | None:
        """The length of that game, if the monitor is envkit's."""
        if self.scoring[row].monitor is not ENVKIT or self.agents is not None:
            return None
        return int(self.inside.call("get_wrapper_attr", "episode_length", indices=[row])[0])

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
        return value

    def as_given(self, array: np.ndarray) -> Any:
        """Return an array in the form in which the envs give theirs."""
        return array


class GymnasiumStepper(Stepper):
    """Steps a `gymnasium.vector.VectorEnv`.

    Args:
        envs: In any autoreset mode.
        for_trainer: Give arrays that may be kept even if the envs reuse theirs, and leave `goes_on` empty.
    """

    def __init__(self, envs: VectorEnv, for_trainer: bool = False) -> None:
        super().__init__(envs)
        stack, base = layers(envs), envs.unwrapped
        self.decoder = Decoder(envs)
        if self.decoder.is_envpool and stack[-1].is_async:
            raise ValueError("This EnvPool returns only some of its envs at each step. Build it without batch_size.")
        if any(isinstance(layer, DictInfoToList) for layer in stack):
            raise TypeError("The infos must be in Gymnasium's own layout. Give the envs inside DictInfoToList.")
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self.inside, self.agents, self.rows_per_env = sub_envs(envs), getattr(base, "agents", None), rows_per_env(envs)
        self.is_envkit = hasattr(type(base), "latest_moves")
        self.can_hold = all(hasattr(layer, "step_masked") for layer in stack)
        # Others, such as EnvPool's, would take a reset_mask without complaint and reset every env.
        self.can_reset_some = self.is_envkit or isinstance(base, (SyncVectorEnv, AsyncVectorEnv))
        self._to_torch = next((layer for layer in stack if hasattr(layer, "to_tensors")), None)
        self._counters = [layer for layer in stack if isinstance(layer, RecordEpisodeStatistics)]
        self._reuses = not (
            self.is_envkit and stack[-1].copy and all(vars(type(each)).get("_reuses_no_array") for each in stack[:-1])
        )
        self._copies = for_trainer and self._reuses
        self._lives = None if for_trainer else Lives(self.scoring, self.inside, self.decoder.is_envpool)
        self._waiting, self._has_been_reset = np.zeros(self.n, bool), False

    @property
    def scoring(self) -> list[Scoring]:
        return self.decoder.scoring

    @property
    def needs_resets(self) -> bool:
        return self.decoder.mode is AutoresetMode.DISABLED

    @cached_property
    def env_ids(self) -> tuple[str | None, ...]:
        return task_ids(self.envs)

    def step(self, actions: Any, mask: np.ndarray | None = None) -> Outcome:
        if mask is None or not self.can_hold or mask.all():
            return self.read(self.envs.step(actions))
        whole_envs = mask.reshape(-1, self.rows_per_env).any(axis=1).repeat(self.rows_per_env)
        return self.read(self.envs.step_masked(actions, whole_envs))  # type: ignore[attr-defined]

    def read(self, step: tuple[Any, ...]) -> Outcome:
        """The outcome of the step that `envs` has just returned."""
        if self._copies:
            step = (copied(self.observation_space, step[0]), *map(np.array, step[1:4]), step[4])
        outcome = Outcome(self.decoder, step, self.decoder.step_moves(self._waiting))
        self._waiting = outcome.ended
        if self._reuses and outcome.ended_rows:
            lasts = outcome.last_observations.items()
            outcome.last_observations = {i: _copy(self.observation_space, self.as_arrays(last)) for i, last in lasts}
        if self._counters and self.decoder.mode is AutoresetMode.SAME_STEP:
            self._keep_totals(self._totals(), outcome.began)
        if self._lives is not None:
            self._lives.note(outcome)
        return outcome

    def reset_ended(self, outcome: Outcome) -> None:
        if not (outcome.ended_rows and self.can_reset_some) or outcome.began[outcome.ended_rows[0]]:
            return
        reports, _, _ = outcome.reports, outcome.last_observations, outcome.raw_rewards  # Before they are replaced.
        reset = self._reset(None, None, outcome.ended)
        outcome.observations = reset.observations
        outcome.infos = merged_infos(outcome.infos, reset.infos, outcome.ended)
        outcome.began, outcome.restarted = outcome.began | reset.began, outcome.restarted | reset.restarted
        outcome.reports, outcome.goes_on = reset.reports | reports, outcome.goes_on.difference(reset.reports)

    def frozen(self, raw_rewards: bool = True) -> AbstractContextManager[None]:
        return frozen(self.envs, raw_rewards=raw_rewards)

    def untrained(self) -> bool:
        return untrained(self.envs)

    def as_arrays(self, value: Any) -> Any:
        return value if self._to_torch is None else self._to_torch.to_arrays(value)

    def as_given(self, array: np.ndarray) -> Any:
        return array if self._to_torch is None else self._to_torch.to_tensors(array)

    def _reset(self, seeds: Seeds, options: Options, mask: np.ndarray) -> Outcome:
        if isinstance(options, Sequence) and not self.is_envkit:
            return self._reset_one_by_one(seeds, options, mask)
        options = {OPTIONS_BY_ROW: list(options)} if isinstance(options, Sequence) else options
        if not mask.all():
            options = {**(options or {}), "reset_mask": mask.copy()}
        totals = self._totals()
        observations, infos = self.envs.reset(seed=_seed_argument(seeds), options=options)
        self._keep_totals(totals, mask)
        if self._copies:
            observations = copied(self.observation_space, observations)
        self._waiting, self._has_been_reset = self._waiting & ~mask, True
        outcome = Outcome(self.decoder, (observations, infos), self.decoder.reset_moves(mask))
        if self._lives is not None:
            self._lives.note(outcome)
        return outcome

    def _reset_one_by_one(self, seeds: Seeds, options: Sequence[Any], mask: np.ndarray) -> Outcome:
        """Gymnasium's resets carry one dict of options, and take a mask only after a whole reset."""
        if not self._has_been_reset:
            self.reset()
        infos: dict[str, Any] = {}
        for index in np.flatnonzero(mask).tolist():
            one = self.reset(seeds, options[index], np.arange(self.n) == index)
            infos = merged_infos(infos, one.infos, one.reset)
        return Outcome(self.decoder, (one.observations, infos), Moves.of(one.moved, mask))

    def _totals(self) -> list[tuple[np.ndarray, ...]]:
        return [(each.episode_returns, each.episode_lengths, each.prev_dones) for each in self._counters]

    def _keep_totals(self, totals: list[tuple[np.ndarray, ...]], began: np.ndarray) -> None:
        """Make each `RecordEpisodeStatistics` count afresh in the rows that began, and only there.

        It forgets every row's totals at a partial reset, and before Gymnasium 1.4 it drops the step after a same-step
        autoreset.
        """
        for each, arrays in zip(self._counters, totals, strict=True):
            kept = (np.where(began, array.dtype.type(0), array) for array in arrays)
            each.episode_returns, each.episode_lengths, each.prev_dones = kept


def _copy(space: Space[Any], observation: Any) -> Any:
    """A copy of one env's observation, in its space's dtypes."""
    observation = copied(space, observation)
    parts = ((leaf, pick(observation, path)) for path, leaf in leaves(space))
    return assemble(space, (part[()] if isinstance(leaf, spaces.Discrete) else part for leaf, part in parts))


def _seed_argument(seeds: Any) -> Any:
    """Spell a list of seeds as an int or None where that means the same, since not every vector env takes a list."""
    if not isinstance(seeds, Sequence):
        return seeds
    if all(seed is None for seed in seeds):
        return None
    first = seeds[0]
    return int(first) if first is not None and list(seeds) == list(range(first, first + len(seeds))) else list(seeds)
