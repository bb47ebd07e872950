"""Time each adapter against its trainer's own vector env, in turns, with the same actions and default arguments.

Run: python benchmarks/trainers.py [--rounds 30]
"""

import argparse
from contextlib import ExitStack
from functools import partial

import gymnasium
import numpy as np
from gymnasium import spaces

import envkit
from envkit.bench.race import Contender, race

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


class Grid(gymnasium.Env):
    """A walk to a goal, with Dict observations, an info, and episodes of at most 20 steps."""

    action_space = spaces.Discrete(4)

    def __init__(self):
        place = spaces.Box(0, 7, (2,), np.int64)
        self.observation_space = spaces.Dict(agent=place, goal=place)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.agent, self.goal), self.t = self.np_random.integers(8, size=(2, 2)), 0
        return self._observe()

    def step(self, action):
        self.agent, self.t = np.clip(self.agent + MOVES[action], 0, 7), self.t + 1
        observation, info = self._observe()
        arrived = info["distance"] == 0
        return observation, float(arrived), arrived, self.t >= 20, info

    def _observe(self):
        return {"agent": self.agent, "goal": self.goal}, {"distance": int(np.abs(self.agent - self.goal).sum())}


def stepping(env):
    def play(batches):
        for batch in batches:
            env.step(batch)

    env.reset()
    return Contender(play, env.close)


def sb3(id, n, normalize=False):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    theirs = make_vec_env(id, n, seed=0)
    ours = envkit.adapters.to_sb3(envkit.make_vec(id, n, seed=0, normalize=normalize))
    return stepping(ours), stepping(VecNormalize(theirs) if normalize else theirs)


def torchrl(id, n):
    import torch
    from torchrl.envs import GymEnv, SerialEnv

    def contender(env):
        env.set_seed(0)
        latest = [env.reset()]

        def play(batches):
            for batch in batches:
                latest[0] = env.step_and_maybe_reset(latest[0].set("action", torch.from_numpy(batch)))[1]

        return Contender(play, env.close)

    theirs = SerialEnv(n, partial(GymEnv, id, categorical_action_encoding=True))
    return contender(envkit.adapters.to_torchrl(envkit.make_vec(id, n))), contender(theirs)


CASES = [
    ("to_sb3", "make_vec_env", sb3, Grid, 16),
    ("to_sb3", "make_vec_env", sb3, "CartPole-v1", 8),
    ("to_sb3, normalised", "VecNormalize", partial(sb3, normalize=True), "Pendulum-v1", 8),
    ("to_torchrl", "SerialEnv", torchrl, "CartPole-v1", 8),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    rounds = parser.parse_args().rounds
    print("| Adapter | Env | n | Steps/s | Against | Its steps/s | Ratio (quartiles) |\n" + "|---" * 7 + "|")
    for adapter, peer, build, id, n in CASES:
        with envkit.make_env(id) as env:
            actions = gymnasium.vector.utils.batch_space(env.action_space, n)
        actions.seed(0)
        with ExitStack() as stack:
            contenders = dict(zip((adapter, peer), build(id, n), strict=True))
            for contender in contenders.values():
                stack.callback(contender.close)
            result = race(contenders, actions.sample, n, rounds, 0.04)
        speeds = f"{result.speed(adapter):,.0f} | {peer} | {result.speed(peer):,.0f}"
        print(f"| {adapter} | {getattr(id, '__name__', id)} | {n} | {speeds} | {result.describe(adapter, peer)} |")


if __name__ == "__main__":
    main()
