"""Report and log each episode's return, length and time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium

from envkit.introspection.layers import layers
from envkit.logs.writer import LogWriter
from envkit.wrappers._base import Wrapper


class Monitor(Wrapper):
    """Puts `{"r", "l", "t"}` in `info["episode"]` when an episode ends, and appends it to a CSV log.

    An early reset writes no row, and neither do steps taken after the end. An existing log is never cut.

    An env whose episodes are only parts of a game, or whose rewards are not its score, may keep the totals itself,
    as the Atari protocols do. It then has two attributes: `current_game`, the (score, steps) so far, and
    `finished_game`, those of a game that ended in the latest step or reset, else None. Monitor reports these games,
    so `info["episode"]` can also come from `reset`.

    Args:
        env: Any env.
        path: The log's file or folder. None writes no file.
        info_keywords: Keys of the last info that become extra columns.
    """

    reports_episodes = True
    envkit_ignores = ("path",)

    def __init__(
        self, env: gymnasium.Env, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        spec = env.unwrapped.spec
        self._writer = LogWriter(path, None if spec is None else spec.id, info_keywords)
        super().__init__(env, path=None if path is None else os.fspath(path), info_keywords=self._writer.info_keywords)
        self._env_keeps_totals = env.has_wrapper_attr("finished_game")
        self._return, self._length, self._reported = 0.0, 0, False

    @property
    def episode_return(self) -> float:
        """The return of the episode in progress, or of the one that has just ended."""
        return self._totals()[0]

    @property
    def episode_length(self) -> int:
        """The steps of the episode in progress, or of the one that has just ended."""
        return self._totals()[1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._return, self._length, self._reported = 0.0, 0, False
        if self._env_keeps_totals and (game := self.env.get_wrapper_attr("finished_game")) is not None:
            info = self._report(game, info)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._return += float(reward)
        self._length += 1
        # A truncation always ends the game, though a time limit between here and the env keeps that from it.
        if (truncated or (terminated and not self._game_goes_on())) and not self._reported:
            self._reported = True
            info = self._report(self._totals(), info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        self._writer.close()
        super().close()

    def envkit_snapshot(self) -> tuple[float, int, bool]:
        """Save the running totals. The log and its clock belong to the env that is restored into."""
        return self._return, self._length, self._reported

    def envkit_restore(self, state: tuple[float, int, bool]) -> None:
        """Go on from the saved totals."""
        self._return, self._length, self._reported = state

    def _game_goes_on(self) -> bool:
        """Whether the termination just now was only that of a life."""
        if not self._env_keeps_totals or self.env.get_wrapper_attr("finished_game") is not None:
            return False
        # A protocol does not see a wrapper around it end the game. Only an EpisodicLife, ours or SB3's, resumes one.
        stack = [vars(layer) for layer in layers(self.env)]
        resumes = any(state.get("between_lives") or not state.get("was_real_done", True) for state in stack)
        return resumes or not self.env.has_wrapper_attr("atari_config")

    def _totals(self) -> tuple[float, int]:
        return self.env.get_wrapper_attr("current_game") if self._env_keeps_totals else (self._return, self._length)

    def _report(self, totals: tuple[float, int], info: dict[str, Any]) -> dict[str, Any]:
        return {**info, "episode": self._writer.write(*totals, info)}  # A new dict: the env may reuse its own.
