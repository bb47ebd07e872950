"""REINFORCE (Williams, 1992): the policy gradient from whole episodes, less a learned baseline."""

from typing import Any

import numpy as np
import torch

from envkit.agents.agent import OnPolicyAgent, standardized
from envkit.agents.collector import Transitions, stacked


class Reinforce(OnPolicyAgent):
    """REINFORCE with a baseline."""

    DEFAULTS = {"n_envs": 10, "rollout_steps": 1000, "learning_rate": 5e-3, "eval_every": 20_000}
    IMAGE_DEFAULTS = {"n_envs": 4, "learning_rate": 2.5e-4}

    gae_lambda: Any = 1.0  # With this and no values, GAE gives the discounted returns.

    def advance(self) -> dict[str, float]:
        # Each env plays one episode and then waits, so that one policy plays the whole batch. An episode that
        # outlasts `rollout_steps` is treated like a truncated one, and goes on after the update.
        steps: list[Transitions] = []
        masks, playing = [], np.ones(self.n_envs, bool)
        while playing.any() and len(steps) < self.rollout_steps:
            steps.append(self.collector.step(self.explore, playing))
            masks.append(playing)
            playing = playing & ~(steps[-1].terminated | steps[-1].truncated)
        rollout, played = stacked(steps), np.stack(masks)
        self.steps += int(played.sum())

        returns = self.advantages(rollout, torch.zeros(played.size))[self.tensor(played.ravel())]
        policy, baseline = self.network(rollout.observations[played])
        advantages = standardized(returns - baseline.detach())
        policy_loss = -(policy.log_prob(self.tensor(rollout.actions[played])) * advantages).mean()
        return self.improve(policy_loss, (baseline - returns).square().mean(), policy.entropy().mean())
