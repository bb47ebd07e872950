"""Deep Q-learning (Mnih et al., 2015), with n-step returns and the double, dueling and prioritised variants."""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from envkit.agents.agent import Agent
from envkit.agents.collector import Collector
from envkit.agents.networks import QNetwork
from envkit.agents.replay import Replay, Sample
from envkit.agents.settings import Setting


class DQN(Agent):
    """Deep Q-learning."""

    NETWORK = QNetwork
    KEPT = (*Agent.KEPT, "replay")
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
    IMAGE_DEFAULTS = {"n_envs": 4, "learning_rate": 1e-4}

    replay_size = Setting(100_000, "steps that the replay memory holds", 1)
    warmup_steps = Setting(5000, "steps of random play before learning, whose statistics scale vectors", images=1000)
    batch_size = Setting(128, "steps in a minibatch", 1, images=32)
    train_every = Setting(8, "steps for each gradient step", 1, images=4)
    target_every = Setting(250, "steps between copies to the target network", 1, images=2000)
    n_step = Setting(8, "rewards summed before bootstrapping", 1, images=3)
    explore_steps = Setting(6000, "steps over which epsilon falls from 1", 1, images=250_000)
    final_epsilon = Setting(0.05, "share of random actions after that", 0, 1, images=0.01)
    huber = Setting(100.0, "errors above this count linearly, not squared", 1e-12, images=1.0)
    double = Setting(True, "choose the next action with the online network")
    dueling = Setting(True, "learn the state's value apart from the actions' advantages")
    prioritized = Setting(False, "replay steps with large errors more often")
    priority_exponent = Setting(0.6, "how strongly errors set priorities", 0, 1)
    importance_exponent = Setting(0.5, "how fully the bias of priorities is corrected", 0, 1)

    def __init__(self, collector: Collector, settings: dict[str, Any]) -> None:
        super().__init__(collector, settings)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        stacked = self.network.inputs.image and not self.network.inputs.channels_last
        self.replay = Replay(self.replay_size, collector.observations, stacked)

    @property
    def epsilon(self) -> float:
        progress = min(1.0, max(0, self.steps - self.warmup_steps) / self.explore_steps)
        return 1 + progress * (self.final_epsilon - 1)

    def explore(self, observations: np.ndarray) -> np.ndarray:
        coin, choice = self.hold(self.rng.random((len(observations), 2))).T
        random_actions = (choice * self.collector.codec.size).astype(np.int64)
        return np.where(coin < self.epsilon, random_actions, self.network.act(observations))

    def advance(self) -> dict[str, float]:
        before, losses = self.steps, {}
        while not self.due(self.train_every, before):
            self.replay.add(self.collector.step(self.explore))
            self.steps += self.n_envs
        if before <= self.warmup_steps < self.steps and not self.network.inputs.image:
            # Running statistics would make old steps in the memory mean something else. These are fitted once.
            self.network.inputs.fit(self.replay.sample(self.rng, 1000, 1, 1.0, False).observations)
            self.target.load_state_dict(self.network.state_dict())
        if self.steps > self.warmup_steps:
            for _ in range(self.due(self.train_every, before)):
                losses = self.learn()
        if self.due(self.target_every, before):
            self.target.load_state_dict(self.network.state_dict())
        return {**losses, "epsilon": self.epsilon}

    def learn(self) -> dict[str, float]:
        batch = self.replay.sample(self.rng, self.batch_size, self.n_step, self.gamma, self.prioritized)
        values = self.network(batch.observations).gather(1, self.tensor(batch.actions[:, None])).squeeze(1)
        targets = self.targets(batch)
        losses = torch.nn.functional.huber_loss(values, targets, reduction="none", delta=self.huber)
        if self.prioritized:
            errors = (values.detach() - targets).abs().cpu().numpy()
            self.replay.prioritize(batch.slots, (errors + 1e-6) ** self.priority_exponent)
            corrections = (batch.probabilities.min() / batch.probabilities) ** self.importance_exponent
            losses = losses * self.tensor(corrections)
        loss = losses.mean()
        self.descend(loss)
        return {"q_loss": loss.item(), "q_mean": values.mean().item()}

    @torch.no_grad()
    def targets(self, batch: Sample) -> Tensor:
        next_values = self.target(batch.next_observations)
        chooser = self.network(batch.next_observations) if self.double else next_values
        best = next_values.gather(1, chooser.argmax(1, keepdim=True)).squeeze(1)
        return self.tensor(batch.returns) + self.tensor(batch.discounts) * best
