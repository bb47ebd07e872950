import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

import envkit
from envkit.spaces import leaves, pick
from envkit.testing import Wander
from envkit.vec import VecFrameStack
from envkit.wrappers import FrameStack, PreviousAction

ACTIONS = [
    spaces.Discrete(3),
    spaces.Discrete(3, start=2),
    spaces.Discrete(2, start=-5),
    spaces.Box(0.5, 1, (2,)),
    spaces.Dict(dials=spaces.MultiDiscrete([2, 3], start=[1, -7]), rest=spaces.Tuple([spaces.MultiBinary(2)])),
]


@pytest.mark.parametrize("actions", ACTIONS, ids=str)
def test_it_shows_the_last_action_and_reward_and_zeros_after_a_reset(actions):
    env, plain = PreviousAction(Wander(None, actions)), Wander(None, actions)
    actions.seed(0)
    for seed in (0, 1):
        seen, _ = env.reset(seed=seed)
        assert seen in env.observation_space
        assert data_equivalence(seen["observation"], plain.reset(seed=seed)[0], exact=True)
        assert seen["reward"].tolist() == [0]
        assert not any(np.any(pick(seen["action"], path)) for path, _ in leaves(actions))
        action = actions.sample()
        seen, reward, *_ = env.step(action)
        expected = plain.step(action)
        assert reward == expected[1] and seen in env.observation_space
        wanted = {"observation": expected[0], "action": action, "reward": np.float32([reward])}
        assert data_equivalence(seen, wanted, exact=True)


def test_an_env_that_writes_into_the_action():
    class Scribbler(Wander):
        def step(self, action):
            action[:] = 0
            return super().step(action)

    env = PreviousAction(Scribbler(None, spaces.Box(-1, 1, (1,))))
    env.reset(seed=0)
    assert env.step(np.float32([0.5]))[0]["action"].tolist() == [0.5]


def test_actions_that_are_not_numbers_are_refused():
    with pytest.raises(TypeError, match=r"action\['say'\] is Text"):
        PreviousAction(Wander(None, spaces.Dict(say=spaces.Text(3))))


def test_a_history_of_actions_is_the_same_stacked_in_each_env_or_in_the_batch():
    options = {"seed": 0, "backend": "dummy", "max_episode_steps": 4}
    each = envkit.make_vec("CartPole-v1", 2, wrappers=[PreviousAction, FrameStack], **options)
    batch = VecFrameStack(envkit.make_vec("CartPole-v1", 2, wrappers=[PreviousAction], **options), 4)
    assert data_equivalence(each.reset()[0], batch.reset()[0], exact=True)
    histories = []
    for actions in ([1, 0], [1, 1], [0, 1], [1, 1], [1, 0]):
        seen = each.step(np.array(actions))[0]
        assert data_equivalence(seen, batch.step(np.array(actions))[0], exact=True)
        histories.append(seen["action"].tolist())
    assert histories[2:] == [[[0, 1, 1, 0], [0, 0, 1, 1]], [[0] * 4] * 2, [[0, 0, 0, 1], [0] * 4]]
