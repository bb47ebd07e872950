"""Train a recurrent PPO on a memory task, with a curriculum: python examples/recurrent_ppo.py [STEPS] [SEED]"""

import sys

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn.functional import one_hot

import envkit
from envkit.vec import VecToTorch
from envkit.wrappers import PreviousAction

N_ENVS, ROLLOUT, EPOCHS, HIDDEN = 32, 24, 4, 32
GAMMA, LAMBDA, CLIP, ENTROPY_WEIGHT = 0.97, 0.9, 0.2, 0.01
LONGEST_CORRIDOR = 10


class TwoJunctions(gymnasium.Env):
    """Turn left or right, walk down a corridor, and turn again. The same side pays at both junctions.

    Nothing shows which side that is, so the agent must remember its first turn and what that paid. Without memory,
    the second turn is right half of the time.
    """

    FORWARD = 2  # 0 turns left and 1 turns right.

    def __init__(self):
        self.observation_space = gymnasium.spaces.Discrete(3)  # The first junction, the corridor, the second junction.
        self.action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.corridor = (options or {}).get("corridor", LONGEST_CORRIDOR)
        self.paying_side, self.position = self.np_random.integers(2), 0
        return 0, {}

    def step(self, action):
        at_junction = self.position in (0, self.corridor + 1)
        self.position += int(at_junction != (action == self.FORWARD))  # Any other move bumps into a wall.
        paid = bool(at_junction and action == self.paying_side)
        finished = self.position > self.corridor + 1
        place = (self.position > 0) + (self.position > self.corridor)
        return place, float(paid), finished, False, {"success": finished and paid}


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(3 + 3 + 1, HIDDEN), nn.Tanh())
        self.cell = nn.GRUCell(HIDDEN, HIDDEN)
        self.actor, self.critic = nn.Linear(HIDDEN, 3), nn.Linear(HIDDEN, 1)

    def remember(self, inputs, memory, episode_start):
        """Run the GRU over inputs of `[time, env, ...]`, and return its state after each step."""
        states = []
        for encoded, keep in zip(self.encoder(inputs), ~episode_start[..., None], strict=True):
            states.append(memory := self.cell(encoded, memory * keep))
        return torch.stack(states)

    def policy(self, memory):
        return Categorical(logits=self.actor(memory), validate_args=False)

    def value(self, memory):
        return self.critic(memory).squeeze(-1)


def features(observations):
    """Join the three parts that PreviousAction gives, for one observation or for a batch."""
    places, actions = one_hot(observations["observation"], 3), one_hot(observations["action"], 3)
    return torch.cat([places, actions, observations["reward"]], dim=-1)


def make_envs(n, seed, **options):
    envs = envkit.make_vec(
        TwoJunctions, n, seed, backend="dummy", max_episode_steps=40, wrappers=[PreviousAction], **options
    )
    return VecToTorch(envs)


def advantages_of(rewards, values, next_values, terminated, ended):
    """GAE. A time limit bootstraps from the final observation's value, and a termination does not."""
    advantages = rewards + GAMMA * next_values * ~terminated - values
    for t in reversed(range(len(advantages) - 1)):
        advantages[t] += GAMMA * LAMBDA * ~ended[t] * advantages[t + 1]
    return advantages


def train(agent, envs, steps):
    optimizer = torch.optim.Adam(agent.parameters(), lr=5e-3)
    corridor = 1
    envs.set_reset_options({"corridor": corridor})
    observations, _ = envs.reset()
    memory, episode_start = torch.zeros(N_ENVS, HIDDEN), torch.ones(N_ENVS, dtype=torch.bool)

    for step in range(0, steps, N_ENVS * ROLLOUT):
        first_memory, rollout, successes = memory, [], []
        with torch.no_grad():
            for _ in range(ROLLOUT):
                inputs = features(observations)
                (memory,) = agent.remember(inputs[None], memory, episode_start[None])
                actions = agent.policy(memory).sample()
                observations, rewards, terminated, truncated, infos = envs.step(actions)
                ended, next_inputs = terminated | truncated, features(observations)
                for index in ended.nonzero().ravel().tolist():  # `observations` already shows the next episode.
                    next_inputs[index] = features(infos["final_obs"][index])
                    successes.append(infos["final_info"]["success"][index])
                rollout.append((inputs, episode_start, memory, actions, rewards, next_inputs, terminated, ended))
                episode_start = ended

            inputs, starts, memories, actions, rewards, next_inputs, *ends = map(
                torch.stack, zip(*rollout, strict=True)
            )
            next_memories = agent.cell(agent.encoder(next_inputs).flatten(0, 1), memories.flatten(0, 1))
            values, old_log_probs = agent.value(memories), agent.policy(memories).log_prob(actions)
            advantages = advantages_of(rewards, values, agent.value(next_memories).view_as(values), *ends)
            returns, advantages = values + advantages, (advantages - advantages.mean()) / (advantages.std() + 1e-8)

        for _ in range(EPOCHS):  # Each pass replays the whole rollout in order, so that gradients reach back in time.
            memories = agent.remember(inputs, first_memory, starts)
            policy = agent.policy(memories)
            ratio = (policy.log_prob(actions) - old_log_probs).exp()
            gain = torch.min(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            loss = (0.5 * (agent.value(memories) - returns).square() - gain - ENTROPY_WEIGHT * policy.entropy()).mean()
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()

        if corridor < LONGEST_CORRIDOR and successes and np.mean(successes) > 0.85:
            corridor += 1
            envs.set_reset_options({"corridor": corridor})  # Every later autoreset uses it.
            print(f"Step {step}: the corridor grows to {corridor}")


def success_rate(agent, envs, episodes=200):
    memory = torch.zeros(envs.num_envs, HIDDEN)

    @torch.no_grad()
    def policy(observations, episode_start):  # `evaluate` passes `episode_start` because this parameter asks for it.
        nonlocal memory
        (memory,) = agent.remember(features(observations)[None], memory, episode_start[None])
        return agent.actor(memory).argmax(1)

    return np.mean([info["success"] for info in envkit.evaluate(policy, envs, episodes).infos])


def main(steps=60_000, seed=0):
    torch.manual_seed(seed)
    agent = Agent()
    with make_envs(N_ENVS, seed) as envs:
        train(agent, envs, steps)
    with make_envs(20, seed + 1000, reset_options={"corridor": LONGEST_CORRIDOR}) as envs:
        print(f"Success rate in a corridor of {LONGEST_CORRIDOR}: {success_rate(agent, envs):.2f}")
    return agent


if __name__ == "__main__":
    torch.set_num_threads(1)  # The network is too small to gain from more.
    main(*map(int, sys.argv[1:]))
