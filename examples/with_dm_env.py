"""Solve FrozenLake by Q-learning through dm_env: python examples/with_dm_env.py [STEPS]"""

import sys

import numpy as np

import envkit
from envkit.adapters import to_dm_env

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 20_000
rng = np.random.default_rng(0)
lake = {"env_kwargs": {"is_slippery": False}, "seed": 0}

with to_dm_env(envkit.make_env("FrozenLake-v1", **lake)) as env:
    values = np.zeros((env.observation_spec().num_values, env.action_spec().num_values))
    before = env.reset()
    for _ in range(steps):
        action = rng.integers(values.shape[1])
        after = env.step(action)
        values[before.observation, action] = after.reward + 0.95 * after.discount * values[after.observation].max()
        before = env.reset() if after.last() else after

with envkit.make_vec("FrozenLake-v1", **lake) as envs:
    print("Score:", envkit.evaluate(lambda obs: values[obs].argmax(1), envs))
