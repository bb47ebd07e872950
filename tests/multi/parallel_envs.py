"""Parallel envs as users write them, and a plain reference for their rows."""

import os
import random
import time

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils.wrappers import BaseParallelWrapper

from envkit.make.recipe import seeds_for


class Market(ParallelEnv):
    """Traders come, go and come back at random. What they see and earn depends on all the actions so far."""

    metadata = {"name": "market_v0", "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, traders=3, churn=0.25, days=9, render_mode=None):
        self.possible_agents = [f"trader_{number}" for number in range(traders)]
        self.churn, self.days, self.render_mode = churn, days, render_mode
        self.rng, self.fee, self.trouble = np.random.default_rng(0), 0.0, None

    def observation_space(self, agent):
        return spaces.Box(1, 1e4, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.day, self.price = 0, (options or {}).get("price", 1.0)
        self.agents = [agent for agent in self.possible_agents if self.rng.random() < 0.6] or self.possible_agents[-1:]
        return self.observe(self.agents), {agent: {"day": 0} for agent in self.agents}

    def step(self, actions):
        assert set(actions) == set(self.agents)
        if self.trouble is not None and self.day == 1:
            self.make_trouble()
        self.day += 1
        self.price += sum(int(action) for action in actions.values()) + self.noise()
        joining = [a for a in self.possible_agents if a not in actions and self.rng.random() < self.churn]
        terminated = {agent: bool(self.rng.random() < self.churn) for agent in actions} | dict.fromkeys(joining, False)
        truncated = {agent: self.day >= self.days or bool(self.rng.random() < self.churn / 2) for agent in actions}
        if self.day >= self.days:
            terminated, joining = {agent: terminated[agent] for agent in actions}, []
        truncated |= dict.fromkeys(joining, False)
        rewards = {agent: self.price * (1 + actions.get(agent, 9)) - self.fee for agent in terminated}
        self.agents = [agent for agent in terminated if not (terminated[agent] or truncated[agent])]
        return self.observe(terminated), rewards, terminated, truncated, {a: {"day": self.day} for a in terminated}

    def observe(self, agents):
        return {a: np.float32([1 + self.day, self.price, 1 + self.possible_agents.index(a)]) for a in agents}

    def noise(self):
        return self.rng.random()

    def make_trouble(self):
        if self.trouble == "raise":
            raise RuntimeError("The market crashed.")
        return os._exit(3) if self.trouble == "exit" else time.sleep(60)

    def state(self):
        return np.array([self.day, self.price])

    def render(self):
        return np.full((16, 16, 3), self.day + 10 * self.noise(), np.uint8)


class CarelessMarket(Market):
    """It draws from the generators of the whole process."""

    def noise(self):
        return np.random.rand() + random.random()


class Doubled(BaseParallelWrapper):
    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: 2 * reward for agent, reward in rewards.items()}, *rest


class ByHand:
    """One parallel env, stepped through PettingZoo's own API. Results are lists in the order of `possible_agents`.

    Attributes:
        episodes: `(agent, return, length)` for each agent that acted, in the order of a log.
    """

    def __init__(self, env, seed, rank):
        self.env, self.seed, self.episodes = env, seeds_for(seed, rank)[0], []
        self.names = env.possible_agents
        self.blank = np.zeros(env.observation_space(self.names[0]).shape)

    def reset(self):
        observations, _ = self.env.reset(seed=self.seed)
        self.seed, self.flags, self.seen = None, dict.fromkeys(self.names, (True, False)), {}
        self.returns, self.lengths = dict.fromkeys(self.names, 0.0), dict.fromkeys(self.names, 0)
        return [observations.get(name, self.blank) for name in self.names]

    def step(self, actions):
        chosen = {name: action for name, action in zip(self.names, actions, strict=True) if name in self.env.agents}
        observations, rewards, terminated, truncated, _ = self.env.step(dict(chosen))
        for name in chosen:
            self.lengths[name] += 1
            self.flags[name], self.seen[name] = (terminated[name], truncated[name]), np.array(observations[name])
        for name, reward in rewards.items():
            self.returns[name] += float(reward)
        if not self.env.agents:
            self.episodes += [(n, self.returns[n], self.lengths[n]) for n in self.names if self.lengths[n]]
        last = {name: seen for name, seen in self.seen.items() if name in chosen or self.flags[name] == (False, True)}
        shown = {name: observations[name] for name in self.env.agents} or last
        return (
            [shown.get(name, self.blank) for name in self.names],
            [rewards.get(name, 0) for name in self.names],
            [(False, False) if self.env.agents else self.flags[name] for name in self.names],
        )

    @property
    def alive(self):
        return [name in self.env.agents for name in self.names]


def compare(envs, references, steps, mode="same_step", masks=False):
    """Play random actions in both, and require equal results. Returns how many rows were absent."""
    count, rng, absent = len(references[0].names), np.random.default_rng(0), 0
    observations, infos = envs.reset()
    expected = [reference.reset() for reference in references]
    for _ in range(steps):
        np.testing.assert_array_equal(observations, np.concatenate(expected))
        assert infos["alive"].tolist() == [alive for reference in references for alive in reference.alive]
        absent += (~infos["alive"]).sum()
        actions = envs.action_space.sample()
        moving = rng.random(len(references)) < 0.6 if masks else np.ones(len(references), bool)
        step = envs.step_masked(actions, moving.repeat(count)) if masks else envs.step(actions)
        observations, rewards, terminated, truncated, infos = step
        for index, reference in enumerate(references):
            rows, paid, flags = slice(index * count, (index + 1) * count), [0] * count, [(False, False)] * count
            if moving[index] and not reference.env.agents:
                expected[index] = reference.reset()
            elif moving[index]:
                expected[index], paid, flags = reference.step(actions[rows])
            assert rewards[rows].tolist() == paid
            assert list(zip(terminated[rows], truncated[rows], strict=True)) == flags
            if any(flags[0]) and mode == "same_step":
                np.testing.assert_array_equal(np.stack(infos["final_obs"][rows]), expected[index])
                expected[index] = reference.reset()
        if mode == "disabled" and (ended := terminated | truncated).any():
            np.testing.assert_array_equal(observations, np.concatenate(expected))
            observations, infos = envs.reset(options={"reset_mask": ended})
            expected = [
                old if each.env.agents else each.reset() for each, old in zip(references, expected, strict=True)
            ]
    return absent
