"""Deep Q-learning (Mnih et al., 2015), with n-step returns and the double, dueling and prioritised variants."""

import copy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from envkit.agents.agent import Agent
from envkit.agents.collector import Collector
from envkit.agents.networks import QNetwork
from envkit.agents.replay import Replay, Sample
from envkit.agents.settings import Settings, setting


@dataclass(frozen=True)
class DQNSettings(Settings):
    DEFAULTS = {
        "n_envs": 8,
        "normalize": False,
        "hidden": 128,
        "learning_rate": 2e-3,
        "max_grad_norm": 10.0,
        "hold_noise": 0.95,
        "hold_steps": 15_000,
        "eval_every": 2000,
    }
    IMAGE_DEFAULTS = {
        "n_envs": 4,
        "warmup_steps": 1000,
        "learning_rate": 1e-4,
        "batch_size": 32,
        "train_every": 4,
        "n_step": 3,
        "huber": 1.0,
        "target_every": 2000,
        "explore_steps": 250_000,
        "final_epsilon": 0.01,
    }

    replay_size: int = setting(100_000, "steps that the replay memory holds", 1)
    warmup_steps: int = setting(5000, "steps of random play before learning; vectors are scaled by their statistics")
    batch_size: int = setting(128, "steps in a minibatch", 1)
    train_every: int = setting(8, "steps for each gradient step", 1)
    target_every: int = setting(250, "steps between copies to the target network", 1)
    n_step: int = setting(8, "rewards summed before bootstrapping", 1)
    explore_steps: int = setting(6000, "steps over which epsilon falls from 1", 1)
    final_epsilon: float = setting(0.05, "share of random actions after that", 0, 1)
    huber: float = setting(100.0, "errors above this count linearly, not squared", 1e-12)
    double: bool = setting(True, "choose the next action with the online network")
    dueling: bool = setting(True, "learn the state's value apart from the actions' advantages")
    prioritized: bool = setting(False, "replay steps with large errors more often")
    priority_exponent: float = setting(0.6, "how strongly errors set priorities", 0, 1)
    importance_exponent: float = setting(0.5, "how fully the bias of priorities is corrected", 0, 1)


class DQN(Agent):
    """Deep Q-learning."""

    SETTINGS = DQNSettings
    NETWORK = QNetwork
    KEPT = (*Agent.KEPT, "replay")

    def __init__(self, collector: Collector, settings: DQNSettings) -> None:
        super().__init__(collector, settings)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        stacked = self.network.inputs.image and not self.network.inputs.channels_last
        self.replay = Replay(settings.replay_size, collector.observations, stacked)

    @property
    def epsilon(self) -> float:
        progress = min(1.0, max(0, self.steps - self.settings.warmup_steps) / self.settings.explore_steps)
        return 1 + progress * (self.settings.final_epsilon - 1)

    def explore(self, observations: np.ndarray) -> np.ndarray:
        coin, choice = self.hold(self.rng.random((len(observations), 2))).T
        random_actions = (choice * self.collector.codec.size).astype(np.int64)
        return np.where(coin < self.epsilon, random_actions, self.network.act(observations))

    def advance(self) -> dict[str, float]:
        settings, before, losses = self.settings, self.steps, {}
        while self.steps // settings.train_every == before // settings.train_every:
            self.replay.add(self.collector.step(self.explore))
            self.steps += settings.n_envs
        if before <= settings.warmup_steps < self.steps and not self.network.inputs.image:
            # Running statistics would make old steps in the memory mean something else. These are fitted once.
            self.network.inputs.fit(self.replay.sample(self.rng, 1000, 1, 1.0, False).observations)
            self.target.load_state_dict(self.network.state_dict())
        if self.steps > settings.warmup_steps:
            for _ in range(self.steps // settings.train_every - before // settings.train_every):
                losses = self.learn()
        if self.steps // settings.target_every > before // settings.target_every:
            self.target.load_state_dict(self.network.state_dict())
        return {**losses, "epsilon": self.epsilon}

    def learn(self) -> dict[str, float]:
        settings = self.settings
        batch = self.replay.sample(self.rng, settings.batch_size, settings.n_step, settings.gamma, settings.prioritized)
        values = self.network(batch.observations).gather(1, self.tensor(batch.actions[:, None])).squeeze(1)
        targets = self.targets(batch)
        losses = torch.nn.functional.huber_loss(values, targets, reduction="none", delta=settings.huber)
        if settings.prioritized:
            errors = (values.detach() - targets).abs().cpu().numpy()
            self.replay.prioritize(batch.slots, (errors + 1e-6) ** settings.priority_exponent)
            corrections = (batch.probabilities.min() / batch.probabilities) ** settings.importance_exponent
            losses = losses * self.tensor(corrections)
        loss = losses.mean()
        self.descend(loss)
        return {"q_loss": loss.item(), "q_mean": values.mean().item()}

    @torch.no_grad()
    def targets(self, batch: Sample) -> Tensor:
        next_values = self.target(batch.next_observations)
        chooser = self.network(batch.next_observations) if self.settings.double else next_values
        best = next_values.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
        return self.tensor(batch.returns) + self.tensor(batch.discounts) * best
