"""One episode log for a whole vector env."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.infos import info_row
from envkit.introspection import games
from envkit.introspection.layers import layers
from envkit.introspection.monitors import Info, Scoring, scoring
from envkit.introspection.sub_envs import sub_envs, task_ids
from envkit.logs.episodes import set_aside
from envkit.logs.writer import LogWriter, checked_keywords
from envkit.vec.wrappers.base import Infos, Step, VecWrapper


class VecMonitor(VecWrapper):
    """Logs the episodes of all envs to one file, and reports each as `{"r", "l", "t"}` in `infos["episode"]`.

    If an env already has a monitor (envkit's, Gymnasium's or Stable-Baselines3's), its episode statistics are used,
    so the log holds whole games and raw scores even if lives are episodes and rewards are clipped. For other envs,
    the rewards that reach this wrapper are summed, so put it inside `VecNormalize`. An episode cut short by a reset or
    a restart is not logged. ALE's `AtariVectorEnv` clips rewards by default: to log scores, build it with
    `reward_clipping=False` and `episodic_life=False`. envkit's own Atari envs need `monitor=True`, or it warns.

    Reports are masked by `infos["_episode"]`, and in same-step mode stand in `infos["final_info"]` too. Whatever an
    env itself puts under "episode" moves to "env_episode". The log of multi-agent envs gets an `agent` column, and
    that of several tasks an `env_id` column.

    Args:
        envs: Any vector env, in any autoreset mode.
        path: As for `Monitor`. None writes no file. Keep it out of the envs' own `log_dir`, or loading that folder
            counts each episode twice.
        info_keywords: Keys of an episode's last info that become extra columns.

    Raises:
        LogError: The log cannot be written, now or when an episode ends.
    """

    reports_episodes = _needs_arrays = _reuses_no_array = True

    def __init__(
        self, envs: VectorEnv, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        super().__init__(envs)
        self._scoring = scoring(envs)
        self._nested = any(isinstance(layer, VecMonitor) for layer in layers(envs))
        _warn_of_clipped_lives(envs, self._scoring)
        ids = task_ids(envs)
        self._labels = {} if self.agents is None else {"agent": self.agents}
        if len(set(ids)) > 1:
            self._labels["env_id"] = ids
        keywords = checked_keywords(info_keywords)
        keywords += tuple(label for label in self._labels if label not in keywords)
        self._writer = LogWriter(path, None if "env_id" in self._labels else ids[0], keywords)
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, np.int64)

    @property
    def path(self) -> str | None:
        """The file that is being written."""
        return self._writer.path

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        self._returns[mask] = self._lengths[mask] = 0
        return observations, self._report(infos, mask, np.zeros_like(mask)) if "episode" in infos else infos

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        played = self._moves.moved
        np.add(self._returns, rewards, self._returns, where=played)
        self._lengths += self._moves.acted
        over = mask & np.logical_or(terminations, truncations)
        if "episode" in infos or 1 in over.tobytes():  # Several times as fast as `any`.
            try:
                infos = self._report(infos, mask, over)
            finally:
                self._returns[over] = self._lengths[over] = 0
        return observations, rewards, terminations, truncations, infos

    def envkit_snapshot(self) -> dict[str, Any]:
        """The totals of the episodes under way, and where the log ends."""
        return {"returns": self._returns.copy(), "lengths": self._lengths.copy(), "log": self._writer.position()}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Go on from the saved totals, and take the log back if it is the one that the snapshot saw."""
        self._returns, self._lengths = state["returns"].copy(), state["lengths"].copy()
        self._writer.rewind(state.get("log"))

    def _report(self, infos: Infos, moved: np.ndarray, over: np.ndarray) -> Infos:
        """Log the episodes that are `over`, and the games that ended inside a reset. Return the new infos."""
        same_step = self.autoreset_mode is AutoresetMode.SAME_STEP
        cut_short = self._moves.failed
        rows: dict[int, Info] = {}
        at_top: dict[int, Info] = {}  # The reports of inner monitors, by where they stand.
        in_final: dict[int, Info] = {}
        for index in np.flatnonzero(moved if "episode" in infos else over).tolist():
            how = self._scoring[index]
            if not (over[index] or how.reports_in_resets):
                continue
            info = info_row(infos, index)
            last = info.get("final_info", {}) if same_step and over[index] else info
            if (report := how.report(info, last if over[index] else None)) is not None:
                (at_top if report is info.get("episode") else in_final)[index] = report
            elif over[index] and not (how.monitored or cut_short[index]) and self._lengths[index]:
                report = {"r": self._returns[index], "l": self._lengths[index]}
            else:
                continue
            labels = {name: values[index] for name, values in self._labels.items()}
            columns = {**report, **last} if how.monitored else {**set_aside(last), **last}
            rows[index] = self._writer.write(report["r"], report["l"], {**columns, **labels})
        if self._nested:
            return infos
        infos = _with_reports(infos, rows, at_top, len(over))
        if same_step and isinstance(infos.get("final_info"), dict):
            infos["final_info"] = _with_reports(infos["final_info"], rows, in_final, len(over))
        return infos


def _with_reports(infos: Infos, rows: dict[int, Info], present: dict[int, Info], n: int) -> Infos:
    """Return a copy of `infos` with `rows` under "episode". Reports `present` there stay, and other values move."""
    if "episode" not in infos:
        infos = set_aside(infos, batched=True)
    others = np.array(infos.get("_episode", np.full(n, "episode" in infos)))
    others[list(present)] = False
    infos = set_aside({**infos, "_episode": others}, batched=True) if others.any() else dict(infos)
    if rows:
        mask = np.zeros(n, bool)
        mask[list(rows)] = True
        column = dict(infos.get("episode", {}))
        for key, dtype in (("r", np.float64), ("l", np.int64), ("t", np.float64)):
            column[key], column[f"_{key}"] = np.zeros(n, dtype), mask.copy()
            for index, row in rows.items():
                column[key][index] = present.get(index, row).get(key, row[key])
        infos.update(episode=column, _episode=mask)
    return infos


def _warn_of_clipped_lives(envs: VectorEnv, rows: list[Scoring]) -> None:
    inside = sub_envs(envs)
    try:
        atari = inside.call("has_wrapper_attr", games.ATARI_PROTOCOL)
    except NotImplementedError:
        return
    bare = [index for index, has in enumerate(atari) if has and not rows[index].monitored]
    configs = inside.get_attr(games.ATARI_PROTOCOL, bare) if bare else ()
    if any(config.episodic_life or config.clip_reward for config in configs):
        warnings.warn(
            "These envs clip rewards or end an episode at each lost life, and have no Monitor inside, so VecMonitor "
            "will not log the games' scores. Build them with monitor=True.",
            stacklevel=3,
        )
