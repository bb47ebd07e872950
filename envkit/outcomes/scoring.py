"""Which monitor reports each env's episodes, so that an env's own `info["episode"]` is never taken for a report."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gymnasium.wrappers.vector import NormalizeReward, RecordEpisodeStatistics

from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import attributes, envs_with, rows_per_env
from envkit.outcomes import games

Info = Mapping[str, Any]

# Each kind of monitor is known by an attribute that only it has.
ENVKIT, GYMNASIUM, SB3 = "reports_episodes", "return_queue", "get_episode_rewards"
# Where each keeps its current episode's return, or its rewards.
MONITORS = {ENVKIT: "episode_return", GYMNASIUM: "episode_returns", SB3: "rewards"}


class Scoring(NamedTuple):
    """How one env of a vector env is scored.

    Attributes:
        monitor: The kind of monitor inside the env, if it has one.
        resumes: Whether its episodes may be only parts of a game.
        always_resumes: Whether any termination before the game is over is such a part, and not just a lost life.
        reports_in_resets: Whether that monitor's report can arrive in the info of a reset.
        vector_monitor: Whether a wrapper of the vector env reports episodes.
        raw: False if only such a wrapper reports, and it sums normalised rewards.
    """

    monitor: str | None
    resumes: bool
    always_resumes: bool
    reports_in_resets: bool
    vector_monitor: bool
    raw: bool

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
    return any(hasattr(layer, name) for name in (games.KEEPS_SCORE, *MONITORS))


def scoring(envs: Any) -> list[Scoring]:
    """Return how each row of a vector env is scored. This asks the envs, so keep the result."""
    around = [
        layer
        for layer in layers(envs)[:-1]
        if hasattr(layer, ENVKIT) or (isinstance(layer, RecordEpisodeStatistics) and layer._stats_key == "episode")
    ]
    # Gymnasium's reports stand where a reset's would in same-step mode, and are of single lives.
    clear = not any(isinstance(layer, RecordEpisodeStatistics) for layer in around)
    scaled = bool(around) and scales_rewards(layers(around[-1]))
    names = [*MONITORS, *games.NEW_GAME, games.KEEPS_SCORE, games.ATARI_PROTOCOL]
    holders = {name: set(envs_with(envs, name)) for name in names}
    holders[GYMNASIUM] -= {index for index, key in attributes(envs, "_stats_key").items() if key != "episode"}
    rows, width = [], rows_per_env(envs)
    for row in range(envs.num_envs):
        has = {name for name in names if row // width in holders[name]}
        monitor, lives = next((kind for kind in MONITORS if kind in has), None), games.HAS_LIVES in has
        always = games.HAS_SB3_LIVES in has or (games.KEEPS_SCORE in has and games.ATARI_PROTOCOL not in has)
        # EpisodicLife passes on the report of a game that ends in the steps which its reset takes.
        in_resets = clear and (monitor == ENVKIT or (monitor is not None and lives))
        rows.append(Scoring(monitor, lives or always, always, in_resets, bool(around), bool(monitor) or not scaled))
    return rows


def scales_rewards(stack: list[Any]) -> bool:
    """Return whether one of these layers is envkit's, Gymnasium's or Stable-Baselines3's normaliser."""
    return any(isinstance(each, NormalizeReward) or vars(each).keys() & {"raw_rewards", "ret_rms"} for each in stack)
