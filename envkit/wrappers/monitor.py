"""Report and log each episode's return, length and time."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from envkit.introspection import games
from envkit.introspection.monitors import ENVKIT, is_report
from envkit.logs.episodes import set_aside
from envkit.logs.writer import LogWriter
from envkit.wrappers._base import Wrapper


class Monitor(Wrapper):
    """Puts `{"r", "l", "t"}` in `info["episode"]` when an episode ends, and appends it to a CSV log.

    An early reset writes no row, and neither do steps taken after the end. An existing log is never cut. Whatever the
    env itself puts under "episode", in a step or a reset, moves to `info["env_episode"]`.

    An env whose episodes are only parts of a game, or whose rewards are not its score, may keep the totals itself,
    as the Atari protocols do. It then has two attributes: `current_game`, the (score, steps) so far, and
    `finished_game`, those of a game that ended in the latest step or reset, else None. Monitor reports these games,
    so `info["episode"]` can also come from `reset`.

    Args:
        env: Any env.
        path: The log. An existing folder, or a name that ends in a slash, gets `monitor.csv`, and a new name with no
            extension gets `.monitor.csv`. Folders are created. None writes no file.
        info_keywords: Keys of the last info that become extra columns. A missing key leaves its cell empty, and
            warns once.

    Raises:
        LogError: The log cannot be written, now or when an episode ends.
    """

    reports_episodes = True
    envkit_ignores = ("path",)

    def __init__(
        self, env: gymnasium.Env, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        spec = env.unwrapped.spec
        self._writer = LogWriter(path, None if spec is None else spec.id, info_keywords)
        super().__init__(env, path=None if path is None else os.fspath(path), info_keywords=self._writer.info_keywords)
        self._env_keeps_totals = games.score_keeper(env) is not None
        self._nested = env.has_wrapper_attr(ENVKIT.mark)
        self._paused = self._resumed = False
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
        self._paused, self._resumed = False, self._paused
        return observation, self._info(info, games.finished_game(self.env) if self._env_keeps_totals else None)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = _, reward, terminated, truncated, info = self.env.step(action)
        try:
            self._return += float(reward)
            self._length += 1
            if not (terminated or truncated or "episode" in info):
                return result
        except TypeError:
            _check_step(reward, info)
            raise
        totals = None
        if (terminated or truncated) and not self._reported:
            # A truncation always ends the game, though a time limit between here and the env keeps that from it.
            self._paused = self._env_keeps_totals and not truncated and games.game_goes_on(self.env)
            if not self._paused:
                self._reported, totals = True, self._totals()
        return result[0], reward, terminated, truncated, self._info(info, totals)

    def close(self) -> None:
        self._writer.close()
        super().close()

    def envkit_snapshot(self) -> tuple[float, int, bool]:
        """Save the running totals. The log and its clock belong to the env that is restored into."""
        return self._return, self._length, self._reported

    def envkit_restore(self, state: tuple[float, int, bool]) -> None:
        """Go on from the saved totals."""
        self._return, self._length, self._reported = state

    @property
    def _game_goes_on(self) -> bool:
        """Whether the latest step, which a reset may have followed, ended only a part of a game. `evaluate` asks."""
        return self._paused or (self._resumed and not self._length)

    def _totals(self) -> games.Totals:
        if self._env_keeps_totals:
            return self.env.get_wrapper_attr("current_game")
        return self._return, self._length

    def _info(self, info: dict[str, Any], totals: games.Totals | None) -> dict[str, Any]:
        """Return `info` with the report of `totals`, if any. The env may reuse its dict, so that is never changed."""
        _check_info(info)
        given = info
        if "episode" in info and not (self._nested and is_report(info["episode"])):
            info = set_aside(info)
        if totals is None:
            return info
        return {**info, "episode": self._writer.write(*totals, info if info is given else {**info, **given})}


def _check_step(reward: Any, info: Any) -> None:
    if np.size(reward) > 1:
        raise TypeError(
            f"The reward must be one number, but it has the shape {np.shape(reward)}. For a multi-objective env, "
            "give a function that builds it inside mo_gymnasium.wrappers.LinearReward."
        ) from None
    _check_info(info)


def _check_info(info: Any) -> None:
    if not isinstance(info, dict):
        raise TypeError(f"The info must be a dict, but it is {info!r:.80}.") from None
