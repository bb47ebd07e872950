"""What the algorithms share: a network, an optimiser, one random stream, and state that can be saved."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from envkit.agents.collector import Collector, Transitions
from envkit.agents.networks import ActorCritic


class Agent:
    """An algorithm. After the weights are drawn, all of its randomness comes from `rng`, on any device.

    A checkpoint holds every attribute that has a `state_dict`, and the plain ones named in `KEPT`.
    """

    SETTINGS: Any
    NETWORK: Any = ActorCritic
    KEPT: ClassVar[tuple[str, ...]] = ("rng", "steps", "noise")

    def __init__(self, collector: Collector, settings: Any) -> None:
        self.collector, self.settings = collector, settings
        self.rng = np.random.default_rng(settings.seed)
        self.steps = 0
        self.noise: np.ndarray | None = None
        self.shape = collector.observations.shape[1:]
        self.network = self.NETWORK(self.shape, collector.codec, settings).to(settings.device)
        self.optimizer = self.make_optimizer(self.network)

    def advance(self) -> dict[str, float]:
        """Gather a little experience, learn from it, add to `steps`, and return the losses."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """What the algorithm adds to the result of `train`."""
        return {}

    def make_optimizer(self, module: nn.Module) -> Any:
        return torch.optim.Adam(module.parameters(), self.settings.learning_rate, eps=1e-5, fused=True)

    def descend(self, loss: Tensor) -> None:
        """Take one optimiser step down `loss`."""
        settings, (group,) = self.settings, self.optimizer.param_groups
        if settings.decay_steps:
            group["lr"] = settings.learning_rate * max(0.0, 1 - self.steps / settings.decay_steps)
        for parameter in group["params"]:
            parameter.grad = None
        loss.backward()
        if settings.max_grad_norm:
            nn.utils.clip_grad_norm_(group["params"], settings.max_grad_norm, foreach=True)
        self.optimizer.step()

    def hold(self, fresh: np.ndarray) -> np.ndarray:
        """Return each env's exploration noise: its row of `fresh`, or, early in a run, perhaps its last one again.

        Noise that lasts a few steps carries an env much further than noise that averages out, which is how a
        MountainCar first reaches the flag. It also biases what is learned, so it fades.
        """
        chance = self.settings.hold_noise * (1 - self.steps / self.settings.hold_steps)
        if chance > 0 and self.noise is not None:
            fresh = np.where(self.rng.random((len(fresh), 1)) < chance, self.noise, fresh)
        self.noise = fresh
        return fresh

    def tensor(self, array: np.ndarray) -> Tensor:
        dtype = torch.float32 if array.dtype.kind == "f" else None
        return torch.as_tensor(array, dtype=dtype, device=self.settings.device)

    def parts(self) -> dict[str, Any]:
        """The networks and optimisers, by name."""
        return {name: part for name, part in vars(self).items() if hasattr(part, "state_dict")}


class OnPolicyAgent(Agent):
    """An actor and a critic that learn from their own latest rollout."""

    def explore(self, observations: np.ndarray) -> np.ndarray:
        return self.network.act(observations, self.hold(self.network.noise(self.rng, len(observations))))

    def gather(self) -> Transitions:
        rollout = self.collector.rollout(self.explore, self.settings.rollout_steps)
        self.steps += rollout.rewards.size
        return rollout

    @torch.no_grad()
    def next_values(self, rollout: Transitions, values: np.ndarray) -> np.ndarray:
        """The value of each step's next observation. Most of those are the next row's, and are known already."""
        unknown = rollout.truncated.copy()
        unknown[-1] = True
        result = np.roll(values, -1, axis=0)
        result[unknown] = self.network(rollout.next_observations[unknown])[1].cpu().numpy()
        return result

    def advantages(self, rollout: Transitions, values: Tensor) -> Tensor:
        """GAE, for the flattened rollout whose observations are worth `values`."""
        now = values.detach().cpu().numpy().reshape(rollout.rewards.shape)
        estimates = rollout.gae(now, self.next_values(rollout, now), self.settings.gamma, self.settings.gae_lambda)
        return self.tensor(estimates.ravel())

    def minibatches(self, rows: int) -> Iterator[np.ndarray]:
        """The rows of each gradient step, in `epochs` shuffled passes."""
        for _ in range(self.settings.epochs):
            yield from np.array_split(self.rng.permutation(rows), -(-rows // self.settings.batch_size))

    def improve(self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor) -> dict[str, float]:
        """Descend the weighted sum of the three terms, and return them."""
        self.descend(policy_loss + self.settings.value_weight * value_loss - self.settings.entropy_weight * entropy)
        return {"policy_loss": policy_loss.item(), "value_loss": value_loss.item(), "entropy": entropy.item()}


def flat(array: np.ndarray) -> np.ndarray:
    """Join the time and env axes."""
    return array.reshape(-1, *array.shape[2:])


def standardized(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)
