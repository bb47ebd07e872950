"""Which monitor reports each env's episodes, so that an env's own `info["episode"]` is never taken for a report."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import sub_envs
from envkit.outcomes import games

Info = Mapping[str, Any]


class MonitorKind(NamedTuple):
    """`mark` is an attribute that only this kind has. `score` holds its current episode's return, or its rewards."""

    mark: str
    score: str


ENVKIT = MonitorKind("reports_episodes", "episode_return")
GYMNASIUM = MonitorKind("return_queue", "episode_returns")  # RecordEpisodeStatistics
SB3 = MonitorKind("get_episode_rewards", "rewards")
MONITORS = (ENVKIT, GYMNASIUM, SB3)


class Resumes(Enum):
    """After which terminations a reset continues the game."""

    NEVER = 0
    AFTER_A_LIFE = 1  # envkit's EpisodicLife.
    UNTIL_GAME_OVER = 2  # Stable-Baselines3's EpisodicLifeEnv, or a user's own score keeper.


class Scoring(NamedTuple):
    """How one env of a vector env is scored.

    Attributes:
        monitor: The kind of monitor inside the env, if it has one.
        resumes: Whether its episodes may be only parts of a game.
        reports_in_resets: Whether that monitor's report can arrive in the info of a reset.
        vector_monitor: Whether a wrapper of the vector env reports episodes.
        raw: False if only such a wrapper reports, and it sums normalised rewards.
    """

    monitor: MonitorKind | None = None
    resumes: Resumes = Resumes.NEVER
    reports_in_resets: bool = False
    vector_monitor: bool = False
    raw: bool = True

    @property
    def monitored(self) -> bool:
        """Whether anything reports this env's episodes."""
        return self.monitor is not None or self.vector_monitor

    def report(self, info: Info, last_info: Info | None) -> Info | None:
        """Return the report that a step or a reset brought for this env, if any. The env's own monitor comes first.

        Args:
            info: The env's row of the infos.
            last_info: If its episode has just ended, the last info: `info["final_info"]` in same-step mode, and
                `info` itself in the others.
        """
        places = [info] if self.reports_in_resets else []
        if last_info is not None and self.monitored:
            places.insert(0, info if self.monitor is None else last_info)
        return next((place["episode"] for place in places if is_report(place.get("episode"))), None)


def is_report(value: Any) -> bool:
    """Return whether `value` has the form of a monitor's report."""
    return isinstance(value, Mapping) and "r" in value and "l" in value


def counts_episode(layer: Any) -> bool:
    """Return whether this one layer keeps totals of the episode or the game under way."""
    return any(hasattr(layer, name) for name in (games.KEEPS_SCORE, *(kind.mark for kind in MONITORS)))


def _is_vector_monitor(layer: Any) -> bool:
    """Return whether this one vector wrapper reports under "episode"."""
    if isinstance(layer, RecordEpisodeStatistics):
        return layer._stats_key == "episode"
    return hasattr(layer, ENVKIT.mark)


def scoring(envs: VectorEnv) -> list[Scoring]:
    """Return how each row of a Gymnasium vector env is scored. This asks the envs, so keep the result."""
    try:
        inside = survey(sub_envs(envs).call)
    except NotImplementedError:
        inside = [Scoring()]
    around = [layer for layer in layers(envs)[:-1] if _is_vector_monitor(layer)]
    # Gymnasium's reports stand where a reset's would in same-step mode, and are of single lives.
    clear = not any(isinstance(layer, RecordEpisodeStatistics) for layer in around)
    beneath = layers(around[-1]) if around else []
    scaled = any(hasattr(layer, "raw_rewards") or isinstance(layer, NormalizeReward) for layer in beneath)
    rows = [
        Scoring(*each[:2], each.reports_in_resets and clear, bool(around), each.monitor is not None or not scaled)
        for each in inside
    ]
    return [each for each in rows for _ in range(envs.num_envs // len(rows))]


def survey(call: Callable[..., Sequence[Any]]) -> list[Scoring]:
    """Return how each env is scored, given its vector env's `call(method, *args, indices=None)`."""
    names = [*(kind.mark for kind in MONITORS), *games.NEW_GAME, games.KEEPS_SCORE, games.ATARI_PROTOCOL]
    found = []
    for index, answers in enumerate(zip(*(call("has_wrapper_attr", name) for name in names), strict=True)):
        has = dict(zip(names, answers, strict=True))
        if has[GYMNASIUM.mark]:  # It can be told to report under another key.
            has[GYMNASIUM.mark] = call("get_wrapper_attr", "_stats_key", indices=[index])[0] == "episode"
        monitor = next((kind for kind in MONITORS if has[kind.mark]), None)
        resumes = Resumes.AFTER_A_LIFE if has[games.HAS_LIVES] else Resumes.NEVER
        if has[games.HAS_SB3_LIVES] or (has[games.KEEPS_SCORE] and not has[games.ATARI_PROTOCOL]):
            resumes = Resumes.UNTIL_GAME_OVER
        # EpisodicLife passes on the report of a game that ends in the steps which its reset takes.
        found.append(Scoring(monitor, resumes, monitor is ENVKIT or (monitor is not None and has[games.HAS_LIVES])))
    return found
