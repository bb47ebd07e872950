"""Saving an env or a vector env in mid-episode, and going on from there exactly."""

from envkit.snapshots.stack import check_fit, restore, snapshot

__all__ = ["check_fit", "restore", "snapshot"]
