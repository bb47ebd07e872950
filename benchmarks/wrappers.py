"""Time what the vector wrappers add to a step, on the same envs, in turns.

Run: python benchmarks/wrappers.py [--id HalfCheetah-v5] [-n 8] [--backend auto] [--rounds 40]
"""

import argparse
import statistics
import time

import numpy as np
import torch

import envkit
from envkit.vec import VecMonitor, VecNormalize, VecToTorch, VecWrapper

STEPS = 100


def seconds(envs, actions):
    envs.reset(seed=0)  # Each contender simulates the very same steps.
    start = time.perf_counter()
    for batch in actions:
        envs.step(batch)
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", default="HalfCheetah-v5")
    parser.add_argument("-n", type=int, default=8)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    with envkit.make_vec(args.id, args.n, seed=0, backend=args.backend) as envs:
        actions = np.array([envs.action_space.sample() for _ in range(STEPS)])
        contenders = {kind.__name__: (kind(envs), list(actions)) for kind in (VecWrapper, VecMonitor, VecNormalize)}
        contenders["VecToTorch"] = VecToTorch(envs), list(torch.from_numpy(actions))
        bare, ratios = [], {name: [] for name in contenders}
        for _ in range(args.rounds):
            for name, contender in contenders.items():
                bare.append(seconds(envs, list(actions)))
                ratios[name].append(seconds(*contender) / bare[-1])
    print(f"{args.id} x {args.n}, {envs.backend}: {statistics.median(bare) / STEPS * 1e6:.0f} us for a bare step")
    for name, found in ratios.items():
        low, middle, high = (100 * (ratio - 1) for ratio in statistics.quantiles(found))
        print(f"{name:<14}{middle:+6.1f}%  (quartiles {low:+.1f}% to {high:+.1f}%)")


if __name__ == "__main__":
    main()
