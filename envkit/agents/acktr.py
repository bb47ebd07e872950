"""ACKTR (Wu et al., 2017): A2C that follows the natural gradient, within a trust region."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.distributions import Distribution

from envkit.agents.a2c import A2C
from envkit.agents.kfac import KFAC
from envkit.agents.settings import GAESettings, setting


@dataclass(frozen=True)
class ACKTRSettings(GAESettings):
    DEFAULTS = {
        "rollout_steps": 10,
        "gamma": 0.98,
        "eval_every": 20_000,
        "learning_rate": 0.25,
        "max_grad_norm": 0.0,
        "entropy_weight": 0.01,
        "hold_steps": 50_000,
    }
    IMAGE_DEFAULTS = {"n_envs": 25, "gamma": 0.99, "trust_region": 0.002, "rollout_steps": 20}

    trust_region: float = setting(0.003, "bound on the squared Fisher norm of a step, before momentum", 1e-12)
    damping: float = setting(0.01, "added to the Fisher matrix before it is inverted", 1e-12)
    invert_every: int = setting(10, "updates between inversions of the Fisher matrix", 1)


class ACKTR(A2C):
    """A2C with a K-FAC optimiser."""

    SETTINGS = ACKTRSettings

    def make_optimizer(self, module: nn.Module) -> KFAC:
        settings = self.settings
        return KFAC(module, settings.learning_rate, settings.trust_region, settings.damping, settings.invert_every)

    def predict(self, observations: np.ndarray) -> tuple[Distribution, Tensor]:
        with self.optimizer.recording():
            policy, values = self.network(observations)
        # The Fisher matrix is an expectation under the model itself: its own actions, and a unit Gaussian around
        # its own values. The real targets would give the "empirical Fisher", which is no measure of curvature.
        actions = self.tensor(self.network.act(observations, self.network.noise(self.rng, len(values))))
        targets = values.detach() + self.tensor(self.rng.normal(size=len(values)))
        self.optimizer.observe(policy.log_prob(actions) - 0.5 * (values - targets).square())
        return policy, values
