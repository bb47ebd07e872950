"""Train RLlib's PPO on CartPole with two env runners: python examples/with_rllib.py [STEPS] [LOG_DIR]"""

import sys

from ray.rllib.algorithms.ppo import PPOConfig

import envkit
from envkit.adapters import to_rllib

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
log_dir = sys.argv[2] if len(sys.argv) > 2 else "logs/rllib"
batch = min(2000, steps // 3)

algorithm = (
    PPOConfig()
    .environment(to_rllib("CartPole-v1", seed=0, log_dir=log_dir))
    .env_runners(num_env_runners=2, num_envs_per_env_runner=2)
    .training(train_batch_size_per_learner=batch, num_epochs=6, lr=3e-4, vf_loss_coeff=0.01)
    .debugging(seed=0)
    .build_algo()
)
for _ in range(steps // batch):
    algorithm.train()
algorithm.stop()

returns = envkit.load_results(log_dir)["r"].tail(10)
print(f"Score: {returns.mean():.1f} +/- {returns.std():.1f} over {len(returns)} episodes")
