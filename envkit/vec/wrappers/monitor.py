"""One episode log for a whole vector env."""

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import attributes, rows_per_env, task_ids
from envkit.logs.episodes import set_aside
from envkit.logs.file import file_name
from envkit.logs.writer import LogWriter, checked_keywords
from envkit.outcomes import games
from envkit.outcomes.record import Outcome
from envkit.outcomes.scoring import ENVKIT, Info
from envkit.vec.memory.infos import batch_infos
from envkit.vec.wrappers.base import Infos, VecWrapper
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
        self._check_inside(path)
        self._nested = any(isinstance(layer, VecMonitor) for layer in layers(envs))
        facts: dict[str, Any] = {}
        with suppress(NotImplementedError):  # Some vector envs hold no separate envs, or run no function in them.
            first, *others = self.apply(header_facts) if path is not None else [{}]
            ours = self._decoder.scoring[0].monitor == ENVKIT  # Otherwise the unit depends on where the monitor is.
            facts = {k: v for k, v in first.items() if all(v == o.get(k) for o in others) and (ours or k != "unit")}
        ids = task_ids(envs)
        self._labels = {} if self.agents is None else {"agent": self.agents}
        if len(set(ids)) > 1:
            self._labels["env_id"] = ids
        keywords = checked_keywords(info_keywords)
        keywords += tuple(label for label in self._labels if label not in keywords)
        self._writer = LogWriter(path, None if "env_id" in self._labels else ids[0], keywords, facts)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, np.int64)

    @property
    def path(self) -> str | None:
        """The file that is being written."""
        return self._writer.path

    def envkit_snapshot(self) -> dict[str, Any]:
        """The totals of the episodes under way, and where the log ends."""
        return {"returns": self._returns, "lengths": self._lengths, "log": self._writer.position()}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Go on from the saved totals, and take the log back if it is the one that the snapshot saw."""
        self._returns, self._lengths = state["returns"], state["lengths"]
        self._writer.rewind(state.get("log"))

    def _after_either(self, *result: Any) -> Any:
        outcome = self._outcome(result)
        np.add(self._returns, outcome.rewards, self._returns, where=outcome.moved)
        self._lengths += outcome.acted
        if outcome.is_step and not outcome.ended_rows and "episode" not in outcome.infos:
            return result
        infos, reports, found = outcome.infos, self._log(outcome), outcome.reports
        self._returns[outcome.ended | outcome.reset] = self._lengths[outcome.ended | outcome.reset] = 0
        if self._nested:
            return result
        lasts = outcome.last_infos if outcome.hides_last else {}
        in_final = {i for i in found if i in lasts and found[i] is lasts[i].get("episode")}
        infos = self._with_reports(infos, reports, found.keys() - in_final)
        if lasts and isinstance(infos.get("final_info"), dict):
            infos["final_info"] = self._with_reports(infos["final_info"], reports, in_final)
        return *result[:-1], infos

    def _log(self, outcome: Outcome) -> dict[int, Info]:
        """Log the episodes that ended, and the games that ended inside a reset. Return each one's report."""
        reports: dict[int, Info] = {}
        for index in sorted({*outcome.ended_rows, *outcome.reports}):
            last, report = outcome.last_infos.get(index) or outcome.info(index), outcome.reports.get(index)
            monitored = self._decoder.scoring[index].monitored
            if not monitored and self._lengths[index] and not outcome.failed[index]:
                report = {"r": self._returns[index], "l": self._lengths[index]}
            if report is not None:
                labels = {name: values[index] for name, values in self._labels.items()}
                columns = {**(report if monitored else set_aside(last)), **last, **labels}
                row = self._writer.write(report["r"], report["l"], columns)
                reports[index] = {**report, "r": row["r"], "l": row["l"], "t": report.get("t", row["t"])}
        return reports

    def _with_reports(self, infos: Infos, reports: dict[int, Info], replaced: set[int]) -> Infos:
        """Return `infos` with `reports` under "episode". What stood there moves, except in the rows `replaced`."""
        if "episode" in infos:
            infos = {**infos, "_episode": np.array(infos.get("_episode", np.ones(self.num_envs, bool)))}
            infos["_episode"][list(replaced)] = False
            if not infos["_episode"].any():
                del infos["episode"], infos["_episode"]
        rows = [(index, {"episode": report}) for index, report in reports.items()]
        return set_aside(infos, batched=True) | batch_infos(rows, self.num_envs)

    def _check_inside(self, path: str | os.PathLike[str] | None) -> None:
        monitored = [each.monitored for each in self._decoder.scoring[:: rows_per_env(self)]]
        protocols = attributes(self, games.ATARI_PROTOCOL).items()
        if any((config.episodic_life or config.clip_reward) and not monitored[i] for i, config in protocols):
            warnings.warn(
                "These envs clip rewards or end an episode at each lost life, and have no Monitor inside, so "
                "VecMonitor will not log the games' scores. Build them with monitor=True.",
                stacklevel=3,
            )
        logs = attributes(self, "log_path").items() if isinstance(path, str | os.PathLike) else ()
        if any(log and monitored[i] and _folder(log) == _folder(path) for i, log in logs):
            raise ValueError(
                f"The envs already log to {_folder(path)}, so it would hold each episode twice. Give VecMonitor "
                "another folder, or build the envs without log_dir."
            )


def _folder(log: Any) -> str:
    return os.path.dirname(file_name(os.fspath(log)))
