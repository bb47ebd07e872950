"""Checks, scripted envs and Hypothesis strategies for testing wrappers, vector envs and snapshots.

Hypothesis is loaded only by running a check or importing `envkit.testing.strategies`, so workers can build
the scripted envs without it.
"""

from envkit.testing._search import ContractError
from envkit.testing.envs import Count, Rewards, Wander
from envkit.testing.replay import check_snapshot
from envkit.testing.single import check_wrapper
from envkit.testing.vector import check_vector_env

__all__ = ["ContractError", "Count", "Rewards", "Wander", "check_snapshot", "check_vector_env", "check_wrapper"]
