"""What the algorithms share: settings, a network, an optimiser, one random stream, and state that can be saved."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from envkit.agents.collector import Collector, Transitions, stacked
from envkit.agents.networks import ActorCritic
from envkit.agents.settings import Setting
from envkit.vec.choice import BACKENDS


class Agent:
    """An algorithm. After the weights are drawn, all of its randomness comes from `rng`, on any device.

    A checkpoint holds every attribute that has a `state_dict`, and the plain ones named in `KEPT`. No default depends
    on the length of the run, so a run that is extended equals one that was longer.
    """

    NETWORK: Any = ActorCritic
    KEPT: ClassVar[tuple[str, ...]] = ("rng", "steps", "noise")
    # An algorithm's own defaults for the settings that it inherits: always, and then for image observations.
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    IMAGE_DEFAULTS: ClassVar[dict[str, Any]] = {}

    seed = Setting(0, "seeds the envs, the weights and all sampling")
    n_envs = Setting(20, "envs stepped together", 1, images=8)
    backend = Setting("dummy", "where the envs run", images="auto", choices=BACKENDS)
    atari = Setting("deepmind", "Atari protocol")
    max_episode_steps = Setting[int | None](None, "replaces the env's step limit; -1 removes it", -1, kind=int)
    env_kwargs = Setting[dict[str, Any] | None](None, "the env's arguments, as JSON", kind=dict)
    imports = Setting[list[str]]([], "modules to import first, for the ids that they register")
    wrappers = Setting[list[Any]]([], "wrappers for each env, by name, as in make_vec")
    normalize = Setting(True, "scale observations and rewards by running statistics, with VecNormalize", images=False)
    gamma = Setting(0.99, "discount", 0, 1)
    hidden = Setting(64, "units in each of an MLP's two hidden layers", 1)
    learning_rate = Setting(1e-3, "the optimiser's step size")
    decay_steps = Setting(0, "steps over which the learning rate falls linearly to zero; 0 keeps it constant")
    max_grad_norm = Setting(0.5, "gradients are clipped to this norm; 0 turns that off")
    hold_noise = Setting(0.75, "chance that an env keeps its exploration noise for a step, at first", 0, 1, images=0.0)
    hold_steps = Setting(20_000, "steps over which that chance falls to zero", 1)
    device = Setting("cpu", "torch device, such as cpu or cuda")
    threads = Setting(1, "torch threads", 1)
    log_every = Setting(1000, "steps between rows of metrics", 1)
    eval_every = Setting(10_000, "steps between evaluations, each of which also saves a checkpoint", 1, images=100_000)
    eval_episodes = Setting(10, "episodes in an evaluation: greedy, on separate envs, from fixed seeds", 1)
    eval_max_steps = Setting(27_000, "an evaluation episode is cut after this many steps", 1)
    checkpoint_seconds = Setting(60.0, "seconds between checkpoints, when evaluations are further apart")

    @classmethod
    def declared(cls) -> dict[str, Setting[Any]]:
        members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
        return {each.name: each for each in members.values() if isinstance(each, Setting)}

    @classmethod
    def defaults(cls, images: bool) -> dict[str, Any]:
        usual = {name: each.default for name, each in cls.declared().items()} | cls.DEFAULTS
        for_images = {name: each.images for name, each in cls.declared().items() if each.images is not None}
        return usual | for_images | cls.IMAGE_DEFAULTS if images else usual

    @classmethod
    def choose(cls, changes: Mapping[str, Any], images: bool = False) -> dict[str, Any]:
        """Return the settings for this kind of observation: the defaults, with `changes` on top."""
        declared = cls.declared()
        for name in changes.keys() - declared.keys():
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, declared, 1))
            raise ValueError(f"{cls.__name__} has no setting {name!r}.{hint}")
        return {name: declared[name].checked(value) for name, value in {**cls.defaults(images), **changes}.items()}

    def __init__(self, collector: Collector, settings: dict[str, Any]) -> None:
        self.collector, self.settings = collector, settings
        self.rng = np.random.default_rng(self.seed)
        self.steps = 0
        self.noise: np.ndarray | None = None
        self.shape = collector.observations.shape[1:]
        self.network = self.NETWORK(self.shape, collector.codec, settings).to(self.device)
        self.optimizer = self.make_optimizer(self.network)

    def advance(self) -> dict[str, float]:
        """Gather a little experience, learn from it, add to `steps`, and return the losses."""
        raise NotImplementedError

    def summary(self) -> dict[str, Any]:
        """What the algorithm adds to the result of `train`."""
        return {}

    def due(self, every: int, since: int) -> int:
        """How many multiples of `every` the count of steps has reached since it was `since`."""
        return self.steps // every - since // every

    def make_optimizer(self, module: nn.Module) -> Any:
        return torch.optim.Adam(module.parameters(), self.learning_rate, eps=1e-5, fused=True)

    def descend(self, loss: Tensor) -> None:
        """Take one optimiser step down `loss`."""
        (group,) = self.optimizer.param_groups
        if self.decay_steps:
            group["lr"] = self.learning_rate * max(0.0, 1 - self.steps / self.decay_steps)
        for parameter in group["params"]:
            parameter.grad = None
        loss.backward()
        if self.max_grad_norm:
            nn.utils.clip_grad_norm_(group["params"], self.max_grad_norm, foreach=True)
        self.optimizer.step()

    def hold(self, fresh: np.ndarray) -> np.ndarray:
        """Return each env's exploration noise: its row of `fresh`, or, early in a run, perhaps its last one again.

        Noise that lasts a few steps carries an env much further than noise that averages out, which is how a
        MountainCar first reaches the flag. It also biases what is learned, so it fades.
        """
        chance = self.hold_noise * (1 - self.steps / self.hold_steps)
        if chance > 0 and self.noise is not None:
            fresh = np.where(self.rng.random((len(fresh), 1)) < chance, self.noise, fresh)
        self.noise = fresh
        return fresh

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32 if array.dtype.kind == "f" else None, device=self.device)

    def parts(self) -> dict[str, Any]:
        """The networks and optimisers, by name."""
        return {name: part for name, part in vars(self).items() if hasattr(part, "state_dict")}


class OnPolicyAgent(Agent):
    """An actor and a critic that learn from their own latest rollout."""

    rollout_steps = Setting(50, "steps of each env between updates", 1)
    value_weight = Setting(0.5, "weight of the critic's loss")
    entropy_weight = Setting(0.0, "weight of the entropy bonus", images=0.01)
    gae_lambda = Setting(0.95, "0 trusts the critic after one step, 1 uses whole returns", 0, 1)

    def explore(self, observations: np.ndarray) -> np.ndarray:
        return self.network.act(observations, self.hold(self.network.noise(self.rng, len(observations))))

    def gather(self) -> Transitions:
        rollout = stacked([self.collector.step(self.explore) for _ in range(self.rollout_steps)])
        self.steps += rollout.rewards.size
        return rollout

    @torch.no_grad()
    def advantages(self, rollout: Transitions, values: Tensor) -> Tensor:
        """GAE, for the flattened rollout whose observations are worth `values`."""
        now = values.detach().cpu().numpy().reshape(rollout.rewards.shape)
        # Most next observations are the next row's, so their values are known already.
        then, unknown = np.roll(now, -1, axis=0), rollout.truncated.copy()
        unknown[-1] = True
        then[unknown] = self.network(rollout.next_observations[unknown])[1].cpu().numpy()
        return self.tensor(rollout.gae(now, then, self.gamma, self.gae_lambda).ravel())

    def improve(self, policy_loss: Tensor, value_loss: Tensor, entropy: Tensor) -> dict[str, float]:
        """Descend the weighted sum of the three terms, and return them."""
        self.descend(policy_loss + self.value_weight * value_loss - self.entropy_weight * entropy)
        return {"policy_loss": policy_loss.item(), "value_loss": value_loss.item(), "entropy": entropy.item()}


def flat(array: np.ndarray) -> np.ndarray:
    """Join the time and env axes."""
    return array.reshape(-1, *array.shape[2:])


def standardized(values: Tensor) -> Tensor:
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)
