import pytest
from hypothesis import given
from hypothesis import strategies as st

from envkit.testing import Count, Rewards
from envkit.wrappers import DelayedReward, ScaleReward, StepPenalty, TimeLimit, TimeLimitPenalty
from tests.wrappers.playing import episode, reward_lists


def test_delayed_count():
    assert episode(DelayedReward(Count(7), 3)).rewards == [0, 0, 3, 0, 0, 3, 1]


@given(reward_lists, st.integers(1, 14), st.booleans(), st.integers(0, 5))
def test_a_delay_pays_everything_so_far_on_each_due_step_and_nothing_between(rewards, delay, truncate, abandoned):
    env = DelayedReward(Rewards(rewards, truncate), delay)
    episode(env, steps=abandoned)
    paid = episode(env).rewards
    assert sum(paid) == sum(rewards)
    for step in range(1, len(rewards)):
        assert sum(paid[:step]) == sum(rewards[: step - step % delay])


@given(reward_lists)
def test_a_delay_of_one_changes_nothing(rewards):
    assert episode(DelayedReward(Rewards(rewards), 1)).rewards == rewards


@given(reward_lists, st.integers(-3, 3), st.integers(0, 3))
def test_scale_and_step_penalty_apply_to_every_reward_in_their_order(rewards, scale, penalty):
    env = StepPenalty(ScaleReward(Rewards(rewards), scale), penalty)
    assert episode(env).rewards == [reward * scale - penalty for reward in rewards]


@given(reward_lists, st.integers(1, 13))
def test_only_an_episode_that_runs_out_of_time_pays_for_it(rewards, limit):
    expected = rewards[:limit]
    expected[-1] -= 5 * (limit < len(rewards))
    assert episode(TimeLimitPenalty(TimeLimit(Rewards(rewards), limit), 5)).rewards == expected


def test_finishing_on_the_last_allowed_step_costs_nothing():
    assert episode(TimeLimitPenalty(TimeLimit(Count(2), 2), 5)).rewards == [1, 1]


@pytest.mark.parametrize(
    ("wrapper", "value", "error", "message"),
    [
        (DelayedReward, 0, ValueError, "delay=0"),
        (DelayedReward, 1.5, TypeError, "delay"),
        (ScaleReward, float("inf"), ValueError, "scale"),
        (StepPenalty, -0.1, ValueError, "subtracted"),
        (TimeLimitPenalty, -1, ValueError, "subtracted"),
        (TimeLimitPenalty, "1", TypeError, "penalty"),
    ],
)
def test_refusals(wrapper, value, error, message):
    with pytest.raises(error, match=message):
        wrapper(Count(), value)
