"""The fused path stays equal to the chain when the emulator is changed under it, or is not the one it knows."""

import subprocess
import sys

import ale_py
import gymnasium
import pytest

from envkit import AtariConfig
from envkit.atari import assembly, fused, screens, starts
from envkit.snapshots import ale_state
from tests.atari.references import Twins, make, play_twins, set_setting

SHORT = AtariConfig.preset("gymnasium", max_frames=60)


def set_and_load(name, value, then=None):
    def change(env):
        set_setting(env, name, value)
        env.unwrapped.load_game()
        if then is not None:
            set_setting(env, name, then)

    return change


def set_on_console(name, value):
    return lambda env: setattr(env.unwrapped, name, value)


def pay_more(env):
    step = env.unwrapped.step
    env.unwrapped.step = lambda action: (lambda frame, reward, *rest: (frame, reward + 1, *rest))(*step(action))


def insert_wrapper(env):
    while env.env is not env.unwrapped:
        env = env.env
    env.env = gymnasium.wrappers.TransformReward(env.env, lambda reward: reward + 1)


FOLLOWED = {
    "sticky actions": set_and_load("repeat_action_probability", 0.9),
    "sticky actions, then unset": set_and_load("repeat_action_probability", 0.9, then=0.0),
    "the emulator's frame skip": set_and_load("frame_skip", 3),
    "colour averaging": set_and_load("color_averaging", True),
    "a setting for the next load": lambda env: env.unwrapped.ale.setInt("max_num_frames_per_episode", 90),
    "a mode for the next load": set_on_console("_game_mode", 8),
    "the actions": lambda env: env.unwrapped._action_set.reverse(),
    "memory": lambda env: env.unwrapped.ale.setRAM(57, 2),
}
NOT_FOLLOWED = {
    "palette": set_and_load("palette", "z26"),
    "cartridge": lambda env: env.unwrapped.ale.loadROM(ale_py.roms.get_rom_path("boxing")),
    "game": set_on_console("_game", "boxing"),
    "frameskip": set_on_console("_frameskip", 2),
    "step": pay_more,
    "wrapper": insert_wrapper,
}


def play_on(twins):
    for action in (1, 2, 3):
        twins.step(action)
    play_twins(twins, 25, seed=None)
    play_twins(twins, 25, seed=1)


@pytest.fixture
def twins():
    starts._shared.cache_clear()
    twins = Twins("Breakout", SHORT)
    play_twins(twins, 35)  # By now, starts are restored.
    twins.reset()
    return twins


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", FOLLOWED.values(), ids=FOLLOWED)
def test_changes_that_the_fused_path_follows(twins, change):
    for env in (twins.fused, twins.chain):
        env.unwrapped.ale.setInt("random_seed", 5)
        change(env)
    play_on(twins)


@pytest.mark.parametrize("change", NOT_FOLLOWED.values(), ids=NOT_FOLLOWED)
def test_other_changes_are_refused(twins, change):
    change(twins.fused)
    with pytest.raises(RuntimeError, match="fused=False"):
        twins.fused.step(0)


def test_a_setting_that_the_cartridge_makes_is_no_change():
    assert starts.starts_for(make("Blackjack").unwrapped) is not None


def test_a_mode_chosen_before_the_first_reset_is_loaded():
    twins = Twins("Breakout", SHORT)
    twins.fused.unwrapped._game_mode = twins.chain.unwrapped._game_mode = 8
    play_twins(twins, 10)
    assert twins.fused.unwrapped.ale.cloneState().getCurrentMode() == 8


def test_a_restored_start_leaves_the_emulator_as_a_real_one_does(twins):
    assert "play" in starts.starts_for(twins.fused.unwrapped)._confirmed
    for _ in range(3):
        twins.reset()
        ours, theirs = (ale_state.clone(env.unwrapped.ale) for env in (twins.fused, twins.chain))
        assert ours == theirs


@pytest.mark.parametrize("surprise", [RuntimeError("input stream corrupted"), TypeError("no such argument")], ids=repr)
def test_any_error_of_the_probe_gets_the_chain(surprise, monkeypatch):
    def fill(self, colour):
        raise surprise

    monkeypatch.setattr(screens, "_TABLES", {})
    monkeypatch.setattr(screens.Probe, "fill", fill)
    with pytest.warns(UserWarning, match=f"plain wrappers.*{surprise}"):
        twins = Twins("Breakout", SHORT)
    play_twins(twins, 20)


def test_an_unknown_layout_is_never_edited(monkeypatch):
    monkeypatch.setattr(screens, "_TABLES", {})
    monkeypatch.setattr(ale_state, "_LAYOUTS", {})
    monkeypatch.setattr(ale_state, "_CHIPS", (*ale_state._CHIPS[:-1], 892))
    monkeypatch.setattr(screens.Probe, "_run", lambda *_: pytest.fail("ALE was given an edited state."))
    with pytest.warns(UserWarning, match="plain wrappers.*lays out"):
        assert "Fused" not in str(make("Breakout"))


@pytest.mark.parametrize("differs", [False, True])
def test_an_unknown_release_is_tried_first(differs, monkeypatch, recwarn):
    monkeypatch.setattr(assembly, "_exact_on", {})
    if differs:
        monkeypatch.setattr(fused, "seed_console", lambda console, _: console.ale.act(0))
    assert ("Fused" not in str(make("Breakout"))) == differs
    assert assembly._exact_on == {ale_py.__version__: not differs} and len(recwarn) == differs


def test_a_patched_env_class_gets_the_chain(monkeypatch):
    step = ale_py.AtariEnv.step
    monkeypatch.setattr(ale_py.AtariEnv, "step", lambda self, action: step(self, 0))
    with pytest.warns(UserWarning, match="patched"):
        play_twins(Twins("Breakout", SHORT), 10)


@pytest.mark.parametrize("env_kwargs", [{"frameskip": 10**12}, {"frameskip": (1, 10**12)}, {"mode": 10**12}], ids=str)
def test_absurd_sizes_are_refused_with_the_limit(env_kwargs):
    with pytest.raises(ValueError, match=r"must be from \d to \d+"):
        make("Breakout", "raw", env_kwargs=env_kwargs)


def test_without_ale_py_and_opencv_other_envs_run_and_a_game_says_what_it_needs():
    code = """if True:
        import sys; sys.modules["ale_py"] = sys.modules["cv2"] = None
        import envkit
        for id in ("Breakout", "ms_pacman", "Pong-v4", "ALE/Tetris-v5", "AirRaidNoFrameskip-v4", "Nonsense-v0"):
            try:
                envkit.make_env(id)
            except Exception as error:
                print("pip install ale-py" in str(error) and "Python 3.10 to 3.14" in str(error))
        from envkit.testing import Wander, check_snapshot
        check_snapshot(lambda: envkit.make_env(Wander, wrappers=[envkit.wrappers.FrameStack]), 9)
        envkit.evaluate(lambda observations: [0, 0], envkit.make_vec("CartPole-v1", 2, backend="dummy"), 2)
    """
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["True"] * 5 + ["False"]
