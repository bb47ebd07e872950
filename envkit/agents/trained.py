"""Using a run: its envs and its policy."""

from __future__ import annotations

import os
from typing import Any

import gymnasium
import numpy as np

from envkit.agents import checkpoints
from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.collector import ActionCodec
from envkit.agents.networks import Policy
from envkit.agents.run_folder import RunFolder
from envkit.checks import one_of
from envkit.make import make_vec


def make_envs(run_dir: str | os.PathLike[str], n: int = 1, **options: Any) -> Any:
    """Return `n` envs like those that a run trained on, without normalisation. `options` go to `make_vec`."""
    description = RunFolder(run_dir).read()
    return build_envs(description["env_id"], description["settings"], n, **options)


def load_policy(run_dir: str | os.PathLike[str], envs: Any, checkpoint: str = "best") -> Policy:
    """Return a run's greedy policy for `envs`, on the CPU. It takes raw observations and normalises them itself."""
    folder = RunFolder(run_dir)
    description = folder.read()
    path = getattr(folder, one_of("checkpoint", checkpoint, ("best", "latest")))
    if not path.exists():
        hint = " It was not evaluated yet: use the latest checkpoint." if folder.latest.exists() else ""
        raise FileNotFoundError(f"The run in {folder.path} has no {path.name}.{hint}")
    shape, space = tuple(checkpoints.read_header(path)["shape"]), envs.single_observation_space
    if space.shape != shape:
        raise ValueError(f"The policy takes observations of shape {shape}, but these envs have {space}.")
    algorithm, codec = ALGORITHMS[description["algorithm"]], ActionCodec(envs.single_action_space)
    settings = algorithm.SETTINGS.create(description["settings"])
    network = algorithm.NETWORK(shape, codec, settings)
    try:
        network.load_state_dict(checkpoints.read_network(path))
    except RuntimeError as error:
        raise ValueError(f"The network in {path} does not fit envs with the actions {codec.space}.") from error
    return greedy(network, codec, checkpoints.read_normalizer(path, envs) if settings.normalize else None)


def greedy(network: Any, codec: ActionCodec, normalizer: Any) -> Policy:
    """The statistics of `normalizer` are only read, so playing never moves them."""
    act = network.greedy()

    def policy(observations: np.ndarray, episode_start: np.ndarray | None = None) -> np.ndarray:
        seen = observations if normalizer is None else normalizer.normalize_observation(observations)
        return codec.to_env(act(seen, episode_start))

    return policy


def build_envs(env_id: str, settings: dict[str, Any], n: int, **options: Any) -> Any:
    # A local function is sent to workers by value, so they need not import this package, and torch with it.
    def as_array(env: Any) -> Any:
        """Networks take one array: Discrete observations become one-hot, and a Dict's or Tuple's parts are joined."""
        is_array = isinstance(env.observation_space, gymnasium.spaces.Box)
        return env if is_array else gymnasium.wrappers.FlattenObservation(env)

    chosen = {name: settings[name] for name in ("atari", "max_episode_steps", "env_kwargs")}
    return make_vec(env_id, n, **{"backend": "dummy", "wrappers": [as_array], **chosen, **options})
