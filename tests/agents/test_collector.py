import numpy as np
import pytest
import torch
from gymnasium import spaces

import envkit
from envkit.agents.a2c import A2C
from envkit.agents.collector import ActionCodec, Collector, stacked
from envkit.agents.dqn import DQN
from envkit.agents.networks import ActorCritic
from envkit.agents.reinforce import Reinforce
from envkit.testing.envs import Count


def counting(*lengths, truncate=False):
    def arguments(rank):
        return {"length": lengths[rank], "truncate": truncate}

    def make(length, truncate):
        env = Count(length, truncate, reuse=True)
        env.observation_space = spaces.Box(0, 99, (1,), np.float32)
        return env

    return Collector(envkit.make_vec(make, len(lengths), backend="dummy", env_kwargs=arguments))


def test_an_ending_leads_to_the_final_observation():
    collector = counting(3)
    rollout = stacked([collector.step(lambda observations: np.zeros(1, int)) for _ in range(4)])
    assert rollout.observations.ravel().tolist() == [0, 1, 2, 0]
    assert rollout.next_observations.ravel().tolist() == [1, 2, 3, 1]
    assert rollout.terminated.ravel().tolist() == [False, False, True, False]
    assert collector.scores == [3]


@pytest.mark.parametrize(("truncate", "last"), [(False, 1 - 20), (True, 1 + 0.5 * 30 - 20)])
def test_advantages_bootstrap_from_the_final_observation_only_at_a_truncation(truncate, last):
    settings = A2C.choose({"gamma": 0.5, "gae_lambda": 0.0, "rollout_steps": 4})
    agent = A2C(counting(3, truncate=truncate), settings)
    rollout = agent.gather()
    agent.network = lambda observations: (None, 10 * torch.as_tensor(observations).ravel())
    assert agent.advantages(rollout, agent.network(rollout.observations)[1]).tolist() == [6, 1, last, 6]


@pytest.mark.parametrize(("truncate", "double", "target"), [(False, True, 1), (True, True, 2.5), (True, False, 4)])
def test_dqn_targets(truncate, double, target):
    agent = DQN(counting(3, truncate=truncate), DQN.choose({"double": double}))
    for _ in range(3):
        agent.replay.add(agent.collector.step(agent.explore))
    agent.network = lambda observations: torch.as_tensor(observations) * torch.tensor([1, 0])
    agent.target = lambda observations: torch.as_tensor(observations) * torch.tensor([1, 2])
    batch = agent.replay.sample(agent.rng, 50, 1, 0.5, prioritized=False)
    assert set(agent.targets(batch)[batch.observations[:, 0] == 2].tolist()) == {target}


def test_reinforce_plays_one_whole_episode_in_each_env():
    agent = Reinforce(counting(2, 5), Reinforce.choose({"n_envs": 2}))
    agent.advance()
    assert (agent.steps, agent.collector.scores) == (7, [2, 5])


def test_actions_are_scaled_clipped_and_offset():
    codec = ActionCodec(spaces.Box(np.float32([0, -np.inf]), np.float32([10, np.inf])))
    assert codec.to_env(np.array([[0.0, 7], [3, -1]])).tolist() == [[5, 7], [10, -1]]
    assert codec.from_env(np.array([[0.0, 7]])).tolist() == [[-1, 7]]
    assert ActionCodec(spaces.Discrete(3, start=-1)).to_env(np.arange(3)).tolist() == [-1, 0, 1]
    with pytest.raises(ValueError, match="MultiBinary"):
        ActionCodec(spaces.MultiBinary(2))


@pytest.mark.parametrize(
    ("shape", "convolutions"), [((4,), 0), ((2, 2, 3), 0), ((10, 10, 10), 1), ((4, 84, 84), 3), ((40, 50, 3), 3)]
)
def test_the_network_suits_the_observations(shape, convolutions):
    network = ActorCritic(shape, ActionCodec(spaces.Discrete(3)), A2C.choose({}))
    assert sum(isinstance(layer, torch.nn.Conv2d) for layer in network.modules()) == convolutions
    assert network.act(np.zeros((2, *shape), np.uint8)).shape == (2,)


def test_sampled_actions_follow_the_policy():
    network = ActorCritic((1,), ActionCodec(spaces.Discrete(3)), A2C.choose({}))
    network.actor.bias.data = torch.tensor([0.1, 0.2, 0.7]).log()
    actions = network.act(np.zeros((20_000, 1)), network.noise(np.random.default_rng(0), 20_000))
    np.testing.assert_allclose(np.bincount(actions) / 20_000, [0.1, 0.2, 0.7], atol=0.01)
