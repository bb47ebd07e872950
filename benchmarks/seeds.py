"""Measure what isolating an env's random generators costs.

Run: python benchmarks/seeds.py [--rounds 3000]

Each row is the default against `isolate_rng=False`, on the same envs in one process, in alternating rounds. It gives
the best round of each, since the cost is far smaller than the noise of a busy machine. "Public route" is what the
same swap costs through `getstate`, `setstate` and their like. It exits with 1 if a vector env misses a limit.
"""

import argparse
import random
import sys
import time

import numpy as np

import envkit
from envkit.testing.envs import Count

LIMIT, TORCH_LIMIT = 1.0, 1.5  # Microseconds a step, and the further ones with torch loaded.
N, STEPS = 16, 8
MODULE = np.random.default_rng(0)


class Plain(Count):
    def __init__(self):
        super().__init__(length=10**9)


class Globals(Plain):
    def step(self, action):
        np.random.rand(), random.random()
        return super().step(action)


class Module(Plain):
    def step(self, action):
        MODULE.random()
        return super().step(action)


def single(id, **options):
    env = envkit.make_env(id, 0, **options)
    env.reset()
    return lambda: [env.step(0) for _ in range(N)]


def vector(id, **options):
    envs, actions = envkit.make_vec(id, N, 0, backend="dummy", **options), np.zeros(N, int)
    envs.reset()
    return lambda: envs.step(actions)


def public_route():
    for _ in range(2 * N):
        random.setstate(random.getstate()), np.random.set_state(np.random.get_state())


def best(plays, rounds):
    """The least microseconds for one env's step, for each of `plays`."""
    times = [[] for _ in plays]
    for _ in range(rounds):
        for play, found in zip(plays, times, strict=True):
            start = time.perf_counter()
            for _ in range(STEPS):
                play()
            found.append((time.perf_counter() - start) / (STEPS * N) * 1e6)
    return [min(found) for found in times]


def row(title, build, id, rounds):
    isolated, shared = best([build(id), build(id, isolate_rng=False)], rounds)
    print(f"{title:<44}{shared:>8.2f}{isolated:>9.2f}{isolated - shared:>7.2f}")
    return isolated - shared


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3000)
    rounds = parser.parse_args().rounds
    print(f"{'µs a step':<44}{'False':>8}{'default':>9}{'cost':>7}")
    row("CartPole-v1, make_vec", vector, "CartPole-v1", rounds // 3)
    row("Draws nothing, make_env", single, Plain, rounds)
    plain = row("Draws nothing, make_vec", vector, Plain, rounds)
    row("Draws from np.random and random, make_vec", vector, Globals, rounds)
    row("Draws from a module's Generator, make_vec", vector, Module, rounds // 3)
    print(f"{'Public route':<61}{best([public_route], 10)[0]:>7.2f}")
    import torch  # noqa: F401

    row("Draws nothing, torch loaded, make_env", single, Plain, rounds)
    loaded = row("Draws nothing, torch loaded, make_vec", vector, Plain, rounds)
    return plain > LIMIT or loaded - plain > TORCH_LIMIT


if __name__ == "__main__":
    sys.exit(main())
