import numpy as np
import pytest
import torch

import envkit
from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.collector import Collector
from envkit.wrappers import ScaleReward

EXPERTS = {
    "CartPole-v1": lambda seen: (seen @ [0.1, 0.5, 10, 2] > 0).astype(int),
    "MountainCar-v0": lambda seen: 2 * (seen[:, 1] > 0),
}


@pytest.fixture
def learner(tmp_path):
    def make(algorithm, env_id, wrappers=()):
        with envkit.make_vec(env_id, backend="dummy") as envs:
            envkit.collect(EXPERTS[env_id], envs, 1, seed=0).save(tmp_path / "demos.npz")
        settings = ALGORITHMS[algorithm].choose({"demos": tmp_path / "demos.npz", "n_envs": 2, "epochs": 1})
        envs = envkit.make_vec(env_id, 2, seed=0, backend="dummy", wrappers=wrappers)
        torch.manual_seed(0)
        return ALGORITHMS[algorithm](Collector(envs), settings)

    return make


@pytest.mark.parametrize(("env_id", "positive"), [("CartPole-v1", True), ("MountainCar-v0", False)])
def test_the_sign_of_the_reward_follows_the_experts_endings(learner, env_id, positive):
    agent = learner("gail", env_id)
    agent.advance()
    assert agent.positive is positive


def test_the_envs_rewards_are_not_learned_from(learner):
    agents = learner("gail", "CartPole-v1"), learner("gail", "CartPole-v1", [lambda env: ScaleReward(env, 50)])
    assert agents[0].advance() == agents[1].advance()


def test_the_bottleneck_holds_the_information_near_its_limit(learner):
    agent = learner("vail", "CartPole-v1")
    rollout = agent.gather()
    steps = rollout.observations.reshape(100, 4), rollout.actions.ravel()
    information = [agent.discriminate(*steps)["information"] for _ in range(300)]
    assert max(information) > 2
    assert np.mean(information[-50:]) < 1
