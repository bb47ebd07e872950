"""One way to step the vector envs of envkit, Gymnasium, ALE, EnvPool and Stable-Baselines3."""

from __future__ import annotations

import sys
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import DictInfoToList, NormalizeReward, RecordEpisodeStatistics

from envkit.infos import info_row
from envkit.introspection.freezing import frozen
from envkit.introspection.layers import layers
from envkit.introspection.monitors import MONITORS, MonitorKind
from envkit.spaces import copied, row
from envkit.vec.wrappers.base import VecWrapper
from envkit.vec.wrappers.monitor import VecMonitor

_SB3 = "stable_baselines3.common.vec_env"


@dataclass
class Step:
    """What one step of a vector env did, whatever its autoreset mode.

    Attributes:
        observations: The batch that the policy sees next.
        rewards: As the agent gets them.
        unscaled_rewards: As they were before a vector wrapper normalised them.
        moved: False for an env that was held still or that spent this step on its reset.
        endings: For each env whose episode ended, its last observation and last info.
        lives_before: Each env's `info["lives"]` before this step. Infinite if it has given none.
        reset_infos: The info of each env that spent this step on its reset.
    """

    observations: Any
    rewards: np.ndarray
    unscaled_rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    moved: np.ndarray
    endings: dict[int, tuple[Any, dict[str, Any]]]
    lives_before: np.ndarray
    reset_infos: dict[int, dict[str, Any]] = field(default_factory=dict)


class Driver(ABC):
    """Steps `envs` and reaches the envs inside."""

    observation_space: spaces.Space
    action_space: spaces.Space

    def __init__(self, envs: Any) -> None:
        self.envs = envs
        self.n: int = envs.num_envs
        self._lives = np.full(self.n, np.inf)

    @abstractmethod
    def reset(self, seed: int | None) -> Any:
        """Reset every env and return the observations."""

    @abstractmethod
    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        """Step the `wanted` envs. The others are held still if the vector env can do that."""

    @abstractmethod
    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any] | None:
        """Call a method of every env. None means that this vector env has no Python envs inside."""

    @abstractmethod
    def frozen(self) -> AbstractContextManager[None]:
        """Stop every normaliser, around the vector env or inside it, from updating until the block ends."""

    def start_games(self, seed: int | None) -> Any:
        """Reset every env to a new game, even one whose wrappers would take the reset for the next life."""
        # The flags of envkit's EpisodicLife, and of the one in Stable-Baselines3 and CleanRL.
        for name, value in [("between_lives", False), ("was_real_done", True)]:
            if self.has(name).any():
                self.call("set_wrapper_attr", name, value, force=False)
        return self.reset(seed)

    def monitor(self) -> MonitorKind | None:
        """The kind of monitor that every env has inside, if there is one."""
        return next((kind for kind in MONITORS if self.has(kind.mark).all()), None)

    def has(self, name: str) -> np.ndarray:
        """For each env, whether some layer of its wrapper stack has the attribute."""
        return np.array(self.call("has_wrapper_attr", name) or [False] * self.n, bool)


class GymnasiumDriver(Driver):
    """Drives a `gymnasium.vector.VectorEnv` in any autoreset mode."""

    def __init__(self, envs: VectorEnv) -> None:
        super().__init__(envs)
        self._layers = layers(envs)
        self.observation_space, self.action_space = envs.single_observation_space, envs.single_action_space
        self._mode = VecWrapper(envs).autoreset_mode
        self._can_hold = all(hasattr(layer, "step_masked") for layer in self._layers)
        self._resetting = np.zeros(self.n, bool)
        self._envpool = hasattr(self._layers[-1], "all_env_ids")
        if self._envpool and self._layers[-1].is_async:
            raise ValueError("This EnvPool returns only some of its envs at each step. Build it without batch_size.")
        if any(isinstance(layer, DictInfoToList) for layer in self._layers):
            raise TypeError("The infos must be in Gymnasium's own layout. Give the envs inside DictInfoToList.")
        self._monitored = self.monitor() is not None
        self._ignores_outer_reports = self._outer_reports_mislead()

    def reset(self, seed: int | None) -> Any:
        self._resetting[:] = False
        observations, infos = self.envs.reset(seed=seed)
        self._note_lives(infos)
        return observations

    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        hold = self._can_hold and not wanted.all()
        result = self.envs.step_masked(actions, wanted) if hold else self.envs.step(actions)
        observations, rewards, terminated, truncated, infos = result
        rewards, terminated, truncated = np.array(rewards, float), np.array(terminated, bool), np.array(truncated, bool)
        unscaled = infos["reward"] if self._envpool and "reward" in infos else _unscaled(self.envs, rewards)
        unscaled = np.array(unscaled, float)
        ended = terminated | truncated
        endings = {int(i): self._ending(observations, infos, int(i)) for i in np.flatnonzero(ended)}
        lives_before = self._lives
        self._note_lives(infos)
        moved = wanted & ~self._resetting
        reset_infos = {i: info_row(infos, i) for i in np.flatnonzero(wanted & self._resetting).tolist()}
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif self._mode is AutoresetMode.DISABLED and endings:
            observations, infos = self.envs.reset(options={"reset_mask": ended})
            self._note_lives(infos)
            endings = {i: (last, {**info_row(infos, i), **info}) for i, (last, info) in endings.items()}
        return Step(observations, rewards, unscaled, terminated, truncated, moved, endings, lives_before, reset_infos)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any] | None:
        base = self._layers[-1]
        return list(base.call(name, *args, **kwargs)) if hasattr(base, "call") else None

    def _ending(self, observations: Any, infos: dict[str, Any], index: int) -> tuple[Any, dict[str, Any]]:
        info = info_row(infos, index)
        if self._ignores_outer_reports:
            info.pop("episode", None)
            if not self._monitored:  # VecMonitor reports in both places.
                info.get("final_info", {}).pop("episode", None)
        if self._mode is not AutoresetMode.SAME_STEP:
            return row(self.observation_space, observations, index), info
        # Vector wrappers report at the top level, the envs themselves under final_info.
        return copied(self.observation_space, info.pop("final_obs")), {**info, **info.get("final_info", {})}

    def _note_lives(self, infos: dict[str, Any]) -> None:
        lives = infos.get("lives")
        if isinstance(lives, np.ndarray) and lives.shape == (self.n,) and lives.dtype.kind in "iuf":
            self._lives = np.where(infos.get("_lives", True), lives, self._lives)

    def _outer_reports_mislead(self) -> bool:
        """Whether a monitor around the vector env reports single lives, or rewards that were shaped or normalised."""
        outer = [i for i, layer in enumerate(self._layers) if isinstance(layer, VecMonitor | RecordEpisodeStatistics)]
        if not outer:
            return False
        if self._monitored:  # VecMonitor passes their reports on.
            counts = [layer for layer in self._layers if isinstance(layer, RecordEpisodeStatistics)]
            return any(layer._stats_key == "episode" for layer in counts)
        inside = self._layers[outer[-1] :]
        return any(hasattr(layer, "raw_rewards") or isinstance(layer, NormalizeReward) for layer in inside)

    def frozen(self) -> AbstractContextManager[None]:
        return frozen(self.envs, raw_rewards=True)


class SB3Driver(Driver):
    """Drives a Stable-Baselines3 `VecEnv`."""

    def __init__(self, envs: Any) -> None:
        super().__init__(envs)
        self._normalisers = []
        overwrites_reports = self._ignores_reports = False
        while "venv" in vars(envs):  # vars, because these wrappers forward every attribute.
            if hasattr(type(envs), "get_original_reward"):
                self._normalisers.append(envs)
                self._ignores_reports = overwrites_reports  # They would be sums of normalised rewards.
            overwrites_reports |= isinstance(envs, sys.modules[_SB3].VecMonitor)
            envs = envs.venv
        self._base, envs = envs, self.envs
        self._adapted = getattr(self._base, "vector_env", None)  # What to_sb3 was given.
        self.observation_space, self.action_space = envs.observation_space, envs.action_space
        if overwrites_reports and self.monitor() is not None:
            warnings.warn(
                "Stable-Baselines3's VecMonitor overwrites the reports of the envs' own monitors, so the scores may be "
                "per life, clipped or shaped. Give the envs inside it.",
                stacklevel=4,
            )

    def reset(self, seed: int | None) -> Any:
        if seed is not None:
            self.envs.seed(seed)
        observations = self.envs.reset()
        self._lives = _lives_in(self._base.reset_infos)
        return observations

    def step(self, actions: Any, wanted: np.ndarray) -> Step:
        observations, rewards, ended, infos = self.envs.step(actions)
        rewards = np.array(rewards, float)
        unscaled = self._normalisers[-1].get_original_reward() if self._normalisers else rewards
        unscaled = np.array(unscaled if self._adapted is None else _unscaled(self._adapted, unscaled), float)
        truncated = ended & np.array([info.get("TimeLimit.truncated", False) for info in infos], bool)
        endings = {
            int(i): (copied(self.observation_space, infos[i]["terminal_observation"]), infos[i])
            for i in np.flatnonzero(ended)
        }
        if self._ignores_reports:
            for _, info in endings.values():
                info.pop("episode", None)
        lives_before, self._lives = self._lives, np.where(ended, _lives_in(self._base.reset_infos), _lives_in(infos))
        terminated = ended & ~truncated
        return Step(observations, rewards, unscaled, terminated, truncated, wanted.copy(), endings, lives_before)

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any] | None:
        if self._adapted is not None and not hasattr(self._adapted.unwrapped, "call"):
            return None
        return list(self.envs.env_method(name, *args, **kwargs))

    @contextmanager
    def frozen(self) -> Iterator[None]:
        with ExitStack() as stack:
            for normaliser in self._normalisers:
                stack.callback(setattr, normaliser, "training", normaliser.training)
                normaliser.training = False
            within_reach = getattr(self._base, "envs", []) if self._adapted is None else [self._adapted]
            for env in within_reach:
                stack.enter_context(frozen(env, raw_rewards=True))
            # SubprocVecEnv's workers run only named methods, and those find each env's outermost normaliser.
            for index in [] if within_reach else np.flatnonzero(self.has("update_running_mean")).tolist():
                switch = partial(self.envs.env_method, "set_wrapper_attr", "update_running_mean", indices=index)
                stack.callback(switch, *self.envs.get_attr("update_running_mean", index))
                switch(False)
            yield


def drive(envs: Any) -> Driver:
    """Return the driver that fits `envs`."""
    if isinstance(envs, VectorEnv):
        return GymnasiumDriver(envs)
    sb3 = sys.modules.get(_SB3)  # Whoever holds a VecEnv has imported it.
    if sb3 is not None and isinstance(envs, sb3.VecEnv):
        return SB3Driver(envs)
    raise TypeError(
        f"envs must be a Gymnasium VectorEnv or a Stable-Baselines3 VecEnv, not {type(envs).__name__}. "
        "For a single env, use envkit.make_vec(id) in place of make_env(id)."
    )


def _lives_in(infos: list[dict[str, Any]]) -> np.ndarray:
    return np.array([lives if isinstance(lives := info.get("lives"), Real) else np.inf for info in infos], float)


def _unscaled(envs: VectorEnv, rewards: np.ndarray) -> np.ndarray:
    """Undo what the normalisers around `envs` did to the last step's `rewards`."""
    for layer in layers(envs):
        if hasattr(layer, "raw_rewards"):
            rewards = layer.raw_rewards
        elif isinstance(layer, NormalizeReward):
            rewards = rewards * np.sqrt(layer.return_rms.var + layer.epsilon)
    return rewards
