"""One episode log for a whole vector env."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import sub_envs, task_ids
from envkit.logs.episodes import set_aside
from envkit.logs.file import file_name
from envkit.logs.writer import LogWriter, checked_keywords
from envkit.outcomes import games
from envkit.outcomes.record import Outcome
from envkit.outcomes.scoring import ENVKIT, Info
from envkit.vec.wrappers.base import Infos, Step, VecWrapper
from envkit.wrappers.monitor import header_facts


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
        path: As for `Monitor`. The envs' own `log_dir` is refused, because it would hold each episode twice.
        info_keywords: Keys of an episode's last info that become extra columns.
    """

    reports_episodes = _needs_arrays = _reuses_no_array = True

    def __init__(
        self, envs: VectorEnv, path: str | os.PathLike[str] | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        super().__init__(envs)
        self._nested = any(isinstance(layer, VecMonitor) for layer in layers(envs))
        facts: dict[str, Any] = {}
        with suppress(NotImplementedError):  # Some vector envs hold no separate envs, or run no function in them.
            self._check_inside(path)
            first, *others = sub_envs(envs).apply(header_facts) if path is not None else [{}]
            ours = self._decoder.scoring[0].monitor is ENVKIT  # Otherwise the unit depends on where the monitor is.
            facts = {k: v for k, v in first.items() if all(v == o.get(k) for o in others) and (ours or k != "unit")}
        ids = task_ids(envs)
        self._labels = {} if self.agents is None else {"agent": self.agents}
        if len(set(ids)) > 1:
            self._labels["env_id"] = ids
        keywords = checked_keywords(info_keywords)
        keywords += tuple(label for label in self._labels if label not in keywords)
        self._writer = LogWriter(path, None if "env_id" in self._labels else ids[0], keywords, facts)
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, np.int64)

    @property
    def path(self) -> str | None:
        """The file that is being written."""
        return self._writer.path

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        self._returns[mask] = self._lengths[mask] = 0
        return observations, self._report(self.outcome(observations, infos)) if "episode" in infos else infos

    def after_step(
        self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Infos, mask: np.ndarray
    ) -> Step:
        np.add(self._returns, rewards, self._returns, where=self._moves.moved)
        self._lengths += self._moves.acted
        if "episode" in infos or 1 in np.logical_or(terminations, truncations).tobytes():  # Faster than `any`.
            infos = self._report(self.outcome(observations, rewards, terminations, truncations, infos))
        return observations, rewards, terminations, truncations, infos

    def envkit_snapshot(self) -> dict[str, Any]:
        """The totals of the episodes under way, and where the log ends."""
        return {"returns": self._returns, "lengths": self._lengths, "log": self._writer.position()}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Go on from the saved totals, and take the log back if it is the one that the snapshot saw."""
        self._returns, self._lengths = state["returns"], state["lengths"]
        self._writer.rewind(state.get("log"))

    def _report(self, outcome: Outcome) -> Infos:
        """Log the episodes that ended, and the games that ended inside a reset. Return the new infos."""
        infos, reports, rows = outcome.infos, outcome.reports, dict[int, Info]()
        for index in sorted({*outcome.ended_rows, *reports}):
            last, report = outcome.last_infos.get(index) or outcome.info(index), reports.get(index)
            monitored = self._decoder.scoring[index].monitored
            if not monitored and self._lengths[index] and not outcome.failed[index]:
                report = {"r": self._returns[index], "l": self._lengths[index]}
            if report is not None:
                labels = {name: values[index] for name, values in self._labels.items()}
                columns = {**(report if monitored else set_aside(last)), **last, **labels}
                rows[index] = self._writer.write(report["r"], report["l"], columns)
        self._returns[outcome.ended] = self._lengths[outcome.ended] = 0
        if self._nested:
            return infos
        finals = (outcome.ended & outcome.began).nonzero()[0].tolist()  # Their last infos stand apart.
        in_final = {
            i: reports[i] for i in finals if i in reports and reports[i] is outcome.last_infos[i].get("episode")
        }
        infos = _with_reports(infos, rows, {i: reports[i] for i in reports if i not in in_final}, self.num_envs)
        if finals and isinstance(infos.get("final_info"), dict):
            infos["final_info"] = _with_reports(infos["final_info"], rows, in_final, self.num_envs)
        return infos

    def _check_inside(self, path: str | os.PathLike[str] | None) -> None:
        inside, scoring = sub_envs(self.env), self._decoder.scoring

        def values(name: str, monitored: bool) -> tuple[Any, ...]:
            has = inside.call("has_wrapper_attr", name)
            chosen = [
                i for i in range(len(has)) if has[i] and scoring[i * len(scoring) // len(has)].monitored == monitored
            ]
            return inside.get_attr(name, chosen) if chosen else ()

        if any(config.episodic_life or config.clip_reward for config in values(games.ATARI_PROTOCOL, False)):
            warnings.warn(
                "These envs clip rewards or end an episode at each lost life, and have no Monitor inside, so "
                "VecMonitor will not log the games' scores. Build them with monitor=True.",
                stacklevel=3,
            )
        if isinstance(path, str | os.PathLike):
            folder = os.path.dirname(file_name(os.fspath(path)))
            if any(log and os.path.dirname(file_name(os.fspath(log))) == folder for log in values("log_path", True)):
                raise ValueError(
                    f"The envs already log to {folder}, so it would hold each episode twice. Give VecMonitor another "
                    "folder, or build the envs without log_dir."
                )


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
