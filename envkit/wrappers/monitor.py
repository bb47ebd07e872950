"""Report and log each episode's return, length and time."""

import os
from collections.abc import Iterable
from numbers import Real
from typing import Any, SupportsFloat, cast

import gymnasium
import numpy as np

from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.logs.file import Position
from envkit.logs.writer import LogWriter, Row, same_start
from envkit.outcomes import games
from envkit.outcomes.scoring import ENVKIT, is_report
from envkit.wrappers._base import Wrapper


class Monitor(Wrapper):
    """Puts `{"r", "l", "t"}` in `info["episode"]` when an episode ends, and appends it to a CSV log.

    An early reset writes no row, and neither do steps taken after the end. An existing log is appended to. Whatever the
    env itself puts under "episode", in a step or a reset, moves to `info["env_episode"]`.

    An env whose episodes are parts of a game, as under the Atari protocols, may keep the totals itself:
    `current_game` is the (score, steps) so far, and `finished_game` those of a game that ended in the latest step or
    reset, else None. Monitor reports these games, so `info["episode"]` can also come from `reset`.

    Args:
        env: Any env.
        path: The log, or None. A folder (it exists, or ends in a slash) gets `monitor.csv`, and a new name with no
            extension gets `.monitor.csv`. Folders are created. If it cannot be written, that is a `LogError`.
        info_keywords: Keys of the last info that become extra columns. A missing one warns, and its cell is empty.
    """

    reports_episodes = True
    envkit_ignores = ("path",)  # Released snapshots name it among the arguments.

    def __init__(
        self, env: gymnasium.Env, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        spec, facts = env.unwrapped.spec, None if path is None else header_facts(env)
        self._writer = LogWriter(path, None if spec is None else spec.id, info_keywords, facts)
        # The spec has no path: an env that somebody rebuilds from it must not write to this run's log.
        super().__init__(env, info_keywords=self._writer.info_keywords)
        self._env_keeps_totals = games.score_keeper(env) is not None
        self._nested = env.has_wrapper_attr(ENVKIT)
        self._return, self._length, self._reported = 0.0, 0, False
        # Under `OuterEnds`, a row is held with its episode's length until the ending is seen to reach the caller.
        self._holds_rows = self._played = self._paused = self._resumed = False
        self._held: tuple[Row, int] | None = None
        self._lives: Any = None
        self._infos_as_released = False  # A run from an old snapshot logs outer endings, but must get the same infos.

    @property
    def log_path(self) -> str | None:
        """The file that is being written."""
        return self._writer.path

    @property
    def episode_return(self) -> float:
        """The return of the episode in progress, or of the one that has just ended."""
        return self._totals()[0]

    @property
    def episode_length(self) -> int:
        """The steps of the episode in progress, or of the one that has just ended."""
        return self._totals()[1]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        row = None
        if self._held is not None and self._played and (self._reported or self._held[1] == self._length):
            row = self._release({})
            row = None if self._infos_as_released else row
        self._infos_as_released &= seed is None
        observation, info = self.env.reset(seed=seed, options=options)
        self._return, self._length, self._reported, self._held = 0.0, 0, False, None
        self._paused, self._resumed = False, self._paused
        _check_info(info)
        if self._env_keeps_totals and (totals := games.finished_game(self.env)) is not None:
            row = self._writer.write(*totals, self._columns(info))
        self._played &= self._resumed and row is None
        return observation, self._with_report(info, row)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = _, reward, terminated, truncated, info = self.env.step(action)
        try:
            self._return += float(reward)
            self._length += 1
            if not (terminated or truncated or "episode" in info):
                return result
        except TypeError:
            if np.shape(rewards := cast(Any, reward)):
                raise TypeError(
                    f"The reward must be one number, but it has the shape {np.shape(rewards)}. Return reward.item(), "
                    "or build a multi-objective env inside mo_gymnasium.wrappers.LinearReward."
                ) from None
            _check_info(info)
            raise
        _check_info(info)
        row = None
        if (terminated or truncated) and not self._reported:
            # A truncation always ends the game, though a time limit between here and the env keeps that from it.
            self._paused = self._env_keeps_totals and not truncated and games.game_goes_on(self.env)
            if not self._paused:
                row = self._report(info)
        return result[0], reward, terminated, truncated, self._with_report(info, row)

    def log_position(self) -> Position:
        """Return where the log ends, as JSON data. It is for the checkpoints of envs that have no snapshots."""
        return self._writer.position()

    def rewind_log(self, position: Position) -> None:
        """Take the log back to a `position` from `log_position`. None keeps every row, as part of this run."""
        self._writer.rewind(position)

    def envkit_snapshot(self) -> tuple[Any, ...]:
        """Save the running totals, and where the log ends."""
        outer = self._held, self._played, self._paused, self._lives, self._infos_as_released
        return self._return, self._length, self._reported, self._writer.position(), outer

    def envkit_restore(self, state: tuple[Any, ...]) -> None:
        """Go on from the saved totals, and take the log back if it is the one that the snapshot saw."""
        self._return, self._length, self._reported, position, outer = state
        self._held, self._played, self._paused, self._lives, self._infos_as_released = outer
        self._writer.rewind(position)

    @property
    def _game_goes_on(self) -> bool:
        """Whether the latest step, which a reset may have followed, ended only a part of a game. `evaluate` asks."""
        return self._paused or (self._resumed and not self._length)

    def _totals(self) -> games.Totals:
        return self.env.get_wrapper_attr("current_game") if self._env_keeps_totals else (self._return, self._length)

    def _report(self, info: dict[str, Any]) -> Row:
        self._reported = True
        totals, columns = self._totals(), self._columns(info)
        if not self._holds_rows:
            return self._writer.write(*totals, columns)
        row = self._writer.row(*totals) | {key: columns[key] for key in self._writer.info_keywords if key in columns}
        self._held = row, self._length
        return row

    def _release(self, info: dict[str, Any]) -> Row:
        """Write the held row. The caller's `info` has the keywords that only a wrapper outside adds."""
        assert self._held is not None
        (row, _), self._held = self._held, None
        return self._writer.write(row["r"], row["l"], {**info, **row})

    def _columns(self, info: dict[str, Any]) -> dict[str, Any]:
        """`info_keywords` may name the env's own "episode" key as it is, or as the caller sees it."""
        return {**set_aside(info), **info} if "episode" in info else info

    def _with_report(self, info: dict[str, Any], row: Row | None) -> dict[str, Any]:
        """The env may reuse its dict, so that is never changed."""
        if "episode" in info and not (self._nested and is_report(info["episode"])):
            info = set_aside(info)
        return info if row is None else {**info, "episode": row}


class OuterEnds(Wrapper):
    """Makes the innermost `Monitor` log the episodes that the caller sees, whatever the wrappers between do.

    The factories put it around `wrappers`. An ending that those add is reported with the Monitor's raw totals, unless
    it is a lost life. One that they hide is not, nor an episode that begins and ends inside a reset.
    """

    _envkit_watches = True  # The Monitor has all the state, so snapshots leave this layer out.

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        # A wrapper may hide the real Monitor inside an env of its own. That one then logs what it sees itself.
        self._monitor = next((layer for layer in reversed(layers(env)) if isinstance(layer, Monitor)), None)
        if self._monitor is not None:
            self._monitor._holds_rows = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if (monitor := self._monitor) is None:
            return self.env.reset(seed=seed, options=options)
        if not monitor._paused:
            monitor._held, monitor._played = None, False
        with same_start():  # A wrapper that restores a snapshot here is choosing where an episode begins.
            result = _, info = self.env.reset(seed=seed, options=options)
        _check_info(info)
        monitor._lives = info.get("lives")
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if (monitor := self._monitor) is None:
            return self.env.step(action)
        monitor._played, monitor._paused = True, False
        result = observation, reward, terminated, truncated, info = self.env.step(action)
        if type(info) is not dict:
            _check_info(info)
        lives, monitor._lives = monitor._lives, info.get("lives")
        if terminated or truncated:
            info = self._end(monitor, info, None if truncated else lives)
        elif monitor._held is not None and monitor._reported:
            monitor._reported = False  # The ending is hidden. Its row counts only if a wrapper resets the env next.
            info = {key: value for key, value in info.items() if key != "episode"}
        return result if monitor._infos_as_released else (observation, reward, terminated, truncated, info)

    def _end(self, monitor: Monitor, info: dict[str, Any], lives_before: Any) -> dict[str, Any]:
        if not monitor._reported and monitor._played:  # Else a wrapper has reset the env, and the row is written.
            sb3_resumes = not all(getattr(layer, games.HAS_SB3_LIVES, True) for layer in layers(self.env))
            if monitor._paused or sb3_resumes or games.resumes_game(self.env):
                monitor._paused, monitor._held = True, None
                return info
            monitor._report(info)
            lives: Any = monitor._lives
            if isinstance(lives, Real) and isinstance(lives_before, Real) and 0 < float(lives) < float(lives_before):
                monitor._paused, monitor._reported = True, False  # The next reset shows whether the game goes on.
        if monitor._held is None or not monitor._reported:
            return info
        return {**(info if is_report(info.get("episode")) else set_aside(info)), "episode": monitor._release(info)}


def header_facts(env: gymnasium.Env) -> dict[str, Any]:
    """What a log's header says about the env, beside its id."""
    base: Any = env.unwrapped
    if not any(kind.__module__ == "ale_py.env" for kind in type(base).__mro__):
        return {"atari": False}
    config = env.get_wrapper_attr(games.ATARI_PROTOCOL) if env.has_wrapper_attr(games.ATARI_PROTOCOL) else None
    facts = {"atari": str(config or "custom"), "sticky": round(base.ale.getFloat("repeat_action_probability"), 6)}
    if config is None:
        unskipped = all(type(layer).__module__ == "gymnasium.wrappers.common" for layer in layers(env)[:-1])
    else:
        unskipped = config.frame_skip in (None, 1)
    return {**facts, "unit": "frames" if unskipped and base._frameskip == 1 else "steps"}


def _check_info(info: Any) -> None:
    if not isinstance(info, dict):
        raise TypeError(f"The info must be a dict, but it is {info!r:.80}.") from None
