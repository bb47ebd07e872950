import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import envkit
from envkit.agents.collector import Collector, Transitions, stacked
from envkit.agents.replay import Replay


def count(replay, start, stop, terminated=(), truncated=()):
    """Add steps of one env whose observation, action and reward are the step's number."""
    for t in range(start, stop):
        parts = [float(t)], t, t, [t + 1.0], t in terminated, t in truncated
        replay.add(Transitions(*(np.array([part]) for part in parts)))


def by_action(batch):
    columns = batch.returns.tolist(), batch.discounts.tolist(), batch.next_observations.ravel().tolist()
    return dict(zip(batch.actions.tolist(), zip(*columns, strict=True), strict=True))


def test_n_step_returns_stop_at_endings_and_at_the_newest_step():
    replay = Replay(7, np.zeros((1, 1)), stacked=False)
    count(replay, 0, 9, terminated=[3], truncated=[5])
    assert by_action(replay.sample(np.random.default_rng(0), 200, 2, 0.5, prioritized=False)) == {
        2: (3.5, 0, 4),
        3: (3, 0, 4),
        4: (6.5, 0.25, 6),
        5: (5, 0.5, 6),
        6: (9.5, 0.25, 8),
        7: (11, 0.25, 9),
        8: (8, 0.5, 9),
    }


def test_n_step_returns_do_not_cross_a_reset_by_hand():
    replay = Replay(9, np.zeros((1, 1)), stacked=False)
    count(replay, 1, 2)
    count(replay, 7, 8)
    assert by_action(replay.sample(np.random.default_rng(0), 50, 2, 0.5, prioritized=False))[1] == (1, 0.5, 2)


def test_steps_are_drawn_in_proportion_to_their_priorities():
    replay = Replay(3, np.zeros((1, 1)), stacked=False)
    count(replay, 0, 3)
    replay.prioritize(np.arange(3), np.array([5.0, 1, 4]))
    count(replay, 3, 4)  # Replaces step 0, with the top priority.
    batch = replay.sample(np.random.default_rng(0), 20_000, 1, 1.0, prioritized=True)
    np.testing.assert_allclose(np.bincount(batch.actions) / 20_000, [0, 0.1, 0.4, 0.5], atol=0.01)
    np.testing.assert_allclose(batch.probabilities, np.array([0, 0.1, 0.4, 0.5])[batch.actions])


@given(st.integers(1, 30), st.integers(1, 3), st.integers(1, 4), st.floats(0, 1), st.floats(0, 1))
def test_every_sample_is_a_step_that_was_added(capacity, n, depth, sliding, ending):
    rng, added = np.random.default_rng(0), []
    before = rng.integers(3, size=(n, depth, 2))
    replay = Replay(capacity, before, stacked=True)
    for t in range(40):
        after, slid, ended = rng.integers(3, size=before.shape), rng.random(n) < sliding, rng.random(n) < ending
        after[slid, :-1] = before[slid, 1:]
        replay.add(Transitions(before, t * n + np.arange(n), np.zeros(n), after, ended, ended))
        added += zip(before, after, strict=True)
        before = np.where(ended[:, None, None], rng.integers(3, size=before.shape), after)
        replay = pickle.loads(pickle.dumps(replay))
        batch = replay.sample(rng, 20, 1, 1.0, prioritized=False)
        assert np.array_equal(
            np.stack([batch.observations, batch.next_observations], 1), np.array(added)[batch.actions]
        )


@pytest.mark.parametrize("protocol", ["deepmind", "gymnasium"])
def test_each_atari_frame_is_stored_once(protocol):
    rng = np.random.default_rng(0)
    with envkit.make_vec("Breakout", 1, seed=0, atari=protocol, backend="dummy") as envs:
        collector = Collector(envs)
        rollout = stacked([collector.step(lambda _: rng.integers(4, size=1)) for _ in range(300)])
    replay = Replay(1000, rollout.observations[0], stacked=True)
    for step in zip(*rollout, strict=True):
        replay.add(Transitions(*step))
    episodes = 1 + rollout.terminated.sum()
    assert episodes > 1
    assert replay.frames_added <= 300 + 2 * episodes
    assert len(pickle.dumps(replay)) < 350 * 84 * 84
    batch = replay.sample(rng, 1000, 1, 1.0, prioritized=False)
    assert np.array_equal(batch.observations, rollout.observations[batch.slots, 0])
    assert np.array_equal(batch.next_observations, rollout.next_observations[batch.slots, 0])
