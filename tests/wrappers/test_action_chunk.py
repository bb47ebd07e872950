from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import envkit
from envkit.spaces import row
from envkit.testing import Count, Wander
from envkit.wrappers import ActionChunk, RecordTrajectory
from tests.wrappers.playing import seeds

ACTIONS = [
    spaces.Discrete(3, start=1),
    spaces.Box(-1, 1, (2,)),
    spaces.Dict(grip=spaces.MultiBinary(2), arm=spaces.Tuple([spaces.Box(0, 1, (3,)), spaces.MultiDiscrete([2, 4])])),
]


@given(st.sampled_from(ACTIONS), st.integers(1, 5), seeds)
def test_a_chunk_is_its_actions_in_order_until_the_episode_ends(space, k, seed):
    env, plain = (
        ActionChunk(RecordTrajectory(Wander(action_space=space)), k),
        RecordTrajectory(Wander(action_space=space)),
    )
    env.reset(seed=seed), plain.reset(seed=seed), env.action_space.seed(seed)
    ended = False
    while not ended:
        chunk, total = env.action_space.sample(), 0.0
        for index in range(k):
            expected = plain.step(row(space, chunk, index))
            total += expected[1]
            if ended := expected[2] or expected[3]:
                break
        *result, info = env.step(chunk)
        np.testing.assert_equal(result, [expected[0], total, *expected[2:4]])
    np.testing.assert_equal(info["trajectory"].actions, expected[4]["trajectory"].actions)


@pytest.mark.parametrize("action", [0, [0], [0, 0, 0], [[0, 0]]])
def test_a_chunk_of_another_shape_is_refused_before_any_step(action):
    env = ActionChunk(Count(), 2)
    env.reset()
    with pytest.raises(ValueError, match=r"2 actions, in the shape \(2,\)"):
        env.step(action)
    assert env.unwrapped.t == 0


def test_limits_logs_and_snapshots_count_the_envs_own_steps(tmp_path, backend):
    options = {"max_episode_steps": 7, "wrappers": [partial(ActionChunk, k=3)], "backend": backend}
    chunks = np.ones((2, 3, 1), np.float32)
    with envkit.make_vec("Pendulum-v1", 2, 0, tmp_path, **options) as envs:
        envs.reset()
        envs.step(chunks)
        state = envkit.snapshot(envs)
        first = [envs.step(chunks)[:4] for _ in range(2)]
        envkit.restore(envs, state)
        np.testing.assert_equal([envs.step(chunks)[:4] for _ in range(2)], first)
    assert first[1][3].all() and envkit.load_results(tmp_path)["l"].tolist() == [7, 7]
