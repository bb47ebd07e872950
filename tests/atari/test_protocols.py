from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

import envkit
from envkit import AtariConfig
from envkit.snapshots import ale_state
from envkit.wrappers import Monitor, RemoveTimeLimit
from tests.atari.references import Twins, assert_same, make, play_twins, random_actions


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize(
    ("atari", "shape", "actions"),
    [
        *(("deepmind", (4, 84, 84), 4), ("gymnasium", (4, 84, 84), 4), ("machado", (4, 84, 84), 18)),
        *(("ram", (128,), 4), ("raw", (210, 160, 3), 4)),
        (AtariConfig(observation="rgb", width=64), (4, 84, 64, 3), 4),
    ],
    ids=str,
)
def test_each_protocol_passes_check_env_and_rebuilds_from_its_spec(atari, shape, actions):
    env = make("Breakout", atari)
    assert (env.observation_space.shape, env.observation_space.dtype, env.action_space.n) == (shape, np.uint8, actions)
    check_env(env, skip_render_check=atari != "deepmind", skip_close_check=True)
    again = gymnasium.make(EnvSpec.from_json(env.spec.to_json()))
    assert str(again.get_wrapper_attr("atari_config")) == str(atari)
    assert_same(env.reset(seed=4), again.reset(seed=4))
    for action in random_actions(env, 15):
        assert_same(env.step(action), again.step(action))


@pytest.mark.parametrize(
    ("id", "atari", "sticky"),
    [
        *(("Breakout", "deepmind", 0), ("BreakoutNoFrameskip-v4", "deepmind", 0), ("Breakout-v4", "ram", 0)),
        *(("ALE/Breakout-v5", "deepmind", 0.25), ("Breakout-v0", "gymnasium", 0.25), ("Breakout-v4", "machado", 0.25)),
        *(("ALE/Breakout-v5", AtariConfig(repeat_action_probability=0), 0), ("Breakout", "raw", 0.25)),
    ],
    ids=str,
)
def test_frames_are_skipped_once_and_an_id_keeps_its_sticky_actions(id, atari, sticky):
    env = make(id, atari)
    frames = [env.reset()[1], *(env.step(0)[4] for _ in range(8))]
    assert set(np.diff([info["episode_frame_number"] for info in frames])) == {4}
    assert env.unwrapped.ale.getFloat("repeat_action_probability") == sticky
    assert env.unwrapped.ale.getInt("max_num_frames_per_episode") == 108_000


def test_the_log_has_whole_games_raw_scores_and_agent_steps(tmp_path):
    env = make("SpaceInvaders", monitor=partial(Monitor, path=tmp_path))
    env.reset(seed=0)
    clipped, lives = 0, 0
    for steps, action in enumerate(random_actions(env, 2000), 1):  # noqa: B007
        _, reward, terminated, _, info = env.step(action)
        clipped, lives = clipped + reward, lives + terminated
        if "episode" in info:
            break
        if terminated:
            env.reset()
    ram = env.unwrapped.ale.getRAM()
    on_screen = int(f"{ram[0x66]:02x}{ram[0x68]:02x}")
    assert lives == 3 and on_screen >= 5 * clipped > 0
    assert envkit.load_results(tmp_path)[["r", "l"]].to_numpy().tolist() == [[on_screen, steps]]


def lose_a_life(env):
    env.reset(seed=0)
    return next((steps, result[4]) for steps in range(1, 999) if (result := env.step(1))[2])


@pytest.mark.parametrize("frames_later", [2, 6, 10], ids=["no-op", "fire", "after fire"])
def test_a_game_that_ends_inside_a_reset_is_logged_and_a_live_one_begins(frames_later):
    steps, info = lose_a_life(make("Breakout"))
    twins = Twins("Breakout", AtariConfig(max_frames=info["episode_frame_number"] + frames_later))
    assert "episode" not in lose_a_life(twins)[1]
    observation, info = twins.reset()
    assert (info["episode"]["l"], info["lives"]) == (steps, 5)
    ale = twins.fused.unwrapped.ale
    assert info["episode_frame_number"] == ale.getEpisodeFrameNumber() <= 38 and not ale.game_over()
    assert twins.fused.episode_length == 0 and observation[-1].any() and "episode" not in twins.step(0)[4]


def test_a_reset_continues_the_game_only_straight_after_a_lost_life():
    twins = Twins("Breakout", "deepmind")
    steps, _ = lose_a_life(twins)
    assert twins.reset()[1]["lives"] == 4 and twins.fused.episode_length == steps
    info = twins.reset()[1]
    assert info["lives"] == 5 and "episode" not in info and twins.fused.episode_length == 0
    lose_a_life(twins)
    assert twins.reset(seed=1)[1]["lives"] == 5


def test_a_step_limit_counts_agent_steps_across_lives_and_ends_the_game():
    first_life, _ = lose_a_life(make("Breakout"))
    for limit in (first_life, first_life + 5):
        env = make("Breakout", max_episode_steps=limit)
        env.reset(seed=0)
        for step in range(1, limit + 1):
            _, _, terminated, truncated, info = env.step(1)
            assert truncated == ("episode" in info) == (step == limit)
            if terminated or truncated:
                assert env.reset()[1]["lives"] == (5 if truncated else 4)
        assert info["episode"]["l"] == limit


@pytest.mark.parametrize("limit", [-1, 10**6])
def test_a_step_limit_replaces_the_limit_on_frames(limit):
    env = make("Pong", "raw", max_episode_steps=limit)
    env.reset()
    state = bytearray(bytes(ale_state.clone(env.unwrapped.ale)))
    state[12:16] = (107_999).to_bytes(4, "little")
    env.unwrapped.ale.restoreState(type(env.unwrapped.ale.cloneState())(bytes(state)))
    _, _, _, truncated, info = env.step(0)
    assert info["episode_frame_number"] == 108_003 and not truncated


def test_remove_time_limit_takes_the_step_limit_out():
    env = RemoveTimeLimit(make("Pong", max_episode_steps=2))
    for each in (env, env.spec.make()):
        each.reset()
        assert not any(each.step(0)[3] for _ in range(4))


def test_env_kwargs_reach_the_emulator_and_the_reported_config():
    env = make("Breakout", env_kwargs={"mode": np.int64(4), "difficulty": 1, "full_action_space": True, "frameskip": 1})
    env.reset(seed=0)
    state = env.unwrapped.ale.cloneState()
    assert (state.getCurrentMode(), state.getDifficulty(), env.action_space.n) == (4, 1, 18)
    assert str(env.get_wrapper_attr("atari_config")) == "deepmind with full_action_space=True"


def test_raw_takes_all_of_ales_arguments():
    env = make("Pong", "raw", env_kwargs={"continuous": True, "obs_type": "ram", "frameskip": 2})
    env.reset()
    observation, *_, info = env.step(env.action_space.sample())
    assert (observation.shape, info["episode_frame_number"]) == ((128,), 2)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"env_kwargs": {"frameskip": 4}}, "frame_skip in an AtariConfig"),
        ({"env_kwargs": {"obs_type": "ram"}}, "observation in an AtariConfig"),
        ({"env_kwargs": {"continuous": True}}, "atari='raw'"),
        ({"env_kwargs": {"mod": 1}}, "It takes mode"),
        ({"env_kwargs": {"mode": 3}}, r"modes are \[0, 4, 8"),
        ({"env_kwargs": {"repeat_action_probability": 7}}, "repeat_action_probability"),
        ({"render_mode": "ansi"}, "render_mode"),
        ({"max_episode_steps": 0}, "max_episode_steps"),
        ({"atari": "nature"}, "'deepmind'"),
        ({"atari": {}}, "AtariConfig"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_with_the_cure(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        make("Breakout", **options)


@pytest.mark.parametrize("atari", ["deepmind", "raw"])
def test_a_bad_action_moves_nothing(atari):
    env = make("Breakout", atari)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
    frame = env.reset()[1]["frame_number"]
    for action in (99, 4, -1, 1.5, float("nan"), None, np.array([1, 2])):
        with pytest.raises(ValueError, match="from 0 to 3"):
            env.step(action)
    assert env.step(np.array(1))[4]["frame_number"] == frame + 4


def test_observations_are_fresh_and_writable():
    env, twin = make("Pong"), make("Pong", fused=False)
    kept, expected = [env.reset(seed=0)[0]], [twin.reset(seed=0)[0]]
    for action in random_actions(env, 20):
        kept[-1][0, 0, 0] = expected[-1][0, 0, 0] = 7
        kept.append(env.step(action)[0])
        expected.append(twin.step(action)[0])
    np.testing.assert_array_equal(kept, expected)


def test_rendering_shows_the_whole_screen():
    single, listed = (make("Pong", render_mode=mode) for mode in ("rgb_array", "rgb_array_list"))
    for env in (single, listed):
        env.reset(seed=0), env.step(2), env.step(2)
    frames = listed.render()
    assert len(frames) == 3 and frames[-1].shape == (210, 160, 3)
    np.testing.assert_array_equal(frames[-1], single.render())


@pytest.mark.parametrize("game", ["Backgammon", "Freeway"])
def test_games_without_noop_or_fire_play(game):
    assert play_twins(Twins(game, AtariConfig(max_frames=100)), 60)["truncations"] >= 2
