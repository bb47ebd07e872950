"""Giving each env its own state of the random generators that it would otherwise share."""

from envkit.seeding.streams import Streams, named_generators, undoing_draws

__all__ = ["Streams", "named_generators", "undoing_draws"]
