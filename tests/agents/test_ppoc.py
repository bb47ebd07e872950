import numpy as np
import pytest
import torch

from envkit.agents.ppoc import NO_OPTION, PPOC
from envkit.cli import main
from tests.agents.runs import rows
from tests.agents.test_collector import counting


def agent_with(collector, ending, choice, values=(0, 0), **settings):
    """Option 0 plays action 0 and option 1 plays 1. The chances and values given hold in every state."""
    agent = PPOC(collector, PPOC.choose({"hold_noise": 0.0, **settings}))
    network, ending = agent.network, torch.tensor(ending)
    biases = {
        network.actor: 50 * torch.eye(2, network.action_size),
        network.critic: torch.zeros(1),
        network.offsets: torch.tensor(values),
        network.switches: torch.stack([1 - ending, ending, torch.tensor(choice)], 1).log(),
    }
    for layer, bias in biases.items():
        layer.weight.data.zero_()
        layer.bias.data.copy_(bias.ravel())
    return agent


def test_options_act_end_and_are_chosen_by_their_probabilities():
    agent = agent_with(counting(*[10] * 20), ending=[0.5, 0.1], choice=[0.2, 0.8], rollout_steps=200)
    rollout, arrived, acted = agent.gather_options()
    np.testing.assert_array_equal(rollout.actions.ravel(), acted)
    np.testing.assert_array_equal(arrived == NO_OPTION, rollout.observations.ravel() == 0)
    chances = [acted[arrived == option].mean() for option in (NO_OPTION, 0, 1)]
    np.testing.assert_allclose(chances, [0.8, 0.5 * 0.8, 0.9 + 0.1 * 0.8], atol=0.05)


@pytest.mark.parametrize("truncate", [False, True])
def test_a_step_bootstraps_from_going_on_or_paying_to_choose_again(truncate):
    settings = {"gamma": 0.5, "gae_lambda": 0.0, "deliberation_cost": 1.0, "rollout_steps": 2}
    agent = agent_with(counting(2, truncate=truncate), [0.5, 0.25], [0.75, 0.25], values=(4, 8), **settings)
    advantages = agent.option_advantages(agent.gather_options()[0], torch.tensor([4.0, 8.0]), torch.tensor([0, 1]))
    choosing = 0.75 * 4 + 0.25 * 8 - 1
    arrivals = 0.5 * 4 + 0.5 * choosing, 0.75 * 8 + 0.25 * choosing
    assert advantages.tolist() == pytest.approx([1 + 0.5 * arrivals[0] - 4, 1 + 0.5 * truncate * arrivals[1] - 8])


@pytest.mark.parametrize(("cost", "ends_more"), [(0.0, [True, False]), (3.0, [False, False])])
def test_the_worse_option_is_chosen_less_and_ends_more_unless_that_costs_too_much(cost, ends_more):
    agent = agent_with(counting(10, 10), [0.5, 0.5], [0.5, 0.5], values=(4, 8), deliberation_cost=cost, epochs=1)
    agent.advance()
    _, going_on, choices = agent.network.arrays(np.float32([[5]]))
    assert (going_on[0] < 0.5).tolist() == ends_more
    assert np.exp(choices[0, 0]) < 0.5


def test_the_greedy_policy_keeps_an_option_for_its_median_length_within_an_episode():
    network = agent_with(counting(10), ending=[0.25, 0.25], choice=[0.9, 0.1]).network
    policy, seen = network.greedy(), np.zeros((2, 1), np.float32)
    assert policy(seen).tolist() == [0, 0]
    network.switches.bias.data[5] = 9  # From now on, option 1 would be chosen.
    assert policy(seen, np.array([False, True])).tolist() == [0, 1]
    assert [policy(seen)[0] for _ in range(2)] == [0, 1]  # 0.75 ** 3 is the first power below a half.


def test_option_usage_is_logged_and_printed(tmp_path, capsys):
    flags = "--steps 300 --n-envs 2 --log-every 100 --eval-episodes 1 --options 3 --deliberation-cost 0.1"
    assert main(["train", "ppoc", "CartPole-v1", "--run-dir", str(tmp_path), *flags.split()]) == 0
    usage = np.array([[row[f"option_{option}_usage"] for option in range(3)] for row in rows(tmp_path)])
    np.testing.assert_allclose(usage.sum(1), [1, 1, 1])
    assert ", ".join(f"{share:.1%}" for share in usage.mean(0)) in capsys.readouterr().out
