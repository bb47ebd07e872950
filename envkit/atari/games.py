"""Keeping count of whole games, whatever the wrappers between do to episodes and rewards."""

import operator
from typing import Any, SupportsFloat

import gymnasium
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from envkit.atari.config import AtariConfig
from envkit.atari.starts import remember_load, seed_console
from envkit.outcomes.games import abandon_game, resumes_game
from envkit.wrappers._base import Wrapper


class Scoreboard(Wrapper):
    """The innermost layer: it sees every frame's true reward, those inside resets included.

    With `new_console`, `env` is a new, bare `ale_py.AtariEnv`, and a seeded reset need not load its cartridge.

    Attributes:
        game_score: The score of the game on the console.
        final_scores: The scores of the games that have ended, until `WholeGames` takes them away.
    """

    envkit_ignores = ("_console",)

    def __init__(self, env: gymnasium.Env, new_console: bool = False) -> None:
        super().__init__(env)
        self.game_score = 0.0
        self.final_scores: list[float] = []
        self._console = env if new_console else None
        if new_console:
            remember_load(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.game_score = 0.0
        if seed is None or self.env is not self._console or "reset" in vars(self.env):
            return self.env.reset(seed=seed, options=options)
        seeds = seed_console(self.env, seed)
        observation, info = self.env.reset(options=options)
        return observation, {**info, "seeds": seeds}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.game_score += float(reward)
        if terminated or truncated:
            self.final_scores.append(self.game_score)
        return observation, reward, terminated, truncated, info


class WholeGames(Wrapper):
    """The outermost layer: it sees exactly the agent's steps, checks them, counts them per game and limits them.

    `config` has the protocol's settings, as a dict so that the env's spec converts to JSON.

    Attributes:
        finished_game: The (score, steps) of a game that ended in the latest step or reset, else None.
    """

    def __init__(self, env: gymnasium.Env, config: dict[str, Any], max_episode_steps: int | None = None) -> None:
        super().__init__(env, config=config, max_episode_steps=max_episode_steps)
        self.max_episode_steps = max_episode_steps
        self.finished_game: tuple[float, int] | None = None
        self._steps: int | None = None
        self._choices = int(env.action_space.n) if isinstance(env.action_space, spaces.Discrete) else None

    @property
    def atari_config(self) -> AtariConfig:
        """The protocol in use. Its `str` is a short description."""
        return AtariConfig(**self._saved_kwargs["config"])

    @property
    def current_game(self) -> tuple[float, int]:
        """The score and the agent's steps so far."""
        return self.env.get_wrapper_attr("game_score"), self._steps or 0

    def remove_step_limit(self) -> None:
        """Let games run on past `max_episode_steps`. RemoveTimeLimit calls this."""
        self.max_episode_steps = self._saved_kwargs["max_episode_steps"] = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        env = self.env
        goes_on = resumes_game(env, seed)
        final_scores = env.get_wrapper_attr("final_scores")
        final_scores.clear()
        result = env.reset(seed=seed, options=options)
        # Only a game that the agent has played counts, not one that began and ended inside this reset.
        self.finished_game = (final_scores[0], self._steps or 0) if goes_on and final_scores else None
        if final_scores or not goes_on:
            self._steps = 0
        final_scores.clear()
        if self._saved_kwargs["config"].get("observation") != "raw":
            result[1].pop("seeds", None)  # ALE adds it to seeded resets only, and trainers need the same keys always.
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._steps is None:
            raise ResetNeeded("Call reset() before step().")
        if self._choices is not None:
            try:
                index = operator.index(action)
            except TypeError:
                index = -1
            if not 0 <= index < self._choices:
                raise ValueError(f"The action must be an integer from 0 to {self._choices - 1}, not {action!r}.")
            action = index
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        self.finished_game = None
        if self.max_episode_steps is not None and self._steps >= self.max_episode_steps:
            truncated = True
            abandon_game(self.env)
        if truncated or (terminated and self.env.get_wrapper_attr("final_scores")):
            self.finished_game = self.current_game
        return observation, reward, terminated, truncated, info
