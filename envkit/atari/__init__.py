"""Atari games: their names, the preprocessing protocols, and a fused path that gives the same bits faster."""

from envkit.atari.assembly import build
from envkit.atari.config import PROTOCOLS, AtariConfig
from envkit.atari.names import Game, find_game, game_names
from envkit.atari.suites import ATARI_5, ATARI_57, ATARI_100K, human_normalized

__all__ = [
    "ATARI_5",
    "ATARI_57",
    "ATARI_100K",
    "PROTOCOLS",
    "AtariConfig",
    "Game",
    "build",
    "find_game",
    "game_names",
    "human_normalized",
]
