"""Train a DQN on CartPole in a CleanRL-style loop: python examples/with_cleanrl.py [STEPS]"""

import copy
import sys

import numpy as np
import torch
from torch import nn

import envkit
from envkit.adapters import to_cleanrl

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 40_000
torch.manual_seed(0)
rng = np.random.default_rng(0)
network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), lr=1e-3)
replay = []


def greedy(obs):
    return network(torch.as_tensor(obs)).argmax(1).numpy()


def learn():
    batch = [replay[i] for i in rng.integers(len(replay), size=64)]
    obs, actions, rewards, next_obs, terminated = (torch.as_tensor(np.array(x)) for x in zip(*batch, strict=True))
    with torch.no_grad():
        goals = rewards.float() + 0.99 * target(next_obs).amax(1) * ~terminated
    loss = nn.functional.smooth_l1_loss(network(obs).gather(1, actions[:, None])[:, 0], goals)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


with to_cleanrl(envkit.make_vec("CartPole-v1", n=4, seed=0)) as envs:
    obs, _ = envs.reset()
    for step in range(0, steps, envs.num_envs):
        explore = rng.random(envs.num_envs) < max(0.05, 1 - 3 * step / steps)
        actions = np.where(explore, envs.action_space.sample(), greedy(obs))
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)

        real_next_obs = next_obs.copy()
        for i, info in enumerate(infos.get("final_info", [])):
            if info is not None:
                real_next_obs[i] = infos["final_observation"][i]
                if "episode" in info:
                    print(f"step={step} return={info['episode']['r']}")
        replay.extend(zip(obs, actions, rewards, real_next_obs, terminations, strict=True))
        obs = next_obs

        learn()
        if step % 400 == 0:
            target.load_state_dict(network.state_dict())
    print("Score:", envkit.evaluate(greedy, envs))
