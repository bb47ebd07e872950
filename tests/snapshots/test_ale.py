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
from envkit.snapshots import ale_state, stella
from envkit.snapshots.ale import AtariSaver
from tests.atari.references import make

SAMPLE = Path(__file__).parents[1] / "samples" / "ale-v1.pickle"
needs_the_samples_ale = pytest.mark.skipif(ale_py.__version__ != "0.12.1", reason="The sample is of ale-py 0.12.1.")


def console(game, **options):
    options = {"frameskip": 1, "repeat_action_probability": 0.8, **options}
    env = gymnasium.make(f"ALE/{game}-v5", **options).unwrapped
    env.reset(seed=0)
    return env


def save(env):
    return AtariSaver(env)._save_own()


def load(env, own):
    saver, saved = AtariSaver(env), {"own": own}
    saver.check(saved)
    saver._restore_own(saved["own"])


def play(env, actions):
    """Every frame's screen, registers and RAM, reward, flags and info."""
    frames = []
    for action in actions:
        if env.ale.game_over():
            env.reset()
        screen, *rest = env.step(action)
        # The cartridge's part is left out, because ALE rounds the clock of Pitfall2's music chip.
        state = bytes(ale_state.clone(env.ale)).partition(b"Cartridge")[0]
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
    for round in range(5):
        load(loaded, pickle.loads(pickle.dumps(save(saved))))
        for env in (saved, loaded) if round % 2 else ():  # Looking at the screen paints it.
            np.testing.assert_array_equal(env.ale.getScreen(), untouched.ale.getScreen())
        actions = [untouched.action_space.sample() for _ in range(65)]
        assert play(untouched, actions) == play(saved, actions) == play(loaded, actions)
        play(loaded, actions[:7])


@pytest.fixture
def paintings(monkeypatch):
    calls, paint = [], stella.Probe.paint
    monkeypatch.setattr(stella.Probe, "paint", lambda *args: calls.append(paint(*args)))
    return calls


@pytest.mark.parametrize("protocol", ["deepmind", "machado", "raw"])
def test_the_screen_is_painted_only_if_it_is_looked_at(protocol, paintings):
    env = make("Breakout", protocol, render_mode="rgb_array")
    env.reset(seed=0)
    replay(env, 20)
    state, picture, expected = envkit.snapshot(env), env.render(), replay(env, 40)
    for then in (lambda: None, env.reset, lambda: env.reset(seed=1), lambda: env.step(2)):
        envkit.restore(env, state)
        assert isinstance(env.unwrapped.ale, ale_py.ALEInterface)
        again = envkit.snapshot(env)
        then()
        envkit.restore(env, again)
        assert replay(env, 40) == expected
    assert not paintings and type(env.unwrapped.ale) is ale_py.ALEInterface
    envkit.restore(env, again)
    np.testing.assert_array_equal(env.render(), picture)
    assert len(paintings) == 1 and replay(env, 40) == expected


@pytest.mark.parametrize("hold", [lambda ale: lambda: ale.getScreen(), lambda ale: ale.getScreen])
@pytest.mark.parametrize("restored_before", [False, True])
def test_whoever_holds_the_emulator_sees_the_restored_screen(hold, restored_before):
    env = console("Pong")
    play(env, [2] * 90)
    state, screen = envkit.snapshot(env), env.ale.getScreen()
    if restored_before:
        envkit.restore(env, state)
    look = hold(env.ale)
    play(env, [3] * 20)
    envkit.restore(env, state)
    np.testing.assert_array_equal(look(), screen)


def test_a_frame_that_leaves_stale_lines_on_show_is_played_again(paintings):
    saved, loaded = console("JourneyEscape"), console("JourneyEscape")  # It never draws its last lines.
    state = loaded.ale.cloneState(include_rng=True)
    stella.Probe(loaded.ale).paint(*np.full((2, *loaded.ale.getScreenDims()), 14, np.uint8))
    loaded.ale.restoreState(state)
    envkit.restore(loaded, envkit.snapshot(saved))
    assert len(paintings) == 1
    assert play(loaded, [1, 2, 3]) == play(saved, [1, 2, 3]) and len(paintings) == 2


def test_a_snapshot_one_frame_after_a_restore_has_both_buffers():
    untouched, env = console("Breakout"), console("Breakout")
    play(untouched, [1, 2] * 20)
    envkit.restore(env, envkit.snapshot(untouched))
    assert play(env, [3]) == play(untouched, [3])
    assert save(env)["screens"] == save(untouched)["screens"]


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
        state = save(saved)
        if (last := play(saved, [action]))[0][3]:
            break
    load(loaded, state)
    assert play(loaded, [action]) == last
    loaded.reset(seed=1)
    load(loaded, save(saved))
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
    load(loaded, pickle.loads(SAMPLE.read_bytes()))
    assert play(loaded, [0] * 30) == play(expected, [0] * 30)


@needs_the_samples_ale
def test_another_games_state_is_refused_and_changes_nothing():
    pong = console("Pong")
    before = save(pong)
    with pytest.raises(envkit.SnapshotError, match="another Atari game"):
        load(pong, pickle.loads(SAMPLE.read_bytes()))
    assert save(pong) == before


@pytest.mark.parametrize(("game", "options"), [("MiniatureGolf", {}), ("Pong", {"sound_obs": True})])
def test_what_cannot_be_exact_is_refused(game, options):
    if options and not hasattr(ale_py.ALEInterface, "getAudio"):
        pytest.skip("This ale-py has no sound.")
    with pytest.raises(envkit.SnapshotError, match="cannot be saved"):
        save(console(game, **options))
