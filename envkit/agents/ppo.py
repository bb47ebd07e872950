"""Proximal policy optimisation (Schulman et al., 2017): several passes over a rollout, with a clipped ratio."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from envkit.agents.agent import OnPolicyAgent, flat, standardized
from envkit.agents.collector import Transitions
from envkit.agents.settings import GAESettings, setting


@dataclass(frozen=True)
class PPOSettings(GAESettings):
    IMAGE_DEFAULTS = {"rollout_steps": 125, "epochs": 4, "clip": 0.1, "learning_rate": 2.5e-4, "entropy_weight": 0.01}

    epochs: int = setting(10, "passes over each rollout", 1)
    batch_size: int = setting(250, "steps in a minibatch, at most", 1)
    clip: float = setting(0.2, "how far from 1 an action's probability ratio is rewarded for moving")


class PPO(OnPolicyAgent):
    """Proximal policy optimisation."""

    SETTINGS: Any = PPOSettings

    def advance(self) -> dict[str, float]:
        return self.learn(self.gather())

    def learn(self, rollout: Transitions) -> dict[str, float]:
        settings = self.settings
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
            policy_loss = -clipped_objective(ratio, advantages[rows], settings.clip).mean()
            losses = self.improve(policy_loss, (values - returns[rows]).square().mean(), policy.entropy().mean())
        clipped = (ratio < 1 - settings.clip) | (ratio > 1 + settings.clip)
        return {**losses, "clip_fraction": clipped.float().mean().item()}


def clipped_objective(ratio: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """PPO's surrogate: a probability gains nothing by moving further than `clip` from the one that was sampled."""
    return torch.min(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
