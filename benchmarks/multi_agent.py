"""Race make_vec against SuperSuit's concat_vec_envs_v1, with and without processes, on simple_spread.

Run: python benchmarks/multi_agent.py [-n 8] [--rounds 20]

It exits with 1 if envkit is less than 1.3 times as fast as the faster of the two.
"""

import argparse
import sys

import supersuit
from mpe2 import simple_spread_v4

import envkit
from envkit.bench.race import Contender, race
from envkit.system.resources import usable_cpus

TARGET = 1.3


def contender(envs):
    envs.reset(seed=0)

    def play(actions):
        for batch in actions:
            envs.step(batch)

    return Contender(play, envs.close)


def concatenated(n, processes):
    rows = supersuit.pettingzoo_env_to_vec_env_v1(simple_spread_v4.parallel_env())
    return supersuit.concat_vec_envs_v1(rows, n, num_cpus=processes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    # SuperSuit forks, so it goes first. Its number of processes is the user's to choose: it gets the better of two.
    counts = sorted({0, min(usable_cpus(), args.n), args.n})
    peers = {f"SuperSuit, num_cpus={count}": contender(concatenated(args.n, count)) for count in counts}
    envs = envkit.make_vec(simple_spread_v4.parallel_env, args.n, seed=0)
    contenders = {"envkit": contender(envs), **peers}
    try:
        result = race(contenders, envs.action_space.sample, args.n, args.rounds, turn_seconds=0.25)
    finally:
        for each in reversed(contenders.values()):
            each.close()
    print(f"simple_spread x {args.n}: env steps a second, and envkit's ratio (median and quartiles of the rounds)")
    print(f"{f'envkit, {envs.workers} workers':<24}{result.speed('envkit'):>8,.0f}")
    for name in peers:
        print(f"{name:<24}{result.speed(name):>8,.0f}  {result.describe('envkit', name)}")
    return result.ratio("envkit", result.hardest("envkit", list(peers)))[1] < TARGET


if __name__ == "__main__":
    sys.exit(main())
