"""A quicker twin of the wrappers that work frame by frame. Tests hold it equal to them."""

from operator import attrgetter
from typing import Any, SupportsFloat

import numpy as np
from gymnasium import spaces

from envkit.atari.screens import grey_table, shrinker_for
from envkit.atari.starts import remember_load, seed_console, starts_for
from envkit.snapshots.ale_screens import forget_screens
from envkit.snapshots.ale_settings import since_load
from envkit.wrappers._base import Wrapper
from envkit.wrappers._console import button

# What the fused step stands in for, or takes for granted, in ALE's env.
_CONSOLE_PARTS = attrgetter("step", "reset", "_get_obs", "_game", "_frameskip", "_obs_type", "continuous")


class FusedFrames(Wrapper):
    """Gives the results of `WarpFrame(MaxAndSkip(NoopReset(Scoreboard(env))))`, bit for bit, with less work.

    `env` is a new, bare `ale_py.AtariEnv` with `frameskip=1` and discrete actions. Its `step` is never called. The
    other arguments and the scores are those of the four wrappers, and `grayscale` is as in AtariConfig.
    """

    def __init__(self, env: Any, noop_max: int, skip: int, width: int, height: int, grayscale: str) -> None:
        super().__init__(env, noop_max=noop_max, skip=skip, width=width, height=height, grayscale=grayscale)
        self.observation_space = spaces.Box(0, 255, (height, width), np.uint8)
        self.noop_max, self.frame_skip = noop_max, skip
        self.game_score = 0.0
        self.final_scores: list[float] = []
        self._console = env  # Its emulator is not held here, or every restore would have to paint the screen.
        self._noop = button(env, "NOOP", 0) if noop_max else 0
        self._idle = env._action_set[self._noop]
        table = grey_table(env.ale, env._game, grayscale)
        self._shrinker = shrinker_for(table, env.ale.getScreenDims(), (height, width))
        remember_load(env)
        self._parts, self._cartridge = _CONSOLE_PARTS(env), _cartridge(env)
        self._frame_number = env.ale.getFrameNumber()  # As this layer left it.

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._refuse_changes()
        console = self._console
        forget_screens(console)
        if seed is not None:
            seed_console(console, seed)
        ale, idle = console.ale, console._action_set[self._noop]  # NOOP, unless someone has changed the actions.
        noops = int(self.np_random.integers(1, self.noop_max + 1)) if self.noop_max else 0
        starts, done, self.game_score = starts_for(console) if noops and idle == self._idle else None, 0, 0.0
        if starts is None:
            ale.reset_game()
        else:
            played = seed is None and ale.getEpisodeFrameNumber() > 0
            done, self.game_score = starts.begin(ale, noops, "play" if played else "load")
        for count in range(done + 1, noops + 1):
            self.game_score += ale.act(idle, 1.0)
            if ale.game_over():
                self.final_scores.append(self.game_score)
                if seed is not None:
                    seed_console(console, seed)
                ale.reset_game()
                starts, self.game_score = None, 0.0
            elif starts is not None:
                starts.record(ale, count, self.game_score)
        for screen in self._shrinker.scratch.screens:
            ale.getScreen(screen)
        self._frame_number = ale.getFrameNumber()
        return self._shrinker.shrink(), console._get_info()

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        console = self._console
        ale = console.ale
        # Loading a cartridge sets the frame number to 0, and restoring a state changes it too.
        untouched = 0 < ale.getFrameNumber() == self._frame_number and _CONSOLE_PARTS(console) == self._parts
        if not (untouched and self.env is console):
            self._refuse_changes()
        pressed, reward = console._action_set[action], 0.0
        screen, other = self._shrinker.scratch.screens
        # Every screen is copied, for about a microsecond, since any frame may turn out to be the last but one.
        for frame in range(self.frame_skip):  # noqa: B007
            reward += ale.act(pressed, 1.0)  # The strength of a paddle, which has no default in ale-py 0.10.0.
            ale.getScreen(screen)
            screen, other = other, screen
            if over := ale.game_over():
                break
        if frame == 0:
            ale.getScreen(screen)
        self.game_score += reward
        self._frame_number = ale.getFrameNumber()
        terminated = truncated = False
        if over:
            terminated, truncated = ale.game_over(with_truncation=False), ale.game_truncated()
            self.final_scores.append(self.game_score)
        return self._shrinker.shrink(), reward, terminated, truncated, console._get_info()

    def envkit_snapshot(self) -> dict[str, Any]:
        """Save the scores. All else here only saves work, and is right whatever state the emulator is put in."""
        return {"game_score": self.game_score, "final_scores": self.final_scores}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Take over the saved scores."""
        self.game_score, self.final_scores = state["game_score"], state["final_scores"]
        self._frame_number = self._console.ale.getFrameNumber()

    def _refuse_changes(self) -> None:
        console = self._console
        if (self.env, _CONSOLE_PARTS(console), _cartridge(console)) != (console, self._parts, self._cartridge):
            raise RuntimeError(
                "The cartridge, the palette, the frame skip or a method of this Atari env was changed, which the fused "
                "path cannot follow. Build it with envkit.atari.build(envkit.atari.find_game(id), fused=False)."
            )


def _cartridge(console: Any) -> tuple[bytes, str]:
    """What the table of greys depends on."""
    return since_load(console)["cartridge"], console.ale.getString("palette")
