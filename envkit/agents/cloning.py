"""Behaviour cloning: make the actions in recorded episodes likely."""

from dataclasses import dataclass

from envkit.agents.agent import Agent
from envkit.agents.collector import Collector
from envkit.agents.demonstrations import ImitationSettings, load_demonstrations
from envkit.agents.settings import setting


@dataclass(frozen=True)
class CloningSettings(ImitationSettings):
    DEFAULTS = {"n_envs": 1, "normalize": False}
    IMAGE_DEFAULTS = {"n_envs": 1, "learning_rate": 2.5e-4}

    batch_size: int = setting(50, "recorded steps in a minibatch", 1)


class Cloning(Agent):
    """Behaviour cloning. It steps no env, so its steps are the recorded ones that it has drawn."""

    SETTINGS = CloningSettings

    def __init__(self, collector: Collector, settings: CloningSettings) -> None:
        super().__init__(collector, settings)
        self.expert = load_demonstrations(settings.demos, collector)
        self.network.inputs.fit(self.expert.observations)

    def advance(self) -> dict[str, float]:
        rows = self.rng.integers(len(self.expert.actions), size=self.settings.batch_size)
        policy, _ = self.network(self.expert.observations[rows])
        loss = -policy.log_prob(self.tensor(self.expert.actions[rows])).mean()
        self.descend(loss)
        self.steps += len(rows)
        return {"policy_loss": loss.item()}
