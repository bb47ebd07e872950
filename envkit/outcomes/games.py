"""Whole-game scoring: how the layers of one env agree on what a game is.

For the agent, an episode may be one life with clipped rewards. A score is that of the whole game, from raw rewards.
A layer takes part by its attributes. One that keeps the score has `current_game` and `finished_game`, as `Monitor`
describes. One that ends an episode at each lost life has `between_lives` and `resumed_game`, as
`EpisodicLife` does.
"""

from typing import Any

import gymnasium

from envkit.introspection.layers import layers

Totals = tuple[float, int]  # A game's raw score, and its length in agent steps.

# The attributes by which layers are recognised. These can be asked for in other libraries' workers too.
KEEPS_SCORE = "finished_game"
HAS_LIVES = "between_lives"
RESUMED = "resumed_game"
HAS_SB3_LIVES = "was_real_done"  # Stable-Baselines3's and CleanRL's EpisodicLifeEnv: the opposite of `between_lives`.
ATARI_PROTOCOL = "atari_config"  # It keeps the score, and continues a game only through a wrapper with lives.
NEW_GAME = {HAS_LIVES: False, HAS_SB3_LIVES: True}  # With these values, the next reset starts a new game.


def score_keeper(env: gymnasium.Env[Any, Any]) -> Any:
    """Return the outermost layer of `env` that keeps the totals of whole games, if there is one."""
    return next((layer for layer in layers(env) if hasattr(layer, KEEPS_SCORE)), None)


def finished_game(env: gymnasium.Env[Any, Any]) -> Totals | None:
    """Return the totals of a game that ended in the latest step or reset, if a layer keeps them."""
    keeper = score_keeper(env)
    return None if keeper is None else keeper.finished_game


def resumes_game(env: gymnasium.Env[Any, Any], seed: int | None = None) -> bool:
    """Return whether `env.reset(seed=seed)` would now go on with the next life of a game."""
    return seed is None and any(getattr(layer, HAS_LIVES, False) for layer in layers(env))


def abandon_game(env: gymnasium.Env[Any, Any]) -> None:
    """Make the next reset start a new game, even straight after a lost life."""
    for layer in layers(env):
        if hasattr(layer, HAS_LIVES):
            layer.between_lives = False


def clear_score(env: gymnasium.Env[Any, Any]) -> None:
    """Count the game's score from 0 again. The Atari protocols keep it beneath the frame skip, as `game_score`."""
    for layer in layers(env)[:-1]:
        if hasattr(layer, "game_score"):
            layer.game_score = 0.0


def game_goes_on(env: gymnasium.Env[Any, Any]) -> bool:
    """Return whether the termination that `env` has just returned leaves its score keeper's game unfinished."""
    keeper = score_keeper(env)
    if keeper is None or keeper.finished_game is not None:
        return False
    if not env.has_wrapper_attr(ATARI_PROTOCOL):
        return True
    # A protocol does not see a wrapper around it end the game, so only a lost life counts.
    return resumes_game(env) or not all(getattr(layer, HAS_SB3_LIVES, True) for layer in layers(env))
