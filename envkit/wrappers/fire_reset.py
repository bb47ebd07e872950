from typing import Any

import gymnasium

from envkit.outcomes.games import resumes_game
from envkit.wrappers._base import Wrapper, keep_report
from envkit.wrappers._console import button


class FireReset(Wrapper):
    """Takes two steps in every reset: FIRE, then action 2 (if the env has one), as the published pipelines do.

    If either step ends the episode, the env is reset again, so `reset` always returns the frame and info of a live
    episode. The rewards of these steps are dropped. FIRE is action 1 unless the env names its actions.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        fire = button(env, "FIRE", 1)
        self._presses = (fire, 2) if 2 in env.action_space else (fire,)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        env = self.env
        resumed = resumes_game(env, seed)
        observation, info = env.reset(seed=seed, options=options)
        infos = [info]
        for action in self._presses:
            observation, _, terminated, truncated, step_info = env.step(action)
            infos.append(step_info)
            info = {**info, **step_info}
            if terminated or truncated:
                observation, info = env.reset(options=options)  # The seed would replay the same ending.
                infos.append(info)
        if resumed:  # The first game to end here is the agent's, and a Monitor inside has reported it.
            for earlier in reversed(infos):
                info = keep_report(earlier, info)
        return observation, info
