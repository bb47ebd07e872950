"""Kronecker-factored approximate curvature (Martens and Grosse, 2015; Grosse and Martens, 2016)."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_MEMORY = 0.95  # Of the running averages.


class KFAC(torch.optim.Optimizer):
    """Natural gradient descent for a network of Linear and Conv2d layers with biases.

    A layer's Fisher matrix is taken as the Kronecker product of two small ones: the second moments of its inputs,
    and of the gradients at its outputs. Any other parameter must be a Gaussian's log standard deviation, whose
    Fisher information is exactly 2. Before each `step`, run the network inside `recording` and call `observe`.
    """

    def __init__(self, network: nn.Module, lr: float, trust_region: float, damping: float, invert_every: int) -> None:
        super().__init__(network.parameters(), {"lr": lr, "updates": 0})
        self.trust_region, self.damping, self.invert_every = trust_region, damping, invert_every
        self.layers: list[Any] = [layer for layer in network.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        self._seen: dict[Any, tuple[Tensor, Tensor]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Keep each layer's input and output from the one forward pass made inside."""

        def keep(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            self._seen[layer] = inputs[0].detach(), output

        hooks = [layer.register_forward_hook(keep) for layer in self.layers]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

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
