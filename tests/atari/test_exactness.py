"""The protocols equal their published references, and the fused path equals the chain, bit for bit."""

import hashlib

import gymnasium
import numpy as np
import pytest

from envkit import AtariConfig
from tests.atari import references
from tests.atari.references import Twins, assert_same, make, play_twins, random_actions


@pytest.mark.parametrize(
    ("game", "steps"), [("Breakout", 700), ("SpaceInvaders", 800), ("Qbert", 450), ("Asterix", 450)]
)
def test_deepmind_equals_stable_baselines3(game, steps):
    seen = references.play_against_sb3(game, steps)
    assert seen["lost lives"] >= 2 and seen["game ends"] >= 1


def test_deepmind_equals_stable_baselines3_with_sticky_actions_and_a_frame_limit():
    seen = references.play_against_sb3("Pong", 200, repeat_action_probability=0.25, max_num_frames_per_episode=301)
    assert seen["truncations"] >= 2


@pytest.mark.parametrize(
    ("game", "atari", "steps"),
    [
        *(("Breakout", "gymnasium", 900), ("MsPacman", "gymnasium", 650), ("Seaquest", "gymnasium", 750)),
        *(("Breakout", "machado", 450), ("Frostbite", "machado", 550)),
    ],
)
def test_whole_game_protocols_equal_gymnasium(game, atari, steps):
    seen = references.play_against_gymnasium(game, atari, steps, detour_at=50)
    assert seen["lost lives"] >= 2 and seen["game ends"] >= 1


@pytest.mark.parametrize("game", ["BeamRider", "Adventure"])  # One starts differently each time, one is 250 rows high.
def test_gymnasium_across_truncations(game):
    seen = references.play_against_gymnasium(game, "gymnasium", 150, max_num_frames_per_episode=150)
    assert seen["truncations"] >= 4


@pytest.mark.parametrize("id", ["ALE/Breakout-v5", "Breakout-v4"])
def test_raw_equals_gymnasium_make(id):
    ours, theirs = make(id, "raw", monitor=None), gymnasium.make(id)
    assert_same(ours.reset(seed=1), theirs.reset(seed=1))
    for action in random_actions(ours, 300):
        assert_same(result := ours.step(action), theirs.step(action))
        if result[2]:
            assert_same(ours.reset(), theirs.reset())


def test_ram_is_the_consoles_memory_after_each_fourth_frame():
    ours, theirs = make("Pong", "ram"), gymnasium.make("PongNoFrameskip-v4", obs_type="ram")
    observation, info = ours.reset(seed=2)
    theirs.reset(seed=2)
    assert 1 <= info["episode_frame_number"] <= 30
    np.testing.assert_array_equal(observation, [theirs.step(0) for _ in range(info["episode_frame_number"])][-1][0])
    for action in random_actions(ours, 100):
        frames = [theirs.step(action) for _ in range(4)]
        assert_same(ours.step(action), (frames[-1][0], sum(frame[1] for frame in frames), *frames[-1][2:]))


@pytest.mark.parametrize(
    "changes",
    [
        {"frame_skip": 1, "frame_stack": None, "max_frames": 40},
        {"frame_skip": 3, "width": 64, "height": 48, "frame_stack": 1, "grayscale": "ale"},
        {"width": 200, "height": 105, "padding": "reset", "noop_max": 60},
        {"episodic_life": False, "fire_on_life_loss": True},
        {"max_frames": 15, "fire_reset": False},  # Games end among the no-ops.
    ],
    ids=str,
)
def test_fused_equals_the_chain_under_other_settings(changes):
    twins = Twins("Breakout", AtariConfig(**changes))
    seen = play_twins(twins, 150)
    assert seen["lost lives"] + seen["game ends"] + seen["truncations"] >= 1
    assert "Fused" in str(twins.fused) and "Fused" not in str(twins.chain)


@pytest.mark.parametrize("frames", [1, 2, 3, 4])
def test_a_games_last_observation_pools_the_frames_of_its_last_step(frames):
    screens = gymnasium.make("SeaquestNoFrameskip-v4", obs_type="grayscale")
    screens.reset(seed=0)
    seen = [screens.step(3)[0] for _ in range(200 + frames)][200:]
    twins = Twins(
        "Seaquest", AtariConfig.preset("gymnasium", noop_max=0, max_frames=200 + frames, width=160, height=210)
    )
    twins.reset(seed=0)
    observation, _, _, truncated, _ = [twins.step(3) for _ in range(51)][-1]
    assert truncated
    np.testing.assert_array_equal(observation[-1], np.max(seen[-2:], axis=0))


@pytest.mark.parametrize(("atari", "digest"), [("deepmind", "0c30486a832558b6"), ("gymnasium", "1bee832a85f241c3")])
def test_the_pixels_do_not_change_from_release_to_release(atari, digest):
    env = make("SpaceInvaders", atari)
    pixels = hashlib.sha256(env.reset(seed=0)[0].tobytes())
    for step in range(60):
        pixels.update(env.step(step % 6)[0].tobytes())
    assert pixels.hexdigest()[:16] == digest
