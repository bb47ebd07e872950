"""One way to step the vector envs of envkit, Gymnasium, ALE and EnvPool. `sb3_driver` adds Stable-Baselines3's."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, NormalizeReward

from envkit.infos import info_row
from envkit.introspection import games
from envkit.introspection.freezing import frozen
from envkit.introspection.layers import layers
from envkit.introspection.monitors import Info, Resumes, Scoring, is_vector_monitor, lives_in, scoring
from envkit.introspection.sub_envs import Indices, rows_per_env, sub_envs, task_ids
from envkit.spaces import copied, detached, row
from envkit.vec.wrappers.base import VecWrapper
from envkit.vec.wrappers.to_torch import VecToTorch


class Ending(NamedTuple):
    """How one env's episode ended.

    Attributes:
        observation: The last one.
        info: The last one.
        report: A monitor's, if this was the end of a game.
        failed: The env crashed and was restarted, so this is no real ending.
        goes_on: Whether only a life has ended, if the vector env says so itself.
    """

    observation: Any
    info: dict[str, Any]
    report: Info | None
    failed: bool = False
    goes_on: bool | None = None


@dataclass
class Step:
    """What one step of a vector env did, whatever its autoreset mode.

    Attributes:
        observations: The batch that the policy sees next.
        rewards: As the agent gets them.
        unscaled_rewards: As they were before a vector wrapper normalised them.
        moved: False for an env that was held still or that spent this step on its reset.
        acted: The rows that moved and whose agent was present.
        endings: For each env whose episode ended.
        lives_before: Each env's `info["lives"]` before this step. Infinite if it has given none.
        late_reports: For each env that spent this step on a reset inside which its game ended.
        restarted: The envs that were rebuilt outside a step of theirs, which loses a game that was between lives.
    """

    observations: Any
    rewards: np.ndarray
    unscaled_rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    moved: np.ndarray
    acted: np.ndarray
    endings: dict[int, Ending]
    lives_before: np.ndarray
    late_reports: dict[int, Info] = field(default_factory=dict)
    restarted: set[int] = field(default_factory=set)


class Driver(ABC):
    """Steps `envs` and reaches the envs inside.

    Attributes:
        scoring: How each row is scored.
        agents: Each row's agent, or None for single-agent envs.
        episode_start: For each row, whether the latest observation is an episode's first.
        infos: Those of the latest step or reset. With `merges_infos`, those that came with each row's observation.
        watch: If set, it is called whenever env 0 has stepped and has not been reset since.
    """

    observation_space: spaces.Space
    action_space: spaces.Space
    scoring: list[Scoring]
    infos: Any
    agents: tuple[Any, ...] | None = None
    merges_infos = False
    watch: Callable[[], None] | None = None

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.n: int = envs.num_envs
        self.episode_start = np.ones(self.n, bool)
        self._lives = np.full(self.n, np.inf)

    @abstractmethod
    def reset(self, seed: int | None) -> Any:
        """Reset every env and return the observations."""

    @abstractmethod
    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        """Step the `wanted` envs. The others are held still if the vector env can do that."""

    @abstractmethod
    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> Sequence[Any]:
        """Call a method of the chosen envs. Raise NotImplementedError if there are no separate envs inside."""

    @abstractmethod
    def apply(self, fn: Callable[[Any], Any], indices: list[int] | None) -> Sequence[Any]:
        """Return `fn(env)` for the chosen envs, or raise NotImplementedError."""

    @abstractmethod
    def info(self, index: int) -> dict[str, Any]:
        """Return one row of `infos`."""

    @abstractmethod
    def env_ids(self) -> tuple[str | None, ...]:
        """Return each row's task."""

    @abstractmethod
    def frozen(self) -> AbstractContextManager[None]:
        """Stop every normaliser, around the vector env or inside it, from updating until the block ends."""

    def as_arrays(self, value: Any) -> Any:
        """Return a value that the envs gave, with NumPy's arrays for any tensors."""
        return value

    def as_given(self, array: np.ndarray) -> Any:
        """Return an array in the form in which the envs give theirs."""
        return array

    def start_games(self, seed: int | None) -> Any:
        """Reset every env to a new game, even one whose wrappers would take the reset for the next life."""
        if any(each.resumes is not Resumes.NEVER for each in self.scoring):
            for name, value in games.NEW_GAME.items():
                self.call("set_wrapper_attr", name, value, force=False)
        self.episode_start = np.ones(self.n, bool)
        return self.reset(seed)


class GymnasiumDriver(Driver):
    """Drives a `gymnasium.vector.VectorEnv` in any autoreset mode."""

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs)
        stack, self._base = layers(envs), envs.unwrapped
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self._mode = VecWrapper(envs).autoreset_mode
        self._can_hold = all(hasattr(layer, "step_masked") for layer in stack)
        self._resetting = np.zeros(self.n, bool)
        self._envpool = hasattr(self._base, "all_env_ids")
        if self._envpool and stack[-1].is_async:
            raise ValueError("This EnvPool returns only some of its envs at each step. Build it without batch_size.")
        if any(isinstance(layer, DictInfoToList) for layer in stack):
            raise TypeError("The infos must be in Gymnasium's own layout. Give the envs inside DictInfoToList.")
        self._to_torch = next((layer for layer in stack if isinstance(layer, VecToTorch)), None)
        self.scoring, self._rows_per_env = raw_scoring(envs), rows_per_env(envs)
        self.agents = getattr(self._base, "agents", None)
        self._alive = None if self.agents is None else np.ones(self.n, bool)

    def reset(self, seed: int | None) -> Any:
        self._resetting[:] = False
        observations, self.infos = self.envs.reset(seed=seed)
        self._note(self.infos, np.ones(self.n, bool))
        return observations

    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        stepped = np.ones(self.n, bool)
        if self._can_hold and not wanted.all():
            stepped = wanted.reshape(-1, self._rows_per_env).any(axis=1).repeat(self._rows_per_env)
            observations, *results, infos = self.envs.step_masked(actions, stepped)
        else:
            observations, *results, infos = self.envs.step(actions)
        rewards = np.array(detached(results[0]), float)
        terminated, truncated = (np.array(detached(flags), bool) for flags in results[1:])
        unscaled = infos["reward"] if self._envpool and "reward" in infos else unscaled_rewards(self.envs, rewards)
        ended, moved, alive = terminated | truncated, wanted & ~self._resetting, self._alive
        acted = moved if alive is None else moved & alive
        step = Step(
            observations, rewards, np.array(unscaled, float), terminated, truncated, moved, acted, {}, self._lives
        )
        failed = self._note_restarts(step)
        step.endings = {i: self._ending(observations, infos, i, i in failed) for i in np.flatnonzero(ended).tolist()}
        for index in np.flatnonzero(wanted & self._resetting).tolist():
            if (report := self.scoring[index].report(info_row(infos, index), None)) is not None:
                step.late_reports[index] = report
        if self.watch and moved[0] and 0 not in failed and not (ended[0] and self._mode is AutoresetMode.SAME_STEP):
            self.watch()
        self._take(infos, stepped)
        self.episode_start = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            self.episode_start, self._resetting = self._resetting & ~ended, ended
        elif self._mode is AutoresetMode.DISABLED and step.endings:
            self._reset_ended(step, ended)
        if alive is not None and self._alive is not None:
            self.episode_start = self.episode_start | (self._alive & ~alive)  # An agent that has just joined.
        return step

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> Sequence[Any]:
        return sub_envs(self.envs).call(name, *args, indices=indices, **kwargs)

    def apply(self, fn: Callable[[Any], Any], indices: list[int] | None) -> Sequence[Any]:
        return sub_envs(self.envs).apply(fn, indices)

    def info(self, index: int) -> dict[str, Any]:
        return info_row(self.infos, index)

    def env_ids(self) -> tuple[str | None, ...]:
        return task_ids(self.envs)

    def frozen(self) -> AbstractContextManager[None]:
        return frozen(self.envs, raw_rewards=True)

    def as_arrays(self, value: Any) -> Any:
        return value if self._to_torch is None else self._to_torch.to_arrays(value)

    def as_given(self, array: np.ndarray) -> Any:
        return array if self._to_torch is None else self._to_torch.to_tensors(array)

    def _ending(self, observations: Any, infos: dict[str, Any], index: int, failed: bool) -> Ending:
        last = info = info_row(infos, index)
        if self._mode is AutoresetMode.SAME_STEP:
            observation = copied(self.observation_space, self.as_arrays(info.pop("final_obs")))
            last = info.get("final_info", {} if "_final_obs" in infos else info)  # ALE gives no last info.
        else:
            observation = row(self.observation_space, observations, index)
        goes_on = None
        if self._envpool and "terminated" in info:  # Its flag for the real end of an Atari game.
            goes_on = bool(info.get("lives", 0) > 0 and not info["terminated"])
        return Ending(observation, last, self.scoring[index].report(info, last), failed, goes_on)

    def _reset_ended(self, step: Step, ended: np.ndarray) -> None:
        step.observations, infos = self.envs.reset(options={"reset_mask": ended})
        self._note_restarts(step)
        self._take(infos, ended)
        for index, ending in step.endings.items():
            if ending.report is None:
                step.endings[index] = ending._replace(report=self.scoring[index].report(info_row(infos, index), None))

    def _note_restarts(self, step: Step) -> list[int]:
        """Add the envs that were restarted outside a step of theirs to `step`, and return those that failed in one."""
        restarts = getattr(self._base, "restarts", None)
        if restarts is None:
            return []
        failed = restarts.placeholder & ~self._resetting
        step.restarted.update(np.flatnonzero(restarts.restarted & ~failed).tolist())
        return np.flatnonzero(failed).tolist()

    def _take(self, infos: dict[str, Any], rows: np.ndarray) -> None:
        """Take in the infos of a step or a reset that concerned `rows`."""
        self.infos = _merged(self.infos, infos, rows) if self.merges_infos and not rows.all() else infos
        self._note(infos, rows)

    def _note(self, infos: dict[str, Any], rows: np.ndarray) -> None:
        self._lives = lives_in(infos, self._lives)
        if self._alive is not None:
            self._alive = np.where(rows, infos.get("alive", False), self._alive)


def raw_scoring(envs: VectorEnv) -> list[Scoring]:
    """Return `scoring(envs)`, without a vector monitor that sums normalised rewards."""
    stack = layers(envs)
    monitors = [depth for depth, layer in enumerate(stack) if is_vector_monitor(layer)]
    inside = stack[monitors[-1] :] if monitors else []
    if any(hasattr(layer, "raw_rewards") or isinstance(layer, NormalizeReward) for layer in inside):
        return [each._replace(vector_monitor=False) for each in scoring(envs)]
    return scoring(envs)


def unscaled_rewards(envs: VectorEnv, rewards: np.ndarray) -> np.ndarray:
    """Undo what the normalisers around `envs` did to the last step's `rewards`."""
    if isinstance(envs, VecToTorch) and envs.exact_rewards is not None:
        rewards = envs.exact_rewards
    for layer in layers(envs):
        if hasattr(layer, "raw_rewards"):
            rewards = layer.raw_rewards
        elif isinstance(layer, NormalizeReward):
            rewards = rewards * np.sqrt(layer.return_rms.var + layer.epsilon)
    return rewards


def _merged(old: Any, new: Any, rows: np.ndarray) -> Any:
    """Return batched infos, or one column of them, with `rows` from `new` and the others from `old`."""
    if isinstance(old, Mapping | None) and isinstance(new, Mapping | None):
        old, new = old or {}, new or {}
        return {key: _merged(old.get(key), new.get(key), rows) for key in {**old, **new}}
    if not (isinstance(old, np.ndarray | None) and isinstance(new, np.ndarray | None)):
        return old if new is None else new
    if old is None or new is None:
        known: Any = new if old is None else old
        blank = np.full_like(known, None if known.dtype == object else 0)
        old, new = (blank, known) if old is None else (known, blank)
    if old.shape == new.shape:
        return np.where(rows.reshape(-1, *[1] * (new.ndim - 1)), new, old)
    merged = np.empty(len(rows), object)
    for index, fresh in enumerate(rows.tolist()):
        merged[index] = (new if fresh else old)[index]
    return merged
