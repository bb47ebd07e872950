"""Networks: an MLP for vectors, the Nature CNN for large images, and a small CNN for grids such as MinAtar's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

from envkit.agents.collector import ActionCodec

Shape = tuple[int, ...]
Policy = Callable[..., np.ndarray]  # From a batch of observations, and perhaps `episode_start`, to actions.


def is_image(shape: Shape) -> bool:
    """Whether observations have three axes and room for a convolution. The channels are the shorter outer axis."""
    return len(shape) == 3 and min(shape[1], max(shape[0], shape[2])) >= 5


def orthogonal(layer: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Inputs(nn.Module):
    """Makes float32 batches: bytes are scaled to [0, 1], images put channels first, and all else is flattened."""

    shift: Tensor
    scale: Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.image = is_image(shape)
        self.channels_last = self.image and shape[2] <= shape[0]
        self.shape = (shape[2], *shape[:2]) if self.channels_last else shape if self.image else (math.prod(shape),)
        self.register_buffer("shift", torch.zeros(() if self.image else self.shape))
        self.register_buffer("scale", torch.ones(() if self.image else self.shape))

    def forward(self, observations: np.ndarray) -> Tensor:
        batch = torch.as_tensor(observations, device=self.shift.device)
        batch = batch / 255 if batch.dtype == torch.uint8 else batch.float()
        if self.image:
            return batch.permute(0, 3, 1, 2) if self.channels_last else batch
        return (batch.reshape(len(batch), -1) - self.shift) / self.scale

    def fit(self, observations: np.ndarray) -> None:
        """Standardise vectors by these examples from now on. No entry grows more than fiftyfold."""
        if not self.image:
            batch = self(observations)
            spread = batch.std(0, correction=0)
            self.shift, self.scale = batch.mean(0), torch.where(spread > 1e-6, spread.clamp(min=0.02), 1.0)


def torso(shape: Shape, hidden: int, activation: type[nn.Module] = nn.Tanh) -> tuple[nn.Module, int]:
    """Return layers for `Inputs.shape`, and how many features they give."""
    if len(shape) == 1:
        first, second = orthogonal(nn.Linear(shape[0], hidden)), orthogonal(nn.Linear(hidden, hidden))
        return nn.Sequential(first, activation(), second, activation()), hidden
    nature = min(shape[1:]) >= 36  # The smallest side that its three convolutions fit.
    layers, channels, features = nn.Sequential(), shape[0], 512 if nature else 128
    for filters, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if nature else [(16, 3, 1)]:
        layers.extend([orthogonal(nn.Conv2d(channels, filters, kernel, stride)), nn.ReLU()])
        channels = filters
    flat = layers(torch.zeros(1, *shape)).numel()
    return layers.extend([nn.Flatten(), orthogonal(nn.Linear(flat, features)), nn.ReLU()]), features


class ActorCritic(nn.Module):
    """A categorical or Gaussian policy and a value function. They share a CNN, but each has its own MLP."""

    def __init__(self, shape: Shape, codec: ActionCodec, settings: dict[str, Any]) -> None:
        super().__init__()
        self.inputs, self.action_size = Inputs(shape), codec.size
        self.actor_torso, features = torso(self.inputs.shape, settings["hidden"])
        self.critic_torso = None if self.inputs.image else torso(self.inputs.shape, settings["hidden"])[0]
        self.actor = orthogonal(nn.Linear(features, codec.size), 0.01)
        self.critic = orthogonal(nn.Linear(features, 1), 1.0)
        self.log_std = None if codec.discrete else nn.Parameter(torch.zeros(codec.size))

    def forward(self, observations: np.ndarray) -> tuple[Distribution, Tensor]:
        acting, judging = self.features(observations)
        outputs, values = self.actor(acting), self.critic(judging).squeeze(1)
        return self.distribution(outputs, self.log_std), values

    def features(self, observations: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the actor's features and the critic's."""
        batch = self.inputs(observations)
        features = self.actor_torso(batch)
        return features, features if self.critic_torso is None else self.critic_torso(batch)

    @staticmethod
    def distribution(outputs: Tensor, log_std: Tensor | None) -> Distribution:
        if log_std is None:
            return Categorical(logits=outputs, validate_args=False)
        return Independent(Normal(outputs, log_std.exp(), validate_args=False), 1, validate_args=False)

    def noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Draw the noise with which `act` samples from the policy."""
        draw = rng.gumbel if self.log_std is None else rng.normal
        return draw(size=(count, self.action_size)).astype(np.float32)

    @torch.inference_mode()
    def act(self, observations: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the likeliest actions, or samples if given `noise`."""
        outputs = self.actor(self.actor_torso(self.inputs(observations))).cpu().numpy()
        if self.log_std is None:
            return (outputs + noise).argmax(1)
        return outputs + noise * self.log_std.exp().cpu().numpy()


class QNetwork(nn.Module):
    """The value of each action. A dueling network learns the state's value apart from the actions' advantages."""

    def __init__(self, shape: Shape, codec: ActionCodec, settings: dict[str, Any]) -> None:
        super().__init__()
        if not codec.discrete:
            raise ValueError(f"DQN needs Discrete actions, but this env has {codec.space}. Use ppo.")
        self.inputs = Inputs(shape)
        self.torso, features = torso(self.inputs.shape, settings["hidden"], nn.ReLU)
        self.dueling = settings["dueling"]
        self.head = nn.Linear(features, codec.size + self.dueling)

    def forward(self, observations: np.ndarray) -> Tensor:
        outputs = self.head(self.torso(self.inputs(observations)))
        if not self.dueling:
            return outputs
        value, advantages = outputs[:, :1], outputs[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    @torch.inference_mode()
    def act(self, observations: np.ndarray) -> np.ndarray:
        """Return the actions of highest value."""
        return self(observations).argmax(1).cpu().numpy()
