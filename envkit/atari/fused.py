"""Quicker twins of the wrappers that cost the most. Tests hold them equal to the readable ones."""

from __future__ import annotations

from collections import deque
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces

from envkit.atari.kernel import shrinker_for
from envkit.atari.screens import grey_table
from envkit.atari.starts import FirstLoad, Starts, starts_for
from envkit.preprocessing.stacking import FrameStacker
from envkit.wrappers._base import Wrapper


class FusedFrames(Wrapper):
    """Gives the results of `WarpFrame(MaxAndSkip(NoopReset(Scoreboard(env))))`, bit for bit, with less work.

    Args:
        env: A new, bare `ale_py.AtariEnv` with `frameskip=1` and discrete actions. Its `step` is never called.
        noop_max: As in NoopReset.
        skip: As in MaxAndSkip.
        width: As in WarpFrame.
        height: As in WarpFrame.
        grayscale: As in AtariConfig.

    Attributes:
        game_score: As in Scoreboard.
        final_scores: As in Scoreboard.
    """

    def __init__(self, env: Any, noop_max: int, skip: int, width: int, height: int, grayscale: str) -> None:
        super().__init__(env, noop_max=noop_max, skip=skip, width=width, height=height, grayscale=grayscale)
        self.observation_space = spaces.Box(0, 255, (height, width), np.uint8)
        self.noop_max, self.frame_skip = noop_max, skip
        self.game_score = 0.0
        self.final_scores: list[float] = []
        self._console, self._ale = env, env.ale
        self._actions = [action.value for action in env._action_set]
        table = grey_table(env.ale, env._game, grayscale)
        self._shrinker = shrinker_for(table, env.ale.getScreenDims(), (height, width))
        self._first_load: FirstLoad | None = FirstLoad(env.ale)
        self._starts: Starts | None = starts_for(env)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        ale, first_load, self._first_load = self._ale, self._first_load, None
        if seed is not None:
            self._seed(seed, first_load)
        noops = int(self.np_random.integers(1, self.noop_max + 1)) if self.noop_max else 0
        starts, done, self.game_score = self._starts, 0, 0.0
        if starts is None or not noops:
            ale.reset_game()
        else:
            done, self.game_score = starts.begin(ale, noops, played=seed is None and first_load is None)
        for count in range(done + 1, noops + 1):
            self.game_score += ale.act(0)
            if ale.game_over():
                self.final_scores.append(self.game_score)
                if seed is not None:
                    self._seed(seed, None)
                ale.reset_game()
                starts, self.game_score = None, 0.0
            elif starts is not None:
                starts.record(ale, count, self.game_score)
        for screen in self._shrinker.scratch.screens:
            ale.getScreen(screen)
        return self._shrinker.shrink(), self._console._get_info()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        ale, button, reward = self._ale, self._actions[action], 0.0
        screen, other = self._shrinker.scratch.screens
        # Every screen is copied, for about a microsecond, since any frame may turn out to be the last but one.
        for frame in range(self.frame_skip):  # noqa: B007
            reward += ale.act(button)
            ale.getScreen(screen)
            screen, other = other, screen
            if over := ale.game_over():
                break
        if frame == 0:
            ale.getScreen(screen)
        self.game_score += reward
        terminated = truncated = False
        if over:
            terminated, truncated = ale.game_over(False), ale.game_truncated()
            self.final_scores.append(self.game_score)
        return self._shrinker.shrink(), reward, terminated, truncated, self._console._get_info()

    def envkit_snapshot(self) -> dict[str, Any]:
        """Save the scores. All else here only saves work, and is right whatever state the emulator is put in."""
        return {"game_score": self.game_score, "final_scores": self.final_scores}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Take over the saved scores."""
        self.game_score, self.final_scores = state["game_score"], state["final_scores"]
        self._first_load = None

    def _seed(self, seed: int, first_load: FirstLoad | None) -> None:
        """Do what `AtariEnv.reset` does with a seed before it resets the game."""
        console = self._console
        gymnasium.Env.reset(console, seed=seed)
        console.seed_game(seed)
        if first_load is None or not first_load.reseed():
            console.load_game()
            self._starts = starts_for(console)  # A load is when changed settings take effect.


class FusedStack(Wrapper):
    """Gives the results of `FrameStack(env, k, padding=padding)` for frames that are known to be uint8 arrays."""

    def __init__(self, env: gymnasium.Env, k: int, padding: str) -> None:
        super().__init__(env, k=k, padding=padding)
        self.observation_space = FrameStacker(env.observation_space, k, padding=padding).space
        self._shape: Any = self.observation_space.shape
        self._zeros = padding == "zero"
        self._frames: deque[bytes] = deque(maxlen=k)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        frame, info = self.env.reset(seed=seed, options=options)
        self._frames.extend([bytes(frame.size) if self._zeros else frame.tobytes()] * self._shape[0])
        return self._push(frame), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        frame, reward, terminated, truncated, info = self.env.step(action)
        return self._push(frame), reward, terminated, truncated, info

    def _push(self, frame: np.ndarray) -> np.ndarray:
        self._frames.append(frame.tobytes())
        # Joining bytes is one allocation and one copy a frame, and touches little code that the emulator has evicted.
        return np.ndarray(self._shape, np.uint8, bytearray().join(self._frames))
