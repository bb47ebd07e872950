from copy import deepcopy
from typing import Any, SupportsFloat

import gymnasium

from envkit.checks import real_number
from envkit.wrappers._base import Wrapper


class StickyActions(Wrapper):
    """With chance `probability`, executes the action that was last executed and ignores the chosen one.

    An episode's first action never sticks. The draws come from the env's own generator, so a seed reproduces them.
    The Atari protocols do not need this wrapper: their emulator makes actions stick, frame by frame.
    At probability 0, no number is drawn.
    """

    def __init__(self, env: gymnasium.Env, probability: float = 0.25) -> None:
        self.probability = real_number("probability", probability, 0, 1)
        super().__init__(env, probability=self.probability)
        self._held: Any = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._held = None
        gymnasium.Env.reset(self.unwrapped, seed=seed)  # Some envs, such as MinAtar's, never seed `np_random`.
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self._held is not None and self.probability and self.np_random.random() < self.probability:
            action = self._held
        self._held = deepcopy(action)  # The caller, or the env, may write into the array later.
        return self.env.step(action)
