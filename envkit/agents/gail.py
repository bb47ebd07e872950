"""Adversarial imitation (Ho and Ermon, 2016), and its variant with an information bottleneck (Peng et al., 2019).

A discriminator learns to tell the expert's steps from the learner's, and PPO is paid for fooling it. The env's
rewards are never learned from.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, softplus

from envkit.agents.agent import flat
from envkit.agents.cloning import Imitator
from envkit.agents.collector import ActionCodec, Collector
from envkit.agents.networks import Inputs, torso
from envkit.agents.ppo import PPO
from envkit.agents.settings import Setting


class Discriminator(nn.Module):
    """Encodes a step as a Gaussian, and reads from it the log-odds that the step is the expert's."""

    def __init__(self, shape: tuple[int, ...], codec: ActionCodec, hidden: int) -> None:
        super().__init__()
        self.inputs, self.codec = Inputs(shape), codec
        self.cnn: nn.Module | None
        self.cnn, features = torso(self.inputs.shape, hidden) if self.inputs.image else (None, self.inputs.shape[0])
        self.encoder = nn.Sequential(torso((features + codec.size,), hidden)[0], nn.Linear(hidden, 2 * hidden))
        self.judge = nn.Linear(hidden, 1)

    def forward(self, observations: np.ndarray, actions: Tensor, noise: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """Return the log-odds, and the mean divergence of the encodings from a unit Gaussian."""
        features = self.inputs(observations) if self.cnn is None else self.cnn(self.inputs(observations))
        # The expert's actions were recorded after clipping, so unclipped ones would give the learner away.
        actions = one_hot(actions, self.codec.size) if self.codec.discrete else actions.clamp(-1, 1)
        mean, log_std = self.encoder(torch.cat([features, actions], dim=1)).chunk(2, dim=1)
        divergence = (0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std).sum(1).mean()
        return self.judge(mean + noise * log_std.exp()).squeeze(1), divergence


class GAIL(Imitator, PPO):
    """Generative adversarial imitation learning."""

    KEPT = (*PPO.KEPT, "multiplier", "positive")
    DEFAULTS = {"normalize": False, "hold_noise": 0.0, "eval_every": 5000}

    discriminator_steps = Setting(10, "the discriminator's gradient steps for each rollout", 1)
    reward = Setting(
        "auto",
        "positive is -log(1 - D), which also pays for staying alive; negative is log D, which pays for ending the "
        "episode; auto is positive unless the expert's episodes terminate more often than the untrained policy's",
        choices=("auto", "positive", "negative"),
    )
    bottleneck = Setting(False, "limit what the discriminator may know of a step (VAIL)")
    information = Setting(0.5, "that limit, in nats")
    dual_rate = Setting(0.01, "step size of the limit's Lagrange multiplier")

    def __init__(self, collector: Collector, settings: dict[str, Any]) -> None:
        super().__init__(collector, settings)
        self.discriminator = Discriminator(self.shape, collector.codec, self.hidden).to(self.device)
        self.discriminator_optimizer = self.make_optimizer(self.discriminator)
        self.discriminator.inputs.fit(self.expert_observations)
        self.multiplier = 0.0
        self.positive = {"positive": True, "negative": False}.get(self.reward)

    def advance(self) -> dict[str, float]:
        rollout = self.gather()
        if self.positive is None:
            # A reward that is always positive pays for staying alive, and a negative one for ending the episode.
            # Take the sign that pushes an untrained policy toward the expert's episode lengths.
            self.positive = bool(rollout.terminated.mean() >= self.expert_termination_rate)
        observations, actions = flat(rollout.observations), flat(rollout.actions)
        for _ in range(self.discriminator_steps):
            losses = self.discriminate(observations, actions)
        with torch.no_grad():
            odds, _ = self.discriminator(observations, self.tensor(actions))
        rewards = softplus(odds) if self.positive else -softplus(-odds)  # -log(1 - D), or log D.
        rewards = 0.1 * rewards.cpu().numpy().reshape(rollout.rewards.shape)  # Keeps the critic's targets small.
        return {**self.learn(rollout._replace(rewards=rewards)), **losses}

    def discriminate(self, observations: np.ndarray, actions: np.ndarray) -> dict[str, float]:
        """Take one gradient step on as many of the expert's steps as of the learner's."""
        size, recorded = self.batch_size, len(self.expert_actions)
        theirs, ours = self.rng.integers(recorded, size=size), self.rng.integers(len(actions), size=size)
        odds, divergence = self.discriminator(
            np.concatenate([self.expert_observations[theirs], observations[ours]]),
            self.tensor(np.concatenate([self.expert_actions[theirs], actions[ours]])),
            self.tensor(self.rng.normal(size=(2 * size, self.hidden))) if self.bottleneck else 0.0,
        )
        loss = softplus(-odds[:size]).mean() + softplus(odds[size:]).mean()
        self.discriminator_optimizer.zero_grad()
        (loss + self.multiplier * divergence).backward()
        self.discriminator_optimizer.step()
        if not self.bottleneck:
            return {"discriminator_loss": loss.item()}
        self.multiplier = max(0.0, self.multiplier + self.dual_rate * (divergence.item() - self.information))
        return {"discriminator_loss": loss.item(), "information": divergence.item()}


class VAIL(GAIL):
    """GAIL with a variational bottleneck in the discriminator."""

    DEFAULTS = {**GAIL.DEFAULTS, "bottleneck": True}
