import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given
from hypothesis import strategies as st

from envkit import make_env
from envkit import wrappers as w
from envkit.atari import build, find_game
from envkit.testing.envs import Count, Rewards, Wander
from tests.wrappers.arcade import Arcade, scripts

seeds = st.integers(0, 2**32)
LONG = [(1, 0)] * 100


def episode(env, action=0):
    results = [env.step(action)]
    while not (results[-1][2] or results[-1][3]):
        results.append(env.step(action))
    return results


def assert_live(game, observation, info):
    assert not game.over
    assert observation[0] == info["frame"] == len(game.games[-1])
    assert info["lives"] == game.lives


@given(st.integers(1, 8), seeds)
def test_noop_reset_takes_every_count_from_one_to_the_most(most, seed):
    runs = []
    for _ in range(2):
        env = w.NoopReset(game := Arcade(LONG), most)
        env.reset(seed=seed)
        for _ in range(200):
            env.reset()
        runs.append(game.games)
    assert {tuple(actions) for actions in runs[0]} == {(0,) * count for count in range(1, most + 1)}
    assert runs[0] == runs[1]


@given(scripts, st.integers(0, 30), seeds)
def test_noop_reset_returns_a_live_game(script, most, seed):
    game = Arcade(script)
    assert_live(game, *w.NoopReset(game, most).reset(seed=seed))
    assert sum(map(len, game.games)) <= most


@given(scripts)
@example([(0, 0)])
@example([(0, 0)] * 2)
def test_fire_reset_presses_fire_then_action_2_and_returns_a_live_game(script):
    game = Arcade(script)
    assert_live(game, *w.FireReset(game).reset(seed=0))
    assert [action for actions in game.games for action in actions] == [1, 2]


def test_fire_reset_presses_only_fire_where_there_is_no_action_2():
    assert w.FireReset(Count(5)).reset()[1] == {"t": 1}


@pytest.mark.parametrize("wrapper", [w.FireReset, w.FireOnLifeLoss])
def test_a_game_without_fire_is_refused(wrapper):
    game = Arcade(LONG)
    game.get_action_meanings = lambda: ["NOOP", "UP", "DOWN"]
    with pytest.raises(ValueError, match="no FIRE action"):
        wrapper(game)


@pytest.mark.parametrize("wrapper", [w.NoopReset, w.FireReset, w.FireOnLifeLoss])
def test_buttons_need_discrete_actions(wrapper):
    with pytest.raises(TypeError, match="Discrete"):
        wrapper(gymnasium.make("Pendulum-v1"))


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize(("length", "expected"), [(6, [(4, 4), (6, 2)]), (5, [(4, 4), (5, 1)])])
def test_max_and_skip_on_count(length, expected, truncate, reuse):
    env = w.MaxAndSkip(Count(length, truncate, reuse))
    env.reset()
    assert [(result[0][0], result[1]) for result in episode(env)] == expected


class Reusing(gymnasium.ObservationWrapper):
    def observation(self, observation):
        self.buffer = getattr(self, "buffer", observation.copy())
        self.buffer[:] = observation
        return self.buffer


@given(st.integers(1, 5), st.booleans(), seeds)
def test_max_and_skip_pools_the_last_two_frames_of_each_step(skip, pool, seed):
    plain, env = Wander(), w.MaxAndSkip(Reusing(Wander()), skip, pool)
    plain.reset(seed=seed), env.reset(seed=seed)
    frames = episode(plain)
    for start in range(0, len(frames), skip):
        group, result = frames[start : start + skip], env.step(0)
        np.testing.assert_array_equal(result[0], np.max([frame[0] for frame in group[-1 - pool :]], axis=0))
        assert result[1:] == (sum(frame[1] for frame in group), *group[-1][2:])


def test_max_and_skip_warns_on_an_env_that_skips_already():
    game = find_game("ALE/Pong-v5")
    for env in (gymnasium.make(game.spec), build(game), w.MaxAndSkip(Count())):
        with pytest.warns(UserWarning, match=r"skips frames already \(4 a step\)"):
            w.MaxAndSkip(env)


@given(scripts)
def test_episodic_life_ends_an_episode_at_each_lost_life_but_the_last(script):
    env = w.EpisodicLife(game := Arcade(script))
    env.reset()
    for _ in range(40):
        before, games = game.lives, len(game.games)
        terminated = env.step(2)[2]
        assert terminated == (game.over or 0 < game.lives < before)
        if terminated:
            goes_on, frames = not game.over, len(game.games[-1])
            assert_live(game, *env.reset())
            assert game.games[games - 1][frames:] == [0] * goes_on
            assert len(game.games) == len(game.scores) + 1  # No game is abandoned.


@pytest.mark.parametrize(
    ("steps", "seeds", "games"), [(1, [None], 2), (2, [None], 1), (2, [0], 2), (2, [None, None], 2), (3, [None], 2)]
)
def test_only_an_unseeded_reset_straight_after_a_lost_life_continues_the_game(steps, seeds, games):
    env = w.EpisodicLife(game := Arcade([(0, 0), (0, -1), *LONG]))
    env.reset()
    for _ in range(steps):
        env.step(1)
    for seed in seeds:
        env.reset(seed=seed)
    assert len(game.games) == games


def test_envs_without_lives_are_left_as_they_are():
    env = w.LifeLossPenalty(w.FireOnLifeLoss(w.EpisodicLife(Count(3))))
    env.reset()
    assert [(result[0][0], result[1]) for result in episode(env)] == [(1, 1), (2, 1), (3, 1)]


@given(scripts)
def test_fire_on_life_loss_fires_after_each_lost_life_and_keeps_the_return(script):
    env = w.FireOnLifeLoss(game := Arcade(script))
    env.reset()
    assert sum(result[1] for result in episode(env)) == game.score
    lives, expected = 3, [0]
    for _, change in script[: len(game.games[0]) - 1]:
        lives += change
        expected.append(int(change < 0 < lives))
    assert game.games == [expected]


@given(scripts, st.integers(0, 5))
def test_life_loss_penalty_charges_for_each_lost_life(script, penalty):
    env = w.LifeLossPenalty(Arcade(script), penalty)
    for _ in range(2):
        lives = env.reset()[1]["lives"]
        for (_, reward, _, _, info), (paid, _) in zip(episode(env), script, strict=False):
            assert reward == paid - penalty * (info["lives"] < lives)
            lives = info["lives"]


@given(st.sampled_from([0, 0.25, 0.8, 1]), seeds)
def test_sticky_actions_repeat_the_executed_action_as_often_as_asked(probability, seed):
    env = w.StickyActions(game := Arcade(LONG * 10), probability)
    for reset_seed in (seed, seed):
        env.reset(seed=reset_seed)
        for action in range(1000):
            env.step(action)
    executed = game.games[0]
    assert executed == game.games[1] and executed[0] == 0
    assert all(executed[t] in (t, executed[t - 1]) for t in range(1, 1000))
    assert np.mean([executed[t] != t for t in range(1, 1000)]) == pytest.approx(probability, abs=0.07)


@pytest.mark.parametrize("wrapper", [w.StickyActions, w.NoopReset])
def test_a_seed_fixes_the_draws_even_if_the_env_ignores_it(wrapper):
    class Unseeded(Arcade):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    env = wrapper(game := Unseeded(LONG))
    for seed in (0, 1, 2) * 2:
        env.reset(seed=seed)
        for action in range(40):
            env.step(action)
    assert game.games[:3] == game.games[3:]


def test_sticky_actions_hold_a_copy():
    env, action = w.StickyActions(game := Arcade(LONG), 1), np.array([1.0])
    env.reset()
    env.step(action)
    action[0] = 2
    env.step(action)
    assert game.games[0][1][0] == 1


@given(st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=9))
@example([0.5, -1e-300, 0.0])
def test_clip_reward_is_the_sign(rewards):
    env = w.ClipReward(Rewards(rewards))
    env.reset()
    assert [result[1] for result in episode(env)] == np.sign(rewards).tolist()
    assert np.isnan(env.reward(np.nan))


@given(st.sampled_from([(), (1,), (3,)]), st.integers(1, 6), st.integers(1, 6), st.booleans(), seeds)
def test_warp_frame_averages_blocks_of_luma(channels, width, height, grayscale, seed):
    space = spaces.Box(0, 255, (3 * height, 2 * width, *channels), np.uint8)
    env = w.WarpFrame(Wander(space), width, height, grayscale)
    picture = Wander(space).reset(seed=seed)[0].astype(float)
    if channels == (3,) and grayscale:
        picture = picture @ [0.299, 0.587, 0.114]
    expected = picture.reshape(height, 3, width, 2, -1).mean((1, 3))
    frame = env.reset(seed=seed)[0]
    assert frame in env.observation_space
    np.testing.assert_allclose(frame, expected if expected.shape[2] == 3 else expected[..., 0], atol=1.01)


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: w.MaxAndSkip(Count(), skip=0), ValueError, "skip"),
        (lambda: w.MaxAndSkip(Wander(spaces.Discrete(3))), TypeError, "pool=False"),
        (lambda: w.NoopReset(Count(), noop_max=-1), ValueError, "noop_max"),
        (lambda: w.WarpFrame(Count()), TypeError, "uint8 pictures"),
        (lambda: w.WarpFrame(Count(), width=0), ValueError, "width"),
        (lambda: w.StickyActions(Count(), 1.5), ValueError, "probability"),
        (lambda: w.LifeLossPenalty(Count(), -1), ValueError, "penalty"),
    ],
)
def test_bad_arguments_are_named(make, error, text):
    with pytest.raises(error, match=text):
        make()


def test_max_and_skip_warns_over_gymnasiums_own():
    with pytest.warns(UserWarning, match="skips frames already"):
        w.MaxAndSkip(gymnasium.wrappers.MaxAndSkipObservation(Count(50)))


def test_a_factorys_seed_fixes_the_draws_of_wrappers_outside_an_env_that_ignores_seeds():
    class Unseeded(Arcade):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    def actions():
        env = w.StickyActions(w.NoopReset(make_env(lambda: Unseeded(LONG), seed=0)), 0.5)
        env.reset()
        for t in range(60):
            env.step(t % 3)
        return env.unwrapped.games

    assert actions() == actions()
