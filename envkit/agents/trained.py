"""Using a run: its envs and its policy."""

import os
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any, Literal

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from envkit.agents.algorithms import ALGORITHMS
from envkit.agents.checkpoints import Checkpoint
from envkit.agents.collector import ActionCodec
from envkit.agents.networks import Policy
from envkit.agents.run_folder import RunFolder
from envkit.agents.wrapper_statistics import read_statistics, statistics_in_snapshot, write_statistics
from envkit.checks import one_of
from envkit.make import make_vec
from envkit.vec import VecEnv


def make_envs(run_dir: str | os.PathLike[str], n: int = 1, **options: Any) -> VecEnv:
    """Build `n` envs like those that the run in `run_dir` trained on, with its wrappers and without its normalisation.

    This imports the modules and calls the wrappers that the run's `run.json` names, so trust that file as you would
    a script. `options` are arguments of `make_vec`, and replace the run's own. The default back end is "dummy".
    """
    description = RunFolder(run_dir).read()
    return build_envs(description["env_id"], description["settings"], n, **options)


def load_policy(
    run_dir: str | os.PathLike[str], envs: VectorEnv, checkpoint: Literal["best", "latest"] = "best"
) -> Policy:
    """Load a run's greedy policy, on the CPU. Only tensors and arrays are read from the checkpoint.

    Args:
        run_dir: A folder that `train` wrote.
        envs: The envs that the policy will play, as from `make_envs`. Normalisers among their wrappers get the
            checkpoint's statistics, frozen.
        checkpoint: The one with the highest evaluation, or the last one saved.

    Returns:
        A function from a batch of raw observations to a batch of actions. A `ppoc` policy remembers each env's
        option, so also give it `episode_start`, a bool for each env. `evaluate` and `collect` do that for you.
    """
    folder = RunFolder(run_dir)
    description = folder.read()
    path = getattr(folder, one_of("checkpoint", checkpoint, ("best", "latest")))
    if not path.exists():
        hint = " It was not evaluated yet: use the latest checkpoint." if folder.latest.exists() else ""
        raise FileNotFoundError(f"The run in {folder.path} has no {path.name}.{hint}")
    saved, space = Checkpoint(path), envs.single_observation_space
    if space.shape != (shape := tuple(saved.header["shape"])):
        raise ValueError(f"The policy takes observations of shape {shape}, but these envs have {space}.")
    algorithm, codec = ALGORITHMS[description["algorithm"]], ActionCodec(envs.single_action_space)
    settings = algorithm.choose(description["settings"])
    network = algorithm.NETWORK(shape, codec, settings)
    try:
        network.load_state_dict(saved.weights)
    except RuntimeError as error:
        raise ValueError(f"The network in {path} does not fit envs with the actions {codec.space}.") from error
    if settings["wrappers"]:
        found, needed = saved.statistics, len(read_statistics(envs))
        if needed and not found and folder.latest.exists():
            with (latest := Checkpoint(folder.latest)).opened() as archive:
                found = statistics_in_snapshot(archive.open("state.pkl"))
            if found and saved.header["steps"] != latest.header["steps"]:
                warnings.warn(f"{path} lacks its wrappers' statistics, so latest.ckpt's are used.", stacklevel=2)
        if len(found) != needed:
            hint = "Build them with make_envs." if found else "If it trained with them, resume the run to save them."
            raise ValueError(f"The envs have {needed} normalisers, but {path} has statistics for {len(found)}. {hint}")
        write_statistics(envs, found)
    return greedy(network, codec, saved.normalize(envs) if settings["normalize"] else None)


def greedy(network: Any, codec: ActionCodec, normalizer: Any) -> Policy:
    """The statistics of `normalizer` are only read, so playing never moves them."""
    act = network.greedy() if hasattr(network, "greedy") else lambda seen, _: network.act(seen)  # Options have state.

    def policy(observations: np.ndarray, episode_start: np.ndarray | None = None) -> np.ndarray:
        seen = observations if normalizer is None else normalizer.normalize_observation(observations)
        return codec.to_env(act(seen, episode_start))

    return policy


def build_envs(env_id: str, settings: dict[str, Any], n: int, wrappers: Any = None, **options: Any) -> Any:
    # A local function is sent to workers by value, so they need not import this package, and torch with it.
    def as_array(env: Any) -> Any:
        """Networks take one array: Discrete observations become one-hot, and a Dict's or Tuple's parts are joined."""
        if isinstance(space := env.observation_space, gymnasium.spaces.Box):
            return env
        with suppress(NotImplementedError):
            if space.is_np_flattenable:
                return gymnasium.wrappers.FlattenObservation(env)
        raise ValueError(
            "The agents need observations that flatten to one array. Keep only their numeric parts with "
            f"""--wrappers, for MiniGrid '["minigrid.wrappers.ImgObsWrapper"]'. This env has {space}."""
        )

    for module in settings.get("imports", ()):  # Early runs stored neither imports nor wrappers.
        try:
            import_module(module)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"This run imports {module}: {error}. Install it, or set PYTHONPATH.") from error
    stored = {name: settings[name] for name in ("atari", "max_episode_steps", "env_kwargs")}
    wrappers = [*(settings.get("wrappers", ()) if wrappers is None else wrappers), as_array]
    return make_vec(env_id, n, **{"backend": "dummy", "wrappers": wrappers, **stored, **options})
