"""ACKTR (Wu et al., 2017): A2C that follows the natural gradient, within a trust region."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from envkit.agents.a2c import A2C
from envkit.agents.settings import Setting

_MOMENTUM = 0.9
_MEMORY = 0.95  # Of the running averages.


class KFAC(torch.optim.Optimizer):
    """Natural gradient descent for Linear and Conv2d layers with biases (Martens and Grosse, 2015 and 2016).

    A layer's Fisher matrix is taken as the Kronecker product of two small ones: the second moments of its inputs,
    and of the gradients at its outputs. Any other parameter must be a Gaussian's log standard deviation, whose
    Fisher information is exactly 2. Before each `step`, run the network and call `observe`.
    """

    def __init__(self, network: nn.Module, lr: float, trust_region: float, damping: float, invert_every: int) -> None:
        super().__init__(network.parameters(), {"lr": lr, "updates": 0})
        self.trust_region, self.damping, self.invert_every = trust_region, damping, invert_every
        self.layers: list[Any] = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}
        for layer in self.layers:
            layer.register_forward_hook(self._keep)

    def _keep(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if output.requires_grad:  # Only a pass that is learned from.
            self._seen[layer] = inputs[0].detach(), output

    def observe(self, log_likelihoods: Tensor) -> None:
        """Update the factors, given the log-likelihood of one sample of the model for each recorded input."""
        seen, self._seen = self._seen, {}
        slopes = torch.autograd.grad(log_likelihoods.sum(), [output for _, output in seen.values()], retain_graph=True)
        weight = max(1 - _MEMORY, 1 / (self.param_groups[0]["updates"] + 1))  # A plain mean, to begin with.
        for (layer, (inputs, _)), slope in zip(seen.items(), slopes, strict=True):
            if slope.ndim == 4:  # A convolution is a linear layer over patches.
                patches = nn.functional.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride)
                inputs, slope = patches.transpose(1, 2).flatten(0, 1), slope.permute(0, 2, 3, 1).flatten(0, 2)
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)  # The bias is a weight on a constant input.
            state = self.state[layer.weight]
            for name, rows, count in ("inputs", inputs, len(inputs)), ("slopes", slope, len(log_likelihoods)):
                if name not in state:
                    state[name] = rows.new_zeros(rows.shape[1], rows.shape[1])
                state[name].addmm_(rows.T, rows, beta=1 - weight, alpha=weight / count)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        natural = {parameter: parameter.grad / (2 + self.damping) for parameter in group["params"]}
        for layer in self.layers:
            state = self.state[layer.weight]
            if group["updates"] % self.invert_every == 0:
                self._invert(state)
            gradient = torch.cat([layer.weight.grad.flatten(1), layer.bias.grad[:, None]], dim=1)
            solved = state["slopes_inverse"] @ gradient @ state["inputs_inverse"]
            natural[layer.weight], natural[layer.bias] = solved[:, :-1].reshape(layer.weight.shape), solved[:, -1]
        group["updates"] += 1

        squared_norm = float(sum((direction * parameter.grad).sum() for parameter, direction in natural.items()))
        size = min(group["lr"], (self.trust_region / max(squared_norm, 1e-30)) ** 0.5)
        for parameter, direction in natural.items():
            state = self.state[parameter]
            state["velocity"] = _MOMENTUM * state.get("velocity", 0.0) + (1 - _MOMENTUM) * size * direction
            parameter.sub_(state["velocity"])

    def _invert(self, state: dict[str, Tensor]) -> None:
        # The damping is shared between the factors by their scales, so that neither is drowned.
        balance = ((state["inputs"].diagonal().mean() + 1e-8) / (state["slopes"].diagonal().mean() + 1e-8)).sqrt()
        for name, share in ("inputs", balance), ("slopes", 1 / balance):
            damped = state[name].clone()
            damped.diagonal().add_(self.damping**0.5 * share)
            state[f"{name}_inverse"] = torch.linalg.inv(damped).contiguous()


class ACKTR(A2C):
    """A2C with a K-FAC optimiser."""

    DEFAULTS = {
        "rollout_steps": 10,
        "gamma": 0.98,
        "eval_every": 20_000,
        "learning_rate": 0.25,
        "max_grad_norm": 0.0,
        "entropy_weight": 0.01,
        "hold_steps": 50_000,
    }
    IMAGE_DEFAULTS = {"n_envs": 25, "gamma": 0.99, "rollout_steps": 20}

    trust_region = Setting(0.003, "bound on the squared Fisher norm of a step, before momentum", 1e-12, images=0.002)
    damping = Setting(0.01, "added to the Fisher matrix before it is inverted", 1e-12)
    invert_every = Setting(10, "updates between inversions of the Fisher matrix", 1)

    def make_optimizer(self, module: nn.Module) -> KFAC:
        return KFAC(module, self.learning_rate, self.trust_region, self.damping, self.invert_every)

    def predict(self, observations: np.ndarray) -> tuple[Distribution, Tensor]:
        policy, values = self.network(observations)
        # The Fisher matrix is an expectation under the model itself: its own actions, and a unit Gaussian around
        # its own values. The real targets would give the "empirical Fisher", which is no measure of curvature.
        actions = self.tensor(self.network.act(observations, self.network.noise(self.rng, len(values))))
        targets = values.detach() + self.tensor(self.rng.normal(size=len(values)))
        self.optimizer.observe(policy.log_prob(actions) - 0.5 * (values - targets).square())
        return policy, values
