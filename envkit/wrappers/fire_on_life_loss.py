from typing import Any, SupportsFloat

import gymnasium

from envkit.wrappers._console import CountsLives, button, lives


class FireOnLifeLoss(CountsLives):
    """Takes one extra step with FIRE inside the step that loses a life, so that the game does not wait for ever.

    That step returns both rewards summed, and the later observation, flags and info. Nothing is pressed once the
    episode has ended or no life is left. An env that is not Atari must report `info["lives"]`, with FIRE as action 1.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._fire = button(env, "FIRE", 1)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A loop, because the FIRE step may itself lose a life. Each turn costs one, so it ends.
        while 0 < (now := lives(self.env, info)) < self._lives and not (terminated or truncated):
            self._lives = now
            observation, extra, terminated, truncated, info = self.env.step(self._fire)
            reward = float(reward) + float(extra)
        self._lives = now
        return observation, reward, terminated, truncated, info
