"""Train skrl's PPO on CartPole: python examples/with_skrl.py [STEPS]"""

import sys

import torch
from skrl.agents.torch.ppo import PPO, PPO_CFG
from skrl.envs.wrappers.torch import wrap_env
from skrl.memories.torch import RandomMemory
from skrl.models.torch import CategoricalMixin, DeterministicMixin, Model
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from torch import nn

import envkit

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
set_seed(0)


class Network(Model):
    def __init__(self, env, outputs):
        Model.__init__(self, observation_space=env.observation_space, action_space=env.action_space, device=env.device)
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))

    def compute(self, inputs, role):
        return self.layers(inputs["observations"]), {}


class Policy(CategoricalMixin, Network):
    def __init__(self, env):
        Network.__init__(self, env, 2)
        CategoricalMixin.__init__(self)


class Value(DeterministicMixin, Network):
    def __init__(self, env):
        Network.__init__(self, env, 1)
        DeterministicMixin.__init__(self)


with envkit.make_vec("CartPole-v1", n=8, seed=0) as envs:
    env = wrap_env(envs, wrapper="gymnasium")
    config = PPO_CFG(rollouts=64, mini_batches=4, discount_factor=0.98, value_clip=0)
    config.experiment.write_interval = config.experiment.checkpoint_interval = 0
    policy = Policy(env)
    agent = PPO(
        models={"policy": policy, "value": Value(env)},
        memory=RandomMemory(memory_size=config.rollouts, num_envs=env.num_envs, device=env.device),
        observation_space=env.observation_space,
        action_space=env.action_space,
        device=env.device,
        cfg=config,
    )
    settings = {"timesteps": steps // env.num_envs, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=agent, cfg=settings).train()
    layers = policy.layers.cpu()
    print("Score:", envkit.evaluate(lambda obs: layers(torch.as_tensor(obs)).argmax(1).numpy(), envs))
