import numpy as np
import pytest

from envkit.atari import ATARI_5, ATARI_57, ATARI_100K, find_game, human_normalized


def test_the_lists_name_real_games():
    assert [len(set(games)) for games in (ATARI_57, ATARI_100K, ATARI_5)] == [57, 26, 5]
    assert {*ATARI_100K, *ATARI_5} < set(ATARI_57)
    for game in ATARI_57:
        assert human_normalized(find_game(game).spec.id, 7) == human_normalized(game, 7)


@pytest.mark.parametrize(
    ("name", "random", "human"),
    [
        ("Ms. Pac-Man", 307.3, 6951.6),
        ("Montezuma's Revenge", 0, 4753.3),
        ("Q*bert", 163.9, 13455),
        ("ale_py:ALE/Pong-v5", -20.7, 14.6),
        ("VideoPinballNoFrameskip-v4", 16256.9, 17667.9),
    ],
)
def test_random_play_is_0_and_the_human_is_1(name, random, human):
    assert human_normalized(name, human) == 1 and type(human_normalized(name, human)) is float
    np.testing.assert_array_equal(human_normalized(name, [[random, human]]), [[0, 1]])


@pytest.mark.parametrize(("name", "hint"), [("Brekout", "'breakout'"), ("Tetris", "57"), ("MinAtar/Breakout-v1", "57")])
def test_a_game_without_a_human_score(name, hint):
    with pytest.raises(ValueError, match=hint):
        human_normalized(name, 1)
