"""Writing, reading and plotting Monitor logs. pandas, SciPy and matplotlib are loaded only where they are needed."""

from envkit.logs.aggregates import aggregate
from envkit.logs.episodes import Episode, finished_episodes
from envkit.logs.plotting import plot_results
from envkit.logs.reader import load_results
from envkit.logs.writer import same_start

__all__ = ["Episode", "aggregate", "finished_episodes", "load_results", "plot_results", "same_start"]
