"""One episode log for a whole vector env."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from envkit.infos import info_row
from envkit.introspection.layers import layers
from envkit.introspection.monitors import MONITORS
from envkit.introspection.sub_envs import sub_envs
from envkit.logs.episodes import reported_rows
from envkit.logs.writer import LogWriter
from envkit.vec.wrappers.base import Infos, Step, VecWrapper


class VecMonitor(VecWrapper):
    """Logs the episodes of all envs to one file, and reports each as `{"r", "l", "t"}` in `infos["episode"]`.

    An env that has a monitor inside (envkit's, Gymnasium's or Stable-Baselines3's) is taken at its word, so the log
    holds whole games and raw scores even if lives are episodes and rewards are clipped. For other envs, the rewards
    that reach this wrapper are summed. An episode cut short by a reset or a restart is not logged. In same-step
    mode the report is in `infos["final_info"]` too.

    Args:
        envs: Any vector env, in any autoreset mode.
        path: As for `Monitor`. None writes no file.
        info_keywords: Keys of an episode's last info that become extra columns.
    """

    def __init__(
        self, envs: VectorEnv, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        super().__init__(envs)
        self._monitored = _monitored(envs)
        self._writer = LogWriter(path, _env_id(envs), info_keywords)
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, np.int64)

    @property
    def path(self) -> str | None:
        """The file that is being written."""
        return self._writer.path

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        self._returns[mask] = self._lengths[mask] = 0
        # A game can end during the reset that follows a lost life.
        reports = {index: report for index, report in reported_rows(infos).items() if mask[index]}
        return observations, self._log(reports, infos)

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        played = mask & ~self.ended
        self._returns += np.where(played, rewards, 0)
        self._lengths += played
        over = mask & np.logical_or(terminations, truncations)
        reports = reported_rows(infos)
        if over.any():
            restarted = np.asarray(infos.get("restarted", False), bool)
            for index in np.flatnonzero(over & played & ~restarted & ~self._monitored).tolist():
                reports.setdefault(index, {"r": self._returns[index], "l": self._lengths[index]})
            self._returns[over] = self._lengths[over] = 0
        return observations, rewards, terminations, truncations, self._log(reports, infos)

    def envkit_snapshot(self) -> dict[str, np.ndarray]:
        """The totals of the episodes under way. The log stays with this object."""
        return {"returns": self._returns.copy(), "lengths": self._lengths.copy()}

    def envkit_restore(self, state: dict[str, np.ndarray]) -> None:
        self._returns, self._lengths = state["returns"].copy(), state["lengths"].copy()

    def _log(self, reports: dict[int, dict[str, Any]], infos: Infos) -> Infos:
        if not reports:
            return infos
        rows = {}
        for index, report in sorted(reports.items()):
            last_info = self._last_info(infos, index) if self._writer.info_keywords else {}
            rows[index] = self._writer.write(report["r"], report["l"], {**report, **last_info})
        infos = self._with_reports(infos, rows)
        if self.autoreset_mode is AutoresetMode.SAME_STEP and isinstance(infos.get("final_info"), dict):
            infos["final_info"] = self._with_reports(infos["final_info"], rows)
        return infos

    def _last_info(self, infos: Infos, index: int) -> dict[str, Any]:
        info = info_row(infos, index)
        return info.get("final_info", info)

    def _with_reports(self, infos: Infos, rows: dict[int, dict[str, Any]]) -> Infos:
        """Return a copy of `infos` with the rows under "episode". What an inner monitor put there stays."""
        known = infos.get("episode", {})
        if not isinstance(known, dict):
            raise ValueError('VecMonitor reports in infos["episode"], but the env uses that key itself. Rename it.')
        had = infos.get("_episode", np.zeros(self.num_envs, bool))
        mask = had.copy()
        mask[list(rows)] = True
        report = dict(known)
        for key, dtype in (("r", np.float64), ("l", np.int64), ("t", np.float64)):
            report[key], report[f"_{key}"] = np.array(known.get(key, np.zeros(self.num_envs)), dtype), mask.copy()
            for index, row in rows.items():
                if not had[index]:
                    report[key][index] = row[key]
        return {**infos, "episode": report, "_episode": mask}


def _monitored(envs: VectorEnv) -> np.ndarray:
    """For each env, whether something inside already reports its episodes."""
    for layer in layers(envs):
        if isinstance(layer, VecMonitor) or (
            isinstance(layer, RecordEpisodeStatistics) and layer._stats_key == "episode"
        ):
            return np.ones(envs.num_envs, bool)
    try:
        inside = sub_envs(envs)
    except NotImplementedError:
        return np.zeros(envs.num_envs, bool)
    monitored = np.zeros(envs.num_envs, bool)
    for kind in MONITORS:
        for index in _having(inside, kind.mark):
            # Gymnasium's can be told to report under another key.
            monitored[index] |= kind.mark != "return_queue" or inside.get_attr("_stats_key", [index]) == ("episode",)
    bare = [index for index in _having(inside, "atari_config") if not monitored[index]]
    configs = inside.get_attr("atari_config", bare) if bare else ()
    if any(config.episodic_life or config.clip_reward for config in configs):
        warnings.warn(
            "These envs clip rewards or end an episode at each lost life, and have no Monitor inside, so VecMonitor "
            "will not log the games' scores. Build them with monitor=True.",
            stacklevel=3,
        )
    return monitored


def _having(inside: Any, name: str) -> list[int]:
    return np.flatnonzero(inside.call("has_wrapper_attr", name)).tolist()


def _env_id(envs: VectorEnv) -> str | None:
    spec = envs.spec
    if spec is None:
        try:
            (spec,) = sub_envs(envs).get_attr("spec", indices=[0])
        except NotImplementedError:
            return None
    return getattr(spec, "id", None)
