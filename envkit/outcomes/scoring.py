"""Which monitor reports each env's episodes, so that an env's own `info["episode"]` is never taken for a report."""

from collections.abc import Mapping
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple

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
        """The report in this env's row of the infos, or in `last_info` if it has ended. Its own monitor's is first."""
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


def scoring(envs: Any) -> list[Scoring]:
    """Return how each row of a vector env is scored. This asks the envs, so keep the result."""
    around = [
        layer
        for layer in layers(envs)[:-1]
        if hasattr(layer, ENVKIT.mark) or (isinstance(layer, RecordEpisodeStatistics) and layer._stats_key == "episode")
    ]
    # Gymnasium's reports stand where a reset's would in same-step mode, and are of single lives.
    clear = not any(isinstance(layer, RecordEpisodeStatistics) for layer in around)
    scaled = bool(around) and scales_rewards(layers(around[-1]))
    rows = []
    for has in _marks(sub_envs(envs)):
        monitor = next((kind for kind in MONITORS if kind.mark in has), None)
        resumes = Resumes.AFTER_A_LIFE if games.HAS_LIVES in has else Resumes.NEVER
        if games.HAS_SB3_LIVES in has or (games.KEEPS_SCORE in has and games.ATARI_PROTOCOL not in has):
            resumes = Resumes.UNTIL_GAME_OVER
        # EpisodicLife passes on the report of a game that ends in the steps which its reset takes.
        in_resets = monitor is ENVKIT or (monitor is not None and games.HAS_LIVES in has)
        rows.append(Scoring(monitor, resumes, in_resets and clear, bool(around), monitor is not None or not scaled))
    return [each for each in rows for _ in range(envs.num_envs // len(rows))]


def scales_rewards(stack: list[Any]) -> bool:
    """Return whether one of these layers is envkit's, Gymnasium's or Stable-Baselines3's normaliser."""
    return any(isinstance(each, NormalizeReward) or vars(each).keys() & {"raw_rewards", "ret_rms"} for each in stack)


def _marks(inside: Any) -> list[set[str]]:
    """The attributes of each env by which its layers are known. They are asked for by name, as all workers allow."""
    names = [*(kind.mark for kind in MONITORS), *games.NEW_GAME, games.KEEPS_SCORE, games.ATARI_PROTOCOL]
    try:
        answers = [inside.call("has_wrapper_attr", name) for name in names]
    except NotImplementedError:
        return [set()]
    found = [set(compress(names, row)) for row in zip(*answers, strict=True)]
    for index, has in enumerate(found):
        if GYMNASIUM.mark in has and inside.get_attr("_stats_key", [index])[0] != "episode":
            has.remove(GYMNASIUM.mark)
    return found
