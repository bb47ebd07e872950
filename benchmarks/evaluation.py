"""Race evaluate against Stable-Baselines3's evaluate_policy, and time the seeded resets of Atari games.

Run: python benchmarks/evaluation.py [--rounds 3] [--episodes 100]

The episodes are very uneven: one in ten takes 200 steps and the others 2 to 10, and each step computes for 1 ms. The
libraries play different episodes, so their speeds are in steps of the episodes that they counted. Each round has a
seed of its own. It exits with 1 below 1.8 times the speed on DummyVecEnv, or below that on SubprocVecEnv.
"""

import argparse
import sys
import time

import gymnasium
import numpy as np

import envkit

N = 8
TARGETS = {"DummyVecEnv": 1.8, "SubprocVecEnv": 1.0}


class Uneven(gymnasium.Env):
    def __init__(self):
        self.observation_space, self.action_space = gymnasium.spaces.Box(0, 1, (4,)), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = 200 if self.np_random.random() < 0.1 else self.np_random.integers(2, 11)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        until = time.thread_time() + 0.001
        while time.thread_time() < until:
            pass
        self.left -= 1
        return np.zeros(4, np.float32), 1.0, bool(self.left == 0), False, {}


class Constant:
    def predict(self, observations, state=None, episode_start=None, deterministic=True):
        return np.ones(len(observations), int), state


class TimedResets(gymnasium.Wrapper):
    reset_seconds = 0.0

    def reset(self, *, seed=None, options=None):
        started, result = time.thread_time(), self.env.reset(seed=seed, options=options)
        self.reset_seconds += (time.thread_time() - started) * (seed is not None)
        return result


def race(rounds, episodes):
    from stable_baselines3.common import vec_env
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    def theirs(envs, seed):
        envs.seed(seed)
        return sum(evaluate_policy(Constant(), envs, episodes, return_episode_rewards=True)[1])

    def ours(envs, seed):
        return envkit.evaluate(Constant(), envs, episodes, seed, progress=False).lengths.sum()

    runners = {name: (theirs, make_vec_env(Uneven, N, vec_env_cls=getattr(vec_env, name))) for name in TARGETS}
    runners["envkit"] = ours, envkit.make_vec(Uneven, N)
    speeds = {name: [] for name in runners}
    for seed in range(0, rounds * N, N):
        for name, (run, envs) in runners.items():
            started = time.perf_counter()
            speeds[name].append(run(envs, seed) / (time.perf_counter() - started))
    workers = runners["envkit"][1].workers
    for _, envs in runners.values():
        envs.close()
    ratios = {name: np.divide(speeds["envkit"], speeds[name]) for name in TARGETS}
    print(f"{episodes} uneven episodes, n={N}: counted steps a second, and envkit's ratio (median and range)")
    print(f"{f'envkit, {workers} workers':<32}{np.median(speeds['envkit']):>8,.0f}")
    for name, each in ratios.items():
        spread = f"{np.median(each):.2f}x ({each.min():.2f}-{each.max():.2f})"
        print(f"{f'evaluate_policy, {name}':<32}{np.median(speeds[name]):>8,.0f}  {spread}")
    return all(np.median(ratios[name]) >= target for name, target in TARGETS.items())


def atari(game, episodes):
    """Always pressing one button loses quickly, so resets weigh more here than for a trained agent."""
    with envkit.make_vec(game, 4, backend="dummy", wrappers=[TimedResets]) as envs:
        started = time.thread_time()
        result = envkit.evaluate(Constant(), envs, episodes, seed=0, progress=False)
        seconds, resets = time.thread_time() - started, sum(envs.get_attr("reset_seconds"))
    print(f"{game:<16}{result.lengths.mean():>14.0f}{1000 * resets / episodes:>20.1f}{resets / seconds:>14.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=100)
    args = parser.parse_args()
    met = race(args.rounds, args.episodes)
    print(f"\n{'Atari':<16}{'steps a game':>14}{'ms a seeded reset':>20}{'of the time':>14}")
    for game in "Breakout", "Pong", "SpaceInvaders":
        atari(game, 8)
    return not met


if __name__ == "__main__":
    sys.exit(main())
