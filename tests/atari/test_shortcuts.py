"""Each shortcut of the fused path is really taken where it is exact, and nowhere else."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from envkit import AtariConfig
from envkit.atari import screens, starts
from envkit.snapshots import stella
from tests.atari.references import Twins, make, play_from_seeds, play_twins, starts_the_same

SHORT = AtariConfig.preset("gymnasium", max_frames=60)


@pytest.fixture(autouse=True)
def no_recorded_starts():
    starts._shared.cache_clear()


@pytest.fixture
def restored(monkeypatch):
    """A list that grows with each start that is restored."""
    calls = []
    real = starts.Starts.begin

    def counted(self, *arguments):
        done, score = real(self, *arguments)
        calls.extend([1] * bool(done))
        return done, score

    monkeypatch.setattr(starts.Starts, "begin", counted)
    return calls


patches = st.tuples(
    st.integers(0, 1), st.integers(0, 209), st.integers(0, 159), st.integers(1, 210), st.integers(1, 99)
)


def compile_kernel(folder, flags=""):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", folder]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"CFLAGS": flags}, check=True)
    (library,) = folder.glob("envkit/atari/_kernel.*")
    spec = spec_from_file_location("_kernel", library)
    spec.loader.exec_module(module := module_from_spec(spec))
    return module.shrink


@pytest.fixture(scope="module")
def built_kernel(compiler, tmp_path_factory):
    found = compile_kernel(tmp_path_factory.mktemp("kernel"))
    if not screens.is_exact(found) and platform.machine() != "x86_64":
        pytest.skip("OpenCV rounds otherwise on this processor, so the kernel is not used")
    return found


@pytest.mark.parametrize("compiled", [False, True])
@given(st.lists(st.lists(patches, max_size=3), min_size=1, max_size=5), st.sampled_from([256, 256**2]))
def test_redoing_changed_tiles_equals_redoing_all(compiled, request, steps, entries):
    rng, pair = np.random.default_rng(0), np.zeros((2, 210, 160), np.uint8)
    table = rng.integers(256, size=entries, dtype=np.uint8)
    kernel = request.getfixturevalue("built_kernel") if compiled else None
    assert screens.is_exact(kernel)
    shrinker = screens.Shrinker(table, (210, 160), (84, 84), (42, 4), kernel)
    for step in steps:
        for screen, top, left, rows, columns in step:
            patch = pair[screen, top : top + rows, left : left + columns]
            patch[:] = rng.integers(256, size=patch.shape)
        for target, source in zip(shrinker.scratch.screens, pair, strict=True):
            np.asarray(target)[:] = source
        grey = table[pair].max(axis=0) if entries == 256 else table[np.dstack(pair).view(np.uint16)[..., 0]]
        np.testing.assert_array_equal(shrinker.shrink(), cv2.resize(grey, (84, 84), interpolation=cv2.INTER_AREA))


def test_a_kernel_that_rounds_otherwise_is_refused(compiler, tmp_path):
    assert not screens.is_exact(compile_kernel(tmp_path, "-Dfloat=double"))


@pytest.mark.parametrize("arguments", [(), (bytearray(9),) * 4, (None,) * 4])
def test_the_kernel_touches_no_memory_of_another_size(arguments, built_kernel):
    with pytest.raises(TypeError, match="four bytearrays"):
        built_kernel(*arguments)


@pytest.mark.parametrize("protocol", ["deepmind", "gymnasium"])
@pytest.mark.parametrize("compiled", [False, True])
def test_games_equal_the_chain_with_and_without_the_kernel(protocol, compiled, request, monkeypatch):
    found = request.getfixturevalue("built_kernel") if compiled else None
    monkeypatch.setattr(screens, "installed_kernel", lambda: found)
    twins = Twins("Enduro", protocol)
    shrinker = twins.fused.get_wrapper_attr("_shrinker")
    assert shrinker._kernel is found and shrinker._widths == (40, 21)
    play_twins(twins, 100)


def test_envs_in_threads_do_not_see_each_others_screens():
    def play(env):
        return [env.reset(seed=0)[0], *(env.step(step % 4)[0] for step in range(200))]

    envs = [make("Pong"), make("Breakout")]
    alone = list(map(play, envs))
    with ThreadPoolExecutor(2) as threads:
        np.testing.assert_array_equal(list(threads.map(play, envs)), alone)


@pytest.mark.parametrize(
    ("game", "same"), [("Breakout", True), ("Pong", True), ("Seaquest", False), ("BeamRider", False)]
)
def test_the_check_of_starts_tells_the_games_apart(game, same):
    assert starts_the_same(game) == same
    assert (make(game).unwrapped._game in starts.SAME_START) == same


def test_starts_are_restored_where_they_are_the_same(restored):
    assert play_twins(Twins("Breakout", SHORT), 300)["truncations"] > 20
    assert len(restored) > 15


@pytest.mark.parametrize(
    ("id", "env_kwargs"), [("Seaquest", {}), ("ALE/Breakout-v5", {}), ("Breakout", {"mode": 4, "difficulty": 1})]
)
def test_other_resets_are_real(id, env_kwargs, restored):
    assert play_twins(Twins(id, SHORT, env_kwargs=env_kwargs), 80)["truncations"] > 4
    assert not restored


def test_a_game_that_is_wrongly_listed_is_found_out(monkeypatch, restored):
    monkeypatch.setattr(starts, "SAME_START", {"seaquest"})
    play_twins(Twins("Seaquest", SHORT), 80)
    assert not restored


def test_a_mode_set_on_the_emulator_is_kept():
    twins = Twins("Breakout", SHORT)
    play_twins(twins, 60)
    for env in (twins.fused, twins.chain):
        env.unwrapped.ale.setMode(8)
    play_twins(twins, 40, seed=None)


def load_with_another_limit(env):
    ale = env.unwrapped.ale
    ale.setInt("max_num_frames_per_episode", 50)
    env.unwrapped.load_game()
    ale.setInt("max_num_frames_per_episode", 108_000)


@pytest.mark.parametrize(
    ("meddle", "loads"),
    [
        (lambda env: None, 0),
        (lambda env: [env.reset(), env.step(1), env.reset(seed=1), env.step(3)], 0),
        (lambda env: env.unwrapped.ale.setDifficulty(1), 0),
        (lambda env: env.unwrapped.ale.setFloat("repeat_action_probability", 0.9), 1),
        (lambda env: setattr(env.unwrapped, "_game_mode", 8), 1),
        (load_with_another_limit, 1),
    ],
)
def test_a_seeded_reset_loads_the_cartridge_only_if_its_settings_have_changed(meddle, loads):
    twins, calls = Twins("Breakout", "machado"), []
    meddle(twins.fused), meddle(twins.chain)
    load = twins.fused.unwrapped.load_game
    twins.fused.unwrapped.load_game = lambda: calls.append(load())
    play_twins(twins, 80, seed=3)
    assert len(calls) == loads


@pytest.mark.parametrize(
    ("game", "protocol"),
    [
        ("Breakout", "deepmind"),
        ("Qbert", "machado"),
        ("Seaquest", "ram"),
        ("ChopperCommand", "deepmind"),
        ("Berzerk", "deepmind"),
    ],
)
def test_a_seed_fixes_the_whole_game_whatever_was_played_before(game, protocol):
    assert play_from_seeds(game, protocol, 150)["loads"] == 0


def test_an_emulator_that_cannot_be_probed_gets_the_chain(monkeypatch):
    monkeypatch.setattr(screens, "_TABLES", {})
    monkeypatch.setattr(stella, "_BACKGROUND", 15)  # As if a release had moved that field.
    with pytest.warns(UserWarning, match="plain wrappers"):
        twins = Twins("Pong", "deepmind")
    assert "Fused" not in str(twins.fused)
    play_twins(twins, 10)
