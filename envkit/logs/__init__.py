"""Writing, reading and plotting Monitor logs. pandas and matplotlib are loaded only by the calls that need them."""

from envkit.logs.episodes import Episode, finished_episodes
from envkit.logs.plotting import plot_results
from envkit.logs.reader import load_results

__all__ = ["Episode", "finished_episodes", "load_results", "plot_results"]
