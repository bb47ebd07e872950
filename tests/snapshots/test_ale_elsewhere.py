"""An Atari snapshot meets other settings, another ale-py or another system: it is exact, or refused."""

import pickle
import random
import struct

import ale_py
import numpy as np
import pytest

import envkit
from envkit.snapshots import ale_state, twister
from tests.atari.references import make, set_setting
from tests.snapshots.test_ale import SAMPLE, console, load, play, replay, save

STICKY, LIMIT = "repeat_action_probability", "max_num_frames_per_episode"


def changed(settings, loaded=True):
    env = make("Breakout", "gymnasium")
    env.reset(seed=0)
    for name, value in settings.items():
        set_setting(env, name, value)
    if loaded:
        env.reset(seed=0)
    replay(env, 10)
    return env


def future(env):
    return replay(env, 40), env.reset(seed=1)[0].tobytes(), replay(env, 40)


@pytest.mark.parametrize("loaded", [True, False], ids=["in force", "not yet"])
@pytest.mark.parametrize("settings", [{STICKY: 0.7}, {LIMIT: 130}], ids=str)
def test_changed_settings_are_restored(settings, loaded):
    source, plain = changed(settings, loaded), changed({})
    state, plain_state = envkit.snapshot(source), envkit.snapshot(plain)
    expected, plain_expected = future(changed(settings, loaded)), future(plain)
    assert expected != plain_expected and future(source) == expected
    envkit.restore(plain, state)
    assert future(plain) == expected
    envkit.restore(source, plain_state)
    assert future(source) == plain_expected


def test_a_setting_that_cannot_be_restored_is_named():
    state, same = envkit.snapshot(changed({"reward_max": 0})), changed({"reward_max": 0})
    with pytest.raises(envkit.SnapshotError, match="reward_max is 0 in the snapshot"):
        envkit.restore(make("Breakout", "gymnasium"), state)
    expected = future(same)
    envkit.restore(same, state)
    assert future(same) == expected


def test_another_ale_pys_snapshot_is_refused_and_changes_nothing(monkeypatch):
    env = changed({})
    with monkeypatch.context() as patch:
        patch.setattr(ale_py, "__version__", "0.9.7")
        state = envkit.snapshot(env)
    replay(env, 3)
    before = save(env.unwrapped)
    with pytest.raises(envkit.SnapshotError, match=r"pip install ale-py==0\.9\.7"):
        envkit.restore(env, state)
    assert save(env.unwrapped) == before


def with_one_more_word(state):
    at = state.rindex(ale_state.TRUE)
    longer = state[:at] + bytes(4) + state[at:]
    return longer[:24] + struct.pack("<i", len(longer) - 36) + longer[28:]


@pytest.mark.parametrize(
    "damage",
    [
        with_one_more_word,
        lambda state: state[:-100],
        lambda state: state[:9],
        lambda state: state[:99] + b"," + state[100:],
    ],
)
def test_a_state_of_another_layout_never_reaches_ale(damage):
    env = console("Tetris")
    saved = save(env)
    with pytest.raises(envkit.SnapshotError):
        load(env, {**saved, "state": damage(saved["state"])})
    assert save(env) == saved


@pytest.mark.parametrize("system", ["", "-windows"], ids=["from Linux", "from Windows"])
def test_a_state_from_either_system_is_exact(system):
    saved = pickle.loads(SAMPLE.with_stem(SAMPLE.stem + system).read_bytes())
    expected, loaded = console("Breakout"), console("Breakout")
    play(expected, [1] * 20 + [3] * 20)
    load(loaded, {**saved, "ale-py": ale_py.__version__})  # Breakout's states are the same in all that are tested.
    for action in np.random.default_rng(0).integers(4, size=400):  # Enough draws to use up a generator's block.
        np.testing.assert_equal(loaded.step(action), expected.step(action))
    ours, theirs = (ale_state.clone(env.ale).console for env in (loaded, expected))
    assert twister.portable(ours) == twister.portable(theirs)


def draws(text, count=700):
    generator = random.Random()
    generator.setstate((3, (*map(int, text.split()), 624)[:625], None))
    return [generator.getrandbits(32) for _ in range(count)]


@pytest.mark.parametrize("drawn", [0, 1, 2, 226, 227, 228, 396, 397, 623, 624, 625])
def test_both_forms_of_a_generator_draw_the_same(drawn):
    text = twister.seeded(7)
    for _ in range(drawn):
        text = twister.advanced(text)
    standard = twister.portable(text).rpartition(b" ")[0]
    assert draws(text) == draws(standard) == draws(twister.seeded(7), 700 + drawn)[drawn:]
    assert draws(twister.advanced(standard), 699) == draws(text)[1:]


def test_the_generators_that_decide_whether_an_action_sticks():
    assert draws(twister.DRAWS_LEAST, 1) + draws(twister.DRAWS_GREATEST, 1) == [0, 2**32 - 1]


def test_a_bare_envs_changed_setting_is_refused_and_gives_way_to_a_restore():
    env, source = console("Breakout"), console("Breakout")
    set_setting(env, STICKY, 0.1)
    env.reset(seed=0)
    with pytest.raises(envkit.SnapshotError, match=f"{STICKY}.*as an argument"):
        envkit.snapshot(env)
    envkit.restore(env, envkit.snapshot(source))
    assert play(env, [1, 2, 3] * 20) == play(source, [1, 2, 3] * 20)
