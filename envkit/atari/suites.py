"""The usual sets of Atari games, and the random and human scores that results are normalised by.

The scores are those tabulated in DeepMind's DQN Zoo (`atari_data.py`, github.com/google-deepmind/dqn_zoo). Dopamine's
table differs in one place: its random score for Video Pinball is 0.
"""

import difflib
import re
from collections.abc import Sequence
from typing import overload

import numpy as np

RANDOM_AND_HUMAN = {
    "alien": (227.8, 7127.7),
    "amidar": (5.8, 1719.5),
    "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3),
    "asteroids": (719.1, 47388.7),
    "atlantis": (12850.0, 29028.1),
    "bank_heist": (14.2, 753.1),
    "battle_zone": (2360.0, 37187.5),
    "beam_rider": (363.9, 16926.5),
    "berzerk": (123.7, 2630.4),
    "bowling": (23.1, 160.7),
    "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5),
    "centipede": (2090.9, 12017.0),
    "chopper_command": (811.0, 7387.8),
    "crazy_climber": (10780.5, 35829.4),
    "defender": (2874.5, 18688.9),
    "demon_attack": (152.1, 1971.0),
    "double_dunk": (-18.6, -16.4),
    "enduro": (0.0, 860.5),
    "fishing_derby": (-91.7, -38.7),
    "freeway": (0.0, 29.6),
    "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5),
    "gravitar": (173.0, 3351.4),
    "hero": (1027.0, 30826.4),
    "ice_hockey": (-11.2, 0.9),
    "jamesbond": (29.0, 302.8),
    "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5),
    "kung_fu_master": (258.5, 22736.3),
    "montezuma_revenge": (0.0, 4753.3),
    "ms_pacman": (307.3, 6951.6),
    "name_this_game": (2292.3, 8049.0),
    "phoenix": (761.4, 7242.6),
    "pitfall": (-229.4, 6463.7),
    "pong": (-20.7, 14.6),
    "private_eye": (24.9, 69571.3),
    "qbert": (163.9, 13455.0),
    "riverraid": (1338.5, 17118.0),
    "road_runner": (11.5, 7845.0),
    "robotank": (2.2, 11.9),
    "seaquest": (68.4, 42054.7),
    "skiing": (-17098.1, -4336.9),
    "solaris": (1236.3, 12326.7),
    "space_invaders": (148.0, 1668.7),
    "star_gunner": (664.0, 10250.0),
    "surround": (-10.0, 6.5),
    "tennis": (-23.8, -8.3),
    "time_pilot": (3568.0, 5229.2),
    "tutankham": (11.4, 167.6),
    "up_n_down": (533.4, 11693.2),
    "venture": (0.0, 1187.5),
    "video_pinball": (16256.9, 17667.9),
    "wizard_of_wor": (563.5, 4756.5),
    "yars_revenge": (3092.9, 54576.9),
    "zaxxon": (32.5, 9173.3),
}

ATARI_57 = tuple(RANDOM_AND_HUMAN)
"""The 57 games of the full Atari benchmark."""

ATARI_100K = (
    "alien", "amidar", "assault", "asterix", "bank_heist", "battle_zone", "boxing", "breakout", "chopper_command",
    "crazy_climber", "demon_attack", "freeway", "frostbite", "gopher", "hero", "jamesbond", "kangaroo", "krull",
    "kung_fu_master", "ms_pacman", "pong", "private_eye", "qbert", "road_runner", "seaquest", "up_n_down",
)  # fmt: skip
"""The 26 games of the Atari 100k benchmark."""

ATARI_5 = ("battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert")
"""The five games of Atari-5 (Aitchison et al., 2023)."""

_GAMES = {game.replace("_", ""): game for game in ATARI_57}
_GAMES |= {"montezumasrevenge": "montezuma_revenge", "upanddown": "up_n_down"}
_ID = re.compile(r"(?:[\w.]+:)?(?:ale[/_-])?([^/]*?)(?:-ram)?(?:noframeskip|deterministic)?(?:-v\d+)?")


def suite_game(name: str) -> str | None:
    """Return the game of `ATARI_57` that `name` spells, or None. It works without ale-py, as reading logs should."""
    match = _ID.fullmatch(name.strip().lower())
    return _GAMES.get(re.sub(r"[\W_]", "", match[1])) if match else None


@overload
def human_normalized(game: str, score: float) -> float: ...
@overload
def human_normalized(game: str, score: np.ndarray | Sequence[float]) -> np.ndarray: ...
def human_normalized(game: str, score: float | np.ndarray | Sequence[float]) -> float | np.ndarray:
    """Return `(score - random) / (human - random)`: 0 for random play and 1 for the human score.

    Args:
        game: One of `ATARI_57`, in any spelling: `"ms_pacman"`, `"Ms. Pac-Man"`, `"ALE/MsPacman-v5"`.
        score: The raw score of a whole game, or an array of them.

    Raises:
        ValueError: The game has no reference scores.
    """
    if not isinstance(game, str):
        raise TypeError(f"game must be a name such as 'breakout', not {game!r}. The order is (game, score).")
    found = suite_game(game)
    if found is None:
        near = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(game.lower(), ATARI_57, 1, 0.7))
        raise ValueError(f"{game!r} has no human score: only the games of envkit.atari.ATARI_57 do.{near}")
    scores = np.asarray(score)
    if scores.dtype.kind not in "iuf":
        raise TypeError(f"score must be a number or an array of numbers, not {score!r:.60}.")
    random, human = RANDOM_AND_HUMAN[found]
    normalized = (scores.astype(np.float64) - random) / (human - random)
    return normalized if scores.ndim else float(normalized)
