"""What the Atari wrappers ask of an env, with answers for envs that are not Atari."""

from typing import Any

import gymnasium
from gymnasium import spaces

from envkit.wrappers._base import Wrapper


class CountsLives(Wrapper):
    """Has in `_lives` the count that the latest reset or step left. A subclass's `step` keeps it up."""

    _lives = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._lives = lives(self.env, info)
        return observation, info


def lives(env: gymnasium.Env, info: dict[str, Any]) -> int:
    """Return the emulator's count of lives, else `info["lives"]`, else 0, as in a game without lives."""
    emulator = getattr(env.unwrapped, "ale", None)
    return int(info.get("lives", 0) if emulator is None else emulator.lives())


def button(env: gymnasium.Env, meaning: str, usual: int) -> int:
    """Return the action called `meaning`, or the `usual` one if the env does not name its actions."""
    space = env.action_space
    if not isinstance(space, spaces.Discrete):
        raise TypeError(f"This wrapper presses {meaning}, so it needs Discrete actions, but the env has {space}.")
    meanings = getattr(env.unwrapped, "get_action_meanings", None)
    names = None if meanings is None else list(meanings())
    if names is not None and meaning not in names:
        raise ValueError(f"This env has no {meaning} action, only {', '.join(names)}. Leave this wrapper out.")
    action = usual if names is None else names.index(meaning)
    if action not in space:
        raise ValueError(f"This wrapper presses {meaning} as action {action}, which is not in {space}.")
    return action
