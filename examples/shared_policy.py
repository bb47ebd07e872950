"""Train one policy for all the agents of simple_spread, with Stable-Baselines3's PPO.

    python examples/shared_policy.py [STEPS [SEED]]

Each agent is a row of the vector env, so PPO sees 24 ordinary envs. STEPS counts rows. It needs mpe2, and the extras
`multi` and `sb3`.
"""

import sys

import torch
from mpe2 import simple_spread_v4
from stable_baselines3 import PPO

import envkit
from envkit.adapters import to_sb3
from envkit.vec import VecNormalize


def main(steps: int = 300_000, seed: int = 0, episodes: int = 600) -> tuple[float, float]:
    """Return an agent's mean return under random play, and after training."""
    torch.set_num_threads(1)
    with envkit.make_vec(simple_spread_v4.parallel_env, n=8, seed=seed, normalize={"gamma": 0.9}) as envs:
        model = PPO(
            "MlpPolicy", to_sb3(envs), learning_rate=2e-3, n_steps=100, batch_size=400, n_epochs=6, gamma=0.9, seed=seed
        )
        model.learn(steps)

        with envkit.make_vec(simple_spread_v4.parallel_env, n=8, seed=seed, start_rank=8, backend="dummy") as fresh:
            at_random = envkit.evaluate(lambda _: fresh.action_space.sample(), fresh, episodes, seed=1000 + seed)
            trained = envkit.evaluate(model, VecNormalize.shared(envs, fresh), episodes, seed=1000 + seed)
    return at_random.mean, trained.mean


if __name__ == "__main__":
    print(
        "An agent's mean return is {:.1f} at random and {:.1f} after training.".format(*main(*map(int, sys.argv[1:])))
    )
