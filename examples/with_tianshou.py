"""Train Tianshou's DQN on CartPole: python examples/with_tianshou.py [STEPS]"""

import sys

import numpy as np
import torch
from tianshou.algorithm.modelfree.dqn import DQN, DiscreteQLearningPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.trainer import OffPolicyTrainerParams
from tianshou.utils.net.common import Net

import envkit
from envkit.adapters import to_tianshou

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
torch.manual_seed(0)
np.random.seed(0)

with envkit.make_vec("CartPole-v1", n=8, seed=0) as envs:
    network = Net(state_shape=4, action_shape=2, hidden_sizes=[64, 64])
    policy = DiscreteQLearningPolicy(model=network, action_space=envs.single_action_space, eps_training=0.1)
    dqn = DQN(policy=policy, optim=AdamOptimizerFactory(lr=1e-3), n_step_return_horizon=3, target_update_freq=100)
    collector = Collector(dqn, to_tianshou(envs), VectorReplayBuffer(20_000, 8), exploration_noise=True)
    dqn.run_training(
        OffPolicyTrainerParams(
            training_collector=collector,
            max_epochs=1,
            epoch_num_steps=steps,
            collection_step_num_env_steps=64,
            update_step_num_gradient_steps_per_sample=0.25,
            show_progress=False,
        )
    )
    print("Score:", envkit.evaluate(lambda obs: network(obs)[0].argmax(1).numpy(), envs))
