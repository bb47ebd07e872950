"""Advantage actor-critic (Mnih et al., 2016), in lock-step: one gradient step for each short rollout."""

import numpy as np
from torch import Tensor
from torch.distributions import Distribution

from envkit.agents.agent import OnPolicyAgent, flat


class A2C(OnPolicyAgent):
    """Advantage actor-critic."""

    DEFAULTS = {"rollout_steps": 10, "eval_every": 20_000}
    IMAGE_DEFAULTS = {"n_envs": 16, "rollout_steps": 5, "gae_lambda": 1.0, "learning_rate": 7e-4}

    def advance(self) -> dict[str, float]:
        rollout = self.gather()
        policy, values = self.predict(flat(rollout.observations))
        advantages = self.advantages(rollout, values)
        returns = values.detach() + advantages
        policy_loss = -(policy.log_prob(self.tensor(flat(rollout.actions))) * advantages).mean()
        return self.improve(policy_loss, (values - returns).square().mean(), policy.entropy().mean())

    def predict(self, observations: np.ndarray) -> tuple[Distribution, Tensor]:
        """The forward pass that is learned from."""
        return self.network(observations)
