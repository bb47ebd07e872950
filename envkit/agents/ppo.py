"""Proximal policy optimisation (Schulman et al., 2017): several passes over a rollout, with a clipped ratio."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from envkit.agents.agent import OnPolicyAgent, flat, standardized
from envkit.agents.collector import Transitions
from envkit.agents.settings import Setting


class PPO(OnPolicyAgent):
    """Proximal policy optimisation."""

    IMAGE_DEFAULTS = {"rollout_steps": 125, "learning_rate": 2.5e-4}

    epochs = Setting(10, "passes over each rollout", 1, images=4)
    batch_size = Setting(250, "steps in a minibatch, at most", 1)
    clip = Setting(0.2, "how far from 1 an action's probability ratio is rewarded for moving", images=0.1)

    def advance(self) -> dict[str, float]:
        return self.learn(self.gather())

    def learn(self, rollout: Transitions) -> dict[str, float]:
        observations, actions = flat(rollout.observations), self.tensor(flat(rollout.actions))
        with torch.no_grad():
            policy, values = self.network(observations)
            old_log_probs = policy.log_prob(actions)
        advantages = self.advantages(rollout, values)
        returns, advantages = values + advantages, standardized(advantages)

        for chosen in self.minibatches(len(actions)):
            rows = self.tensor(chosen)
            policy, values = self.network(observations[chosen])
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            policy_loss = -clipped_objective(ratio, advantages[rows], self.clip).mean()
            losses = self.improve(policy_loss, (values - returns[rows]).square().mean(), policy.entropy().mean())
        clipped = (ratio < 1 - self.clip) | (ratio > 1 + self.clip)
        return {**losses, "clip_fraction": clipped.float().mean().item()}

    def minibatches(self, rows: int) -> Iterator[np.ndarray]:
        """The rows of each gradient step, in `epochs` shuffled passes."""
        for _ in range(self.epochs):
            yield from np.array_split(self.rng.permutation(rows), -(-rows // self.batch_size))


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's surrogate: a probability gains nothing by moving further than `clip` from the one that was sampled."""
    return torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
