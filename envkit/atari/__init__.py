"""Atari games: their names, the preprocessing protocols, and a fused path that gives the same bits faster."""

from envkit.atari.assembly import build
from envkit.atari.config import PROTOCOLS, AtariConfig
from envkit.atari.names import Game, find_game, game_names

__all__ = ["PROTOCOLS", "AtariConfig", "Game", "build", "find_game", "game_names"]
