import pickle
import subprocess
import sys

import ale_py
import gymnasium
import pytest

from envkit.atari import find_game, game_names
from tests.atari.references import make


@pytest.mark.parametrize(
    ("id", "registered", "bare"),
    [
        *((name, "ALE/MsPacman-v5", True) for name in ("MsPacman", "ms_pacman", "mspacman", "Ms. Pac-Man")),
        ("Montezuma's Revenge", "ALE/MontezumaRevenge-v5", True),
        ("Yars' Revenge", "ALE/YarsRevenge-v5", True),
        ("Q*bert", "ALE/Qbert-v5", True),
        ("pitfall2", "ALE/Pitfall2-v5", True),
        ("blackjack", "ALE/Blackjack-v5", True),
        *((name, "ALE/Pong-v5", False) for name in ("ALE/Pong-v5", "ALE/Pong", "Pong-v5", "ale_py:ALE/Pong-v5")),
        ("Pong-v0", "Pong-v0", False),
        ("PongNoFrameskip-v4", "PongNoFrameskip-v4", False),
        ("pongnoframeskip", "PongNoFrameskip-v4", False),
        ("PongDeterministic-v4", "PongDeterministic-v4", False),
    ],
)
def test_spellings(id, registered, bare):
    game = pickle.loads(pickle.dumps(find_game(id)))
    assert (game.spec.id, game.bare) == (registered, bare)


@pytest.mark.parametrize(
    "id",
    ["CartPole-v1", "Blackjack", "Blackjack-v1", "Blackjack-v9", "MinAtar/Breakout-v1", "Brekout", "", "no:Pong", len],
)
def test_other_ids_are_not_games(id):
    assert find_game(id) is None


@pytest.mark.parametrize(("id", "text"), [("Pong-v9", "PongNoFrameskip-v4"), ("Pong-ram-v4", "atari='ram'")])
def test_a_variant_that_does_not_exist_gets_those_that_do(id, text):
    if id in gymnasium.registry:
        pytest.skip("This ale-py still registers it.")
    with pytest.raises(ValueError, match=text):
        find_game(id)


def test_a_spec_is_a_game_unless_it_is_already_wrapped(monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("MyPong-v0", ale_py.AtariEnv, kwargs={"game": "pong"})
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert find_game(spec).spec is find_game("MyPong-v0").spec is spec
    assert find_game(make("Pong").spec) is None


def test_the_names_are_those_that_ale_registers():
    names = [spec.name for spec in gymnasium.registry.values() if spec.namespace == "ALE"]
    unplayable = {"Combat", "Joust", "MazeCraze", "Warlords"} if ale_py.__version__.startswith("0.10") else set()
    assert game_names() == sorted({name.removesuffix("-ram") for name in names} - unplayable)
    assert all(find_game(name.upper()).spec.name == name for name in game_names())


def test_ale_is_imported_only_for_a_game_and_prints_no_banner():
    code = """if True:
        import sys
        from envkit.atari import build, find_game, game_names
        assert find_game("CartPole-v1") is None and "Pong" in game_names()
        assert not {"ale_py", "cv2"} & set(sys.modules)
        build(find_game("PongNoFrameskip-v4")).reset(seed=0)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
