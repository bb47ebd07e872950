"""Envs with several agents, in PettingZoo's API."""

from envkit.multi.opponents import AgainstOpponents

__all__ = ["AgainstOpponents"]
