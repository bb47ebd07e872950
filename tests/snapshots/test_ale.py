import hashlib
import pickle
import subprocess
import sys
from pathlib import Path

import ale_py
import gymnasium
import numpy as np
import pytest

import envkit
from envkit.snapshots import ale
from envkit.snapshots.ale_state import serialized
from tests.atari.references import make

SAMPLE = Path(__file__).parents[1] / "samples" / "ale-v1.pickle"
needs_the_samples_ale = pytest.mark.skipif(ale_py.__version__ != "0.12.1", reason="The sample is of ale-py 0.12.1.")


def console(game, **options):
    options = {"frameskip": 1, "repeat_action_probability": 0.8, **options}
    env = gymnasium.make(f"ALE/{game}-v5", **options).unwrapped
    env.reset(seed=0)
    return env


def play(env, actions):
    """Every frame's screen, registers and RAM, reward, flags and info."""
    frames = []
    for action in actions:
        if env.ale.game_over():
            env.reset()
        screen, *rest = env.step(action)
        # The cartridge's part is left out, because ALE rounds the clock of Pitfall2's music chip.
        state = serialized(env.ale.cloneState()).partition(b"Cartridge")[0]
        frames.append((hashlib.sha256(screen).hexdigest(), hashlib.sha256(state).hexdigest(), *rest))
    return frames


@pytest.mark.parametrize(
    ("game", "options"),
    [
        ("Breakout", {}),  # A paddle.
        ("Pong", {"continuous": True}),  # A paddle that is turned with some strength.
        ("WizardOfWor", {}),  # A joystick in the other port.
        ("YarsRevenge", {}),  # It relies on object masks from the frame before.
        ("JourneyEscape", {}),  # It never draws its last lines.
        ("Qbert", {}),  # It starts in the middle of a frame.
        ("Tetris", {}),  # It starts in the middle of a picture.
        ("Pitfall2", {}),  # Its cartridge has a chip of its own.
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_saving_disturbs_nothing_and_loading_is_exact(game, options):
    untouched, saved, loaded = (console(game, **options) for _ in range(3))
    untouched.action_space.seed(0)
    for _ in range(5):
        ale.load(loaded, pickle.loads(pickle.dumps(ale.save(saved))))
        for env in (saved, loaded):
            np.testing.assert_array_equal(env.ale.getScreen(), untouched.ale.getScreen())
        actions = [untouched.action_space.sample() for _ in range(65)]
        assert play(untouched, actions) == play(saved, actions) == play(loaded, actions)
        play(loaded, actions[:7])


def test_ales_own_state_is_not_enough():
    saved, loaded = console("Breakout"), console("Breakout")
    drifted = 0
    for action in [2, 3] * 4:
        play(saved, [action] * 6)
        loaded.restore_state(saved.clone_state(include_rng=True))
        drifted += play(saved, [0] * 10) != play(loaded, [0] * 10)
    assert drifted


@pytest.mark.parametrize("game", ["Breakout", "ChopperCommand"])  # ALE leaves a flag of the second out of its states.
def test_around_the_end_of_a_game(game):
    saved, loaded = console(game, frameskip=8), console(game, frameskip=8)
    actions = np.random.default_rng(0).integers(saved.action_space.n, size=3000)
    for action in actions:
        state = ale.save(saved)
        if (last := play(saved, [action]))[0][3]:
            break
    ale.load(loaded, state)
    assert play(loaded, [action]) == last
    loaded.reset(seed=1)
    ale.load(loaded, ale.save(saved))
    assert loaded.ale.game_over()
    np.testing.assert_array_equal(loaded.ale.getScreen(), saved.ale.getScreen())
    assert play(loaded, actions[:20]) == play(saved, actions[:20])


REPLAY = """if True:
    import pickle, sys
    from tests.snapshots.test_ale import envkit, envs, replay
    pairs = list(zip(envs(), pickle.load(sys.stdin.buffer)))
    for env, state in pairs:
        envkit.restore(env, state)
    pickle.dump([replay(env, 300) for env, _ in pairs], sys.stdout.buffer)
"""


def envs():
    return gymnasium.make("ALE/Breakout-v5"), make("ALE/Breakout-v5"), make("Breakout", "gymnasium")


def replay(env, steps):
    results = []
    for action in np.random.default_rng(0).integers(4, size=steps):
        observation, reward, terminated, _, info = env.step(action)
        info.get("episode", {}).pop("t", None)
        results.append((hashlib.sha256(observation).hexdigest(), reward, terminated, info))
        if terminated:
            env.reset()
    return results


def test_a_snapshot_replays_in_a_new_process():
    here = envs()
    for env in here:
        env.reset(seed=0)
        replay(env, 60)
    states = pickle.dumps([envkit.snapshot(env) for env in here])
    done = subprocess.run([sys.executable, "-c", REPLAY], input=states, capture_output=True, cwd=SAMPLE.parents[2])
    assert done.returncode == 0, done.stderr.decode()
    expected = [replay(env, 300) for env in here]
    assert pickle.loads(done.stdout) == expected
    assert all(any(step[3]["lives"] == 0 for step in run) for run in expected)
    assert any(step[1] for run in expected for step in run)


@needs_the_samples_ale
def test_a_stored_state_still_loads():
    expected, loaded = console("Breakout"), console("Breakout")
    play(expected, [1] * 20 + [3] * 20)
    ale.load(loaded, pickle.loads(SAMPLE.read_bytes()))
    assert play(loaded, [0] * 30) == play(expected, [0] * 30)


@needs_the_samples_ale
def test_another_games_state_is_refused_and_changes_nothing():
    pong = console("Pong")
    before = ale.save(pong)
    with pytest.raises(envkit.SnapshotError, match="another Atari game"):
        ale.load(pong, pickle.loads(SAMPLE.read_bytes()))
    assert ale.save(pong) == before


@pytest.mark.parametrize(("game", "options"), [("MiniatureGolf", {}), ("Pong", {"sound_obs": True})])
def test_what_cannot_be_exact_is_refused(game, options):
    if options and not hasattr(ale_py.ALEInterface, "getAudio"):
        pytest.skip("This ale-py has no sound.")
    with pytest.raises(envkit.SnapshotError, match="cannot be saved"):
        ale.save(console(game, **options))
