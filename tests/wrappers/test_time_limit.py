import warnings
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from hypothesis import given
from hypothesis import strategies as st

import envkit
from envkit.testing import Count
from envkit.wrappers import MaxAndSkip, RemoveTimeLimit, ScaleReward, TimeLimit, time_limit
from envkit.wrappers.time_limit import replace_time_limit
from tests.wrappers.playing import episode

STILL = np.zeros(1, np.float32)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=100.0)
    monkeypatch.setattr(time_limit, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


@given(st.integers(1, 8), st.integers(1, 8), st.integers(0, 3))
def test_every_episode_ends_at_the_earlier_of_its_own_end_and_the_limit(length, limit, abandoned):
    env = TimeLimit(Count(length), np.int64(limit))
    for _ in range(2):
        episode(env, steps=abandoned)
        played = episode(env)
        assert len(played.rewards) == min(length, limit)
        assert (played.terminated, played.truncated) == (length <= limit, limit <= length)


def test_seconds_count_from_each_reset(clock):
    env = TimeLimit(Count(99), max_episode_seconds=2)
    for _ in range(2):
        clock.seconds += 50
        env.reset()
        clock.seconds += 1.5
        assert not env.step(0)[3]
        clock.seconds += 0.5
        assert env.step(0)[3]


def test_time_spent_in_a_snapshot_does_not_count(clock):
    env, later = (TimeLimit(Count(99), max_episode_seconds=2) for _ in range(2))
    env.reset()
    clock.seconds += 1.5
    state = envkit.snapshot(env)
    clock.seconds += 1000
    envkit.restore(later, state)
    assert not later.step(0)[3]
    clock.seconds += 0.5
    assert later.step(0)[3]


def test_only_an_unreachable_limit_warns():
    with pytest.warns(UserWarning, match="201 is unreachable.*200 steps.*RemoveTimeLimit"):
        assert TimeLimit(gymnasium.make("Pendulum-v1"), 201).spec.max_episode_steps == 200
    with pytest.warns(UserWarning, match="unreachable"):
        TimeLimit(ScaleReward(TimeLimit(Count(9), 2), 1), 3)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        TimeLimit(gymnasium.make("Pendulum-v1"), 200)
        TimeLimit(RemoveTimeLimit(gymnasium.make("Pendulum-v1")), 201)


@pytest.mark.parametrize(("steps", "length", "limit"), [(None, 200, 200), (300, 300, 300), (7, 7, 7), (-1, 450, None)])
def test_replacing_pendulums_limit(steps, length, limit):
    env = replace_time_limit(gymnasium.make("Pendulum-v1"), steps)
    for one in (env, gymnasium.make(env.spec), gymnasium.make(EnvSpec.from_json(env.spec.to_json()))):
        played = episode(one, action=STILL, steps=450)
        assert (len(played.rewards), played.truncated) == (length, limit is not None)
        assert one.spec.max_episode_steps == limit
    assert gymnasium.spec("Pendulum-v1").max_episode_steps == 200


@pytest.mark.parametrize("wrap", [TimeLimit, replace_time_limit])
def test_a_limit_outside_a_frame_skip_is_rebuilt_outside_it(wrap):
    env = wrap(MaxAndSkip(gymnasium.make("Pendulum-v1"), 4), 10)
    assert len(episode(gymnasium.make(env.spec), action=STILL).rewards) == 10


@given(st.lists(st.sampled_from(["ours", "theirs", "double"]), max_size=6), st.booleans())
def test_removal_reaches_every_limit_and_keeps_the_rest(names, truncate):
    env = gymnasium.make(EnvSpec("Count-v0", Count, max_episode_steps=2), length=5, truncate=truncate)
    for name in names:
        wrap = {"ours": TimeLimit, "theirs": gymnasium.wrappers.TimeLimit, "double": ScaleReward}[name]
        env = wrap(env, 2)
        assert env.spec.max_episode_steps == 2  # This also fills the caches that removal has to clear.
    env = RemoveTimeLimit(env)
    assert env.spec.max_episode_steps is None
    assert "TimeLimit" not in [wrapper.name for wrapper in env.spec.additional_wrappers]
    for one in (env, gymnasium.make(env.spec)):
        played = episode(one)
        assert played.rewards == [2 ** names.count("double")] * 5
        assert played.truncated == truncate


def test_removal_keeps_a_limit_in_seconds(clock):
    env = RemoveTimeLimit(TimeLimit(gymnasium.make("Pendulum-v1"), 2, max_episode_seconds=1))
    for one in (env, gymnasium.make(env.spec)):
        assert not episode(one, action=STILL, steps=5).truncated
        clock.seconds += 1
        assert one.step(STILL)[3]


def test_an_atari_protocols_step_limit_is_found_and_removed():
    env = envkit.make_env("Pong", max_episode_steps=5)
    assert episode(env).truncated
    with pytest.warns(UserWarning, match="after 5 steps"):
        TimeLimit(env, 6)
    env = RemoveTimeLimit(env)
    for one in (env, gymnasium.make(env.spec)):
        assert not episode(one, steps=8).truncated


def test_removal_leaves_a_registered_spec_alone():
    env = Count()
    env.spec = gymnasium.spec("Pendulum-v1")
    assert RemoveTimeLimit(env).spec.max_episode_steps is None
    assert gymnasium.spec("Pendulum-v1").max_episode_steps == 200


def test_gymnasium_recognises_the_limit():
    assert gymnasium.wrappers.TimeAwareObservation(TimeLimit(Count(9), 5)).max_timesteps == 5


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TimeLimit(Count()), ValueError, "needs max_episode_steps"),
        (lambda: TimeLimit(Count(), 0), ValueError, "max_episode_steps=0"),
        (lambda: TimeLimit(Count(), 2.5), TypeError, "max_episode_steps"),
        (lambda: TimeLimit(Count(), None, float("nan")), ValueError, "max_episode_seconds"),
        (lambda: TimeLimit(Count(), 2).step(0), gymnasium.error.ResetNeeded, "reset"),
        (lambda: envkit.make_env(Count, max_episode_steps=0), ValueError, "-1 for no limit"),
        (lambda: replace_time_limit(Count(), -2), ValueError, "max_episode_steps=-2"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()
