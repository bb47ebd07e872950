"""Putting off the slow part of an Atari restore: painting two frame buffers that the next two frames will replace."""

import sys
import weakref
from collections.abc import Callable
from operator import getitem
from typing import Any

import numpy as np

from envkit.snapshots.stella import Probe

Screens = tuple[np.ndarray, np.ndarray]  # The buffer that the next frame draws into, and the one on show.

# The emulator's methods that neither read the buffers nor change the game.
_BLIND = frozenset(
    {"lives", "game_over", "game_truncated", "getRAM", "cloneState", "getFrameNumber", "getEpisodeFrameNumber"}
    | {"getString", "getInt", "getFloat", "getBool", "setString", "setInt", "setFloat", "setBool"}
)


class Unpainted:
    """Stands in for `env.ale` while the buffers are stale, and paints them as soon as that could be noticed.

    `screens` is what they should hold, and `restore` does the whole restore on an emulator, with painting.
    """

    def __init__(self, env: Any, screens: Screens, restore: Callable[[Any], None]) -> None:
        self.emulator, self.screens = env.ale, screens
        self._env, self._restore, self._stale = weakref.ref(env), restore, True
        self._acts: list[tuple[tuple[Any, ...], dict[str, Any]]] = []

    def __getattr__(self, name: str) -> Any:
        if self._stale and name not in _BLIND and not (self._acts and name.startswith("getScreen")):
            self._paint()
        return getattr(self.emulator, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.emulator)  # For `isinstance`.

    def __reduce__(self) -> tuple[Any, ...]:
        return getitem, ([self.emulator], 0)  # A wrapper that has kept this object means the emulator.

    def act(self, *args: Any, **kwargs: Any) -> int:
        """Play a frame. If it leaves anything stale on show, go back, paint, and play it again."""
        ale = self.emulator
        runs = not ale.game_over()
        reward = ale.act(*args, **kwargs)
        if self._stale:
            self._acts.append((args, kwargs))
            (beneath, shown), screen, probe = self.screens, ale.getScreen(), Probe(ale)
            rows = probe.drawn // screen.shape[1]
            self.screens = shown, screen
            if not runs or probe.mid_frame or not np.array_equal(screen[rows:], beneath[rows:]):
                self._paint()
            elif len(self._acts) == 2:
                self.step_aside()
        return reward

    def reset_game(self) -> None:
        """A reset clears both buffers."""
        self.step_aside()
        self.emulator.reset_game()

    def step_aside(self) -> None:
        """Give the env its emulator back, as it is."""
        self._stale, env = False, self._env()
        if env is not None and env.ale is self:
            env.ale = self.emulator

    def _paint(self) -> None:
        self._restore(self.emulator)
        for args, kwargs in self._acts:
            self.emulator.act(*args, **kwargs)
        self.step_aside()


def emulator(env: Any) -> Any:
    """Return the emulator of an `AtariEnv`, whose buffers may be stale."""
    return env.ale.emulator if isinstance(env.ale, Unpainted) else env.ale


def forget_screens(env: Any) -> None:
    """Cancel any painting, because the game in progress is about to be replaced."""
    if isinstance(env.ale, Unpainted):
        env.ale.step_aside()


def can_wait(env: Any) -> bool:
    """Whether the emulator can be reached through `env.ale` alone. Any other holder would see the stale buffers."""
    held_once = {"ale": object()}
    return sys.getrefcount(vars(env)["ale"]) == sys.getrefcount(held_once["ale"])
