import copy

import pytest
import torch
from torch import nn

from envkit.agents.acktr import KFAC


def regression_step(layer, inputs, targets, trust_region):
    """One step on a squared error. Errors of +-1 stand in for samples of the model, and make the Fisher exact."""
    optimizer = KFAC(layer, lr=10.0, trust_region=trust_region, damping=1e-16, invert_every=1)  # Momentum keeps 1/10.
    outputs = layer(inputs).ravel()
    optimizer.observe(outputs * torch.tensor([1.0, -1.0]).repeat(len(outputs) // 2))
    (0.5 * (outputs - targets).square().mean()).backward()
    optimizer.step()


@pytest.fixture
def problem():
    torch.manual_seed(0)
    inputs = torch.randn(50, 4, dtype=torch.float64) * torch.tensor([30, 1, 0.1, 1]) + 2
    return inputs, inputs @ torch.tensor([1.0, -2, 3, 0], dtype=torch.float64) + 5


@pytest.mark.parametrize("convolve", [False, True])
def test_one_natural_step_solves_ill_conditioned_least_squares(problem, convolve):
    inputs, targets = problem
    layer = (nn.Conv2d(1, 1, 2) if convolve else nn.Linear(4, 1)).double()
    regression_step(layer, inputs.reshape(50, 1, 2, 2) if convolve else inputs, targets, trust_region=1e12)
    assert [*layer.weight.ravel().tolist(), layer.bias.item()] == pytest.approx([1, -2, 3, 0, 5], abs=0.01)


def test_the_trust_region_bounds_the_change_of_the_outputs(problem):
    inputs, targets = problem
    layer = nn.Linear(4, 1).double()
    before = copy.deepcopy(layer)
    regression_step(layer, inputs, targets, trust_region=0.5)
    assert (10 * (layer(inputs) - before(inputs))).square().mean().item() == pytest.approx(0.5, rel=1e-3)
