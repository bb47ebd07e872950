"""Train Stable-Baselines3's PPO on CartPole: python examples/with_sb3.py [STEPS]"""

import sys

from stable_baselines3 import PPO

import envkit
from envkit.adapters import to_sb3

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000

with envkit.make_vec("CartPole-v1", n=8, seed=0) as envs:
    model = PPO("MlpPolicy", to_sb3(envs), n_steps=64, batch_size=128, learning_rate=1e-3, seed=0, device="cpu")
    model.learn(steps)
    print("Score:", envkit.evaluate(lambda obs: model.predict(obs, deterministic=True)[0], envs))
