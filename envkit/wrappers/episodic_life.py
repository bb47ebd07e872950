from typing import Any, SupportsFloat

import gymnasium

from envkit.wrappers._base import Wrapper, keep_report
from envkit.wrappers._console import lives


class EpisodicLife(Wrapper):
    """Terminates the episode when a life is lost, while the game goes on underneath.

    A `reset` with no seed that directly follows a lost life takes one step with action 0 and continues the game. Any
    other `reset` starts a new game, and so does that step if it ends the game. Losing the last life ends nothing
    until the game says so, because some games run on for a few frames. Lives are an Atari env's, or `info["lives"]`.

    Attributes:
        between_lives: Whether the next `reset` continues the game. Set it to False to abandon the game.
        resumed_game: Whether the latest `reset` did.
    """

    resumed_game = False

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self.between_lives = False
        self._lives = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        goes_on, self.between_lives = self.between_lives and seed is None, False
        info: dict[str, Any] = {}
        if goes_on:
            observation, _, terminated, truncated, info = self.env.step(0)
            goes_on = not (terminated or truncated)
        if not goes_on:
            observation, new_info = self.env.reset(seed=seed, options=options)
            info = keep_report(info, new_info)
        self._lives, self.resumed_game = lives(self.env, info), goes_on
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        before, self._lives = self._lives, lives(self.env, info)
        lost = 0 < self._lives < before
        self.between_lives = lost and not (terminated or truncated)
        return observation, reward, terminated or lost, truncated, info
