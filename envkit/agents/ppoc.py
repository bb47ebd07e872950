"""Option-critic (Bacon et al., 2017) trained with PPO (Klissarov et al., 2017).

An option is a policy that stays in control until its termination function ends it. The policy over options then
chooses the next one. Each termination is charged a deliberation cost (Harb et al., 2018), so options learn to last.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from envkit.agents.agent import flat, standardized
from envkit.agents.collector import ActionCodec, Collector, Transitions, stacked
from envkit.agents.networks import ActorCritic, Policy, Shape, orthogonal
from envkit.agents.ppo import PPO, clipped_objective
from envkit.agents.settings import Setting

NO_OPTION = -1  # At the start of an episode.


class Heads(NamedTuple):
    """The network's outputs for a batch of observations, each as `[row, option, ...]`."""

    outputs: Tensor  # Logits or means of the option's actions.
    values: Tensor  # The return to expect while the option is in control.
    endings: Tensor  # Log-probabilities that the option goes on, and that it ends.
    choices: Tensor  # Log-probability that the option is chosen, once another has ended.

    def outcomes(self, cost: float) -> Tensor:
        """What it is worth to go on with each option, and to end it and choose again."""
        choosing = (self.choices.exp() * self.values).sum(1, keepdim=True) - cost
        return torch.stack([self.values, choosing.expand_as(self.values)], dim=2)

    def arrival_values(self, cost: float) -> Tensor:
        """What it is worth to arrive here under each option, before it is known whether the option ends."""
        return (self.endings.exp() * self.outcomes(cost)).sum(2)


class OptionCritic(ActorCritic):
    """An actor-critic with a policy, a value and a termination function for each option, and a policy over options."""

    def __init__(self, shape: Shape, codec: ActionCodec, settings: dict[str, Any]) -> None:
        super().__init__(shape, codec, settings)
        features, options = self.actor.in_features, settings["options"]
        self.actor = orthogonal(nn.Linear(features, options * codec.size), 0.01)
        self.log_std = None if codec.discrete else nn.Parameter(torch.zeros(options, codec.size))
        # Values are small offsets from one shared critic. Independent heads would start far apart, and the option
        # that looked worse by chance would never be chosen again.
        self.offsets = orthogonal(nn.Linear(features, options), 0.01)
        self.switches = orthogonal(nn.Linear(features, 3 * options), 0.01)

    def heads(self, observations: np.ndarray) -> Heads:
        acting, judging = self.features(observations)
        switches = self.switches(judging.detach()).unflatten(1, (-1, 3))
        return Heads(
            self.actor(acting).unflatten(1, (-1, self.action_size)),
            self.critic(judging) + self.offsets(judging),
            switches[..., :2].log_softmax(2),
            switches[..., 2].log_softmax(1),
        )

    def policy(self, heads: Heads, options: Tensor) -> Distribution:
        """The distribution of actions in each row, under that row's option."""
        log_std = None if self.log_std is None else self.log_std[options]
        return self.distribution(pick(heads.outputs, options), log_std)

    @torch.inference_mode()
    def arrays(self, observations: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each option's outputs, its chance of going on, and the log-probability of choosing it."""
        heads = self.heads(observations)
        return heads.outputs.cpu().numpy(), heads.endings[..., 0].exp().cpu().numpy(), heads.choices.cpu().numpy()

    def actions(self, outputs: np.ndarray, options: np.ndarray, noise: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the likeliest actions of each row's option, or samples if given `noise`."""
        if self.log_std is None:
            return (pick(outputs, options) + noise).argmax(1)
        return pick(outputs, options) + noise * self.log_std.detach().exp().cpu().numpy()[options]

    def greedy(self) -> Policy:
        """Follow the likeliest option until it has more likely ended than not, counted from when it was chosen."""
        options, survival = np.zeros(0, np.int64), np.zeros(0)

        def policy(observations: np.ndarray, episode_start: np.ndarray | None = None) -> np.ndarray:
            nonlocal options, survival
            outputs, going_on, choices = self.arrays(observations)
            if len(options) != len(outputs):
                options, survival = np.zeros(len(outputs), np.int64), np.zeros(len(outputs))
            survival = survival * pick(going_on, options)
            ended = (survival < 0.5) | np.asarray(False if episode_start is None else episode_start, bool)
            options, survival = np.where(ended, choices.argmax(1), options), np.where(ended, 1.0, survival)
            return self.actions(outputs, options)

        return policy


class PPOC(PPO):
    """Option-critic, trained with PPO."""

    NETWORK = OptionCritic
    KEPT = (*PPO.KEPT, "options", "usage")
    DEFAULTS = {"gamma": 0.98}
    IMAGE_DEFAULTS = {**PPO.IMAGE_DEFAULTS, "gamma": 0.99}

    n_options = Setting(2, "options to learn", 1, 256, name="options")
    deliberation_cost = Setting(0.02, "reward, after normalisation, that it costs to end an option")
    option_entropy_weight = Setting(0.01, "weight of the entropy bonus for ending and choosing options")

    def __init__(self, collector: Collector, settings: dict[str, Any]) -> None:
        super().__init__(collector, settings)
        self.options = np.full(len(collector.observations), NO_OPTION)  # The one in control of each env.
        self.usage = np.zeros(self.n_options, np.int64)  # The steps that each has taken in this run.

    def explore(self, observations: np.ndarray) -> np.ndarray:
        outputs, going_on, choices = self.network.arrays(observations)
        ended = (self.options == NO_OPTION) | (self.rng.random(len(outputs)) >= pick(going_on, self.options))
        self.options = np.where(ended, (choices + self.rng.gumbel(size=choices.shape)).argmax(1), self.options)
        return self.network.actions(outputs, self.options, self.hold(self.network.noise(self.rng, len(outputs))))

    def gather_options(self) -> tuple[Transitions, np.ndarray, np.ndarray]:
        """Return a rollout and, for its flattened rows, the option that arrived there and the one that acted."""
        steps, arrived, acted = [], [], []
        for _ in range(self.rollout_steps):
            arrived.append(self.options)
            steps.append(self.collector.step(self.explore))
            acted.append(self.options)
            self.options = np.where(steps[-1].terminated | steps[-1].truncated, NO_OPTION, self.options)
        self.steps += len(steps) * len(self.options)
        return stacked(steps), np.concatenate(arrived), np.concatenate(acted)

    def advance(self) -> dict[str, float]:
        rollout, arrived, acted = self.gather_options()
        counts = np.bincount(acted, minlength=self.n_options)
        self.usage += counts
        usage = {f"option_{option}_usage": count / len(acted) for option, count in enumerate(counts.tolist())}
        return {**self.learn_options(rollout, self.tensor(arrived), self.tensor(acted)), **usage}

    @torch.no_grad()
    def option_advantages(self, rollout: Transitions, values: Tensor, options: Tensor) -> Tensor:
        """GAE for the flattened rollout. Each step bootstraps from the value of arriving under its own option."""
        after = self.network.heads(flat(rollout.next_observations))
        next_values = pick(after.arrival_values(self.deliberation_cost), options)
        now, then = (array.cpu().numpy().reshape(rollout.rewards.shape) for array in (values, next_values))
        return self.tensor(rollout.gae(now, then, self.gamma, self.gae_lambda).ravel())

    def learn_options(self, rollout: Transitions, arrived: Tensor, options: Tensor) -> dict[str, float]:
        network = self.network
        observations, actions = flat(rollout.observations), self.tensor(flat(rollout.actions))
        with torch.no_grad():
            old = network.heads(observations)
            old_log_probs, values = network.policy(old, options).log_prob(actions), pick(old.values, options)
        advantages = self.option_advantages(rollout, values, options)
        returns, advantages = values + advantages, standardized(advantages)

        # Ending and choosing an option are decisions too. The critic values all of their outcomes, so each outcome
        # gets PPO's objective, weighted by its old probability. Columns: go on, end, then choose each option.
        # The gains stay in units of reward: standardised, a negligible lead would give one option all the steps.
        old_endings, outcomes = pick(old.endings, arrived), pick(old.outcomes(self.deliberation_cost), arrived)
        old_decisions = torch.cat([old_endings, old.choices], dim=1)
        gains = torch.cat([centered(outcomes, old_endings), centered(old.values, old.choices)], dim=1)
        faced = torch.ones_like(gains)
        faced[arrived == NO_OPTION, :2] = 0

        for chosen in self.minibatches(len(actions)):
            rows, heads = self.tensor(chosen), network.heads(observations[chosen])
            policy = network.policy(heads, options[rows])
            ratio = (policy.log_prob(actions[rows]) - old_log_probs[rows]).exp()
            policy_loss = -clipped_objective(ratio, advantages[rows], self.clip).mean()

            decisions, before = torch.cat([pick(heads.endings, arrived[rows]), heads.choices], 1), old_decisions[rows]
            objective = before.exp() * clipped_objective((decisions - before).exp(), gains[rows], self.clip)
            bonus = -self.option_entropy_weight * decisions.exp() * decisions
            option_loss = -(faced[rows] * (objective + bonus)).sum(1).mean()

            value_loss = (pick(heads.values, options[rows]) - returns[rows]).square().mean()
            losses = self.improve(policy_loss + option_loss, value_loss, policy.entropy().mean())
        termination = pick(old.endings, options)[:, 1].exp().mean()
        parts = {"policy_loss": policy_loss, "option_loss": option_loss, "termination_probability": termination}
        return {**losses, **{name: value.item() for name, value in parts.items()}}

    def summary(self) -> dict[str, Any]:
        return {"option_usage": (self.usage / self.usage.sum()).tolist()}


def pick(table: Any, options: Any) -> Any:
    """Take each row's own option from an array or a tensor of `[row, option, ...]`."""
    return table[np.arange(len(options)), options]


def centered(values: Tensor, log_probs: Tensor) -> Tensor:
    """The advantage of each outcome in a row over the row's expected value."""
    return values - (log_probs.exp() * values).sum(1, keepdim=True)
