"""Proximal policy optimisation (Schulman et al., 2017): several passes over a rollout, with a clipped ratio."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from envkit.agents.agent import OnPolicyAgent, flat, standardized
from envkit.agents.collector import Transitions
from envkit.agents.settings import GAESettings, Settings, setting


@dataclass(frozen=True)
class PPOSettings(GAESettings):
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {
        "rollout_steps": 125,
        "epochs": 4,
        "clip": 0.1,
        "learning_rate": 2.5e-4,
        "entropy_weight": 0.01,
    }

    epochs: int = setting(10, "passes over each rollout", 1)
    batch_size: int = setting(250, "steps in a minibatch, at most", 1)
    clip: float = setting(0.2, "how far from 1 an action's probability ratio is rewarded for moving")


class PPO(OnPolicyAgent):
    """Proximal policy optimisation."""

    SETTINGS: ClassVar[type[Settings]] = PPOSettings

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

        minibatches = -(-len(actions) // settings.batch_size)
        for _ in range(settings.epochs):
            for chosen in np.array_split(self.rng.permutation(len(actions)), minibatches):
                rows = self.tensor(chosen)
                policy, values = self.network(observations[chosen])
                ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
                clipped = ratio.clamp(1 - settings.clip, 1 + settings.clip)
                policy_loss = -torch.min(ratio * advantages[rows], clipped * advantages[rows]).mean()
                losses = self.improve(policy_loss, (values - returns[rows]).square().mean(), policy.entropy().mean())
        return {**losses, "clip_fraction": (ratio != clipped).float().mean().item()}
