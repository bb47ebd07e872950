"""Running a policy for whole episodes: `evaluate` scores it and `collect` keeps what it did."""

from envkit.rollout.collection import collect
from envkit.rollout.comparison import compare
from envkit.rollout.evaluation import Evaluation, evaluate
from envkit.rollout.trajectories import Trajectories, Trajectory

__all__ = ["Evaluation", "Trajectories", "Trajectory", "collect", "compare", "evaluate"]
