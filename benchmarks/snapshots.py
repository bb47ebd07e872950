"""Time one snapshot and one restore against the least that could stand for them: python benchmarks/snapshots.py.

The limits are for calls that follow each other, as the baseline's do. The other rows time single calls among steps,
which leave the processor's caches cold. The contenders take turns, and each figure is the median over the rounds.
The exit status is 1 if a ratio is over its limit.
"""

import argparse
import copy
import pickle
import random
import statistics
import sys
import time
from collections import defaultdict

import envkit

PAIR, BATCH = "snapshot and restore", 10


def pickled(env):
    return pickle.loads(pickle.dumps(env.unwrapped))


# The id, what it is held against, how to time that if it is not a step, and the limit for the ratio.
CASES = [
    ("Breakout", "step", None, 4),
    ("CartPole-v1", "pickle's round trip of the bare env", pickled, 2.5),
    ("minigrid:MiniGrid-DoorKey-8x8-v0", "pickle's round trip of the bare env", pickled, 3),
    ("Hopper-v5", "copy.copy of its MjData", lambda env: copy.copy(env.unwrapped.data), 3),
]


def measure(env, baseline, rounds):
    """Return the median seconds of each kind of call."""
    seconds, tree = defaultdict(list), []

    def timed(name, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[name].append(time.perf_counter() - start)
        return result

    def step(name):
        _, _, terminated, truncated, _ = timed(name, env.step, env.action_space.sample())
        if terminated or truncated:
            env.reset()

    env.reset()
    for _ in range(rounds):
        for _ in range(BATCH):
            step("baseline") if baseline is None else timed("baseline", baseline, env)
        step("warming up")
        for _ in range(BATCH):
            timed(PAIR, lambda: envkit.restore(env, envkit.snapshot(env)))
        step("warming up")
        older = timed("snapshot after a step", envkit.snapshot, env)
        step("warming up")
        timed("restore after a step", envkit.restore, env, older)
        step("step after a restore")
        step("step")
        tree.append(state := envkit.snapshot(env))
        if len(tree) == 2:
            envkit.restore(env, tree[0])  # The first return to an older state tells a MuJoCo env that it is searched.
    for node in random.Random(0).sample(tree, len(tree)):  # As a search does: any node, and then a new one.
        timed(f"{PAIR} in a tree", lambda node: (envkit.restore(env, node), envkit.snapshot(env)), node)
        step("warming up")
    del seconds["warming up"]
    return {name: statistics.median(values) for name, values in seconds.items()}, len(pickle.dumps(state))


def seeded_resets(game, rounds):
    """Return the median seconds of a seeded reset, with a load of the cartridge and without."""
    envs = envkit.atari.build(envkit.atari.find_game(game), fused=False), envkit.make_env(game)
    seconds = [], []
    for seed in range(rounds):
        for env, found in zip(envs, seconds, strict=True):
            start = time.perf_counter()
            env.reset(seed=seed)
            found.append(time.perf_counter() - start)
    return map(statistics.median, seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds, over = parser.parse_args().rounds, False
    for id, against, baseline, limit in CASES:
        with envkit.make_env(id, seed=0) as env:
            medians, size = measure(env, baseline, rounds)
        unit = medians.pop("baseline")
        over |= medians[PAIR] > limit * unit
        print(f"{id}: {size / 1000:.1f} kB. 1x is one {against}, {unit * 1e6:.0f} us.")
        for name, value in medians.items():
            print(f"  {name:<36}{value * 1e6:8.0f} us{value / unit:7.2f}x", f"(at most {limit}x)" * (name == PAIR))
    for game in ("Breakout", "Seaquest"):
        loading, quick = seeded_resets(game, 5)
        print(
            f"A seeded reset of {game}: {quick * 1e3:.1f} ms, or {loading * 1e3:.0f} ms with a load of the cartridge."
        )
    return over


if __name__ == "__main__":
    sys.exit(main())
