"""One line from an envkit env to each trainer. A trainer is imported only when its adapter is used."""

from __future__ import annotations

from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from envkit.extras import require
from envkit.make.options import EnvOptions, Folder, with_advice

if TYPE_CHECKING:
    import dm_env
    import gymnasium
    from gymnasium.vector import VectorEnv
    from stable_baselines3.common.vec_env import VecEnv
    from tianshou.env import BaseVectorEnv
    from torchrl.envs import EnvBase
    from typing_extensions import Unpack

    from envkit.adapters._sb3 import SB3SubprocVecEnv
    from envkit.make.ids import EnvIds

__all__ = ["to_cleanrl", "to_dm_env", "to_rllib", "to_sb3", "to_tianshou", "to_torchrl"]
if TYPE_CHECKING or find_spec("stable_baselines3"):  # `import *` must work without it.
    __all__ += ["SB3SubprocVecEnv"]


def to_sb3(envs: VectorEnv) -> VecEnv:
    """Return `envs` as a Stable-Baselines3 `VecEnv`, which behaves as a `DummyVecEnv` over the same envs would.

    The result keeps `envs` as `vector_env`, passes on its `envs`, `backend` and `workers`, and closes it on `close()`.
    `envs` may also be Gymnasium's `SyncVectorEnv` or `AsyncVectorEnv`, or any other vector env in same-step mode, such
    as ALE's. Others, such as EnvPool's, are refused, because the trainer would store resets as transitions.

    If `envs` has a `VecNormalize`, the result is a Stable-Baselines3 `VecNormalize` with the same live statistics, so
    that its callbacks copy and save them, and its replay buffers store raw values.

    It differs from `DummyVecEnv` in these ways:

    - `set_attr` sets the attribute on the layer that has it, not on the outermost wrapper.
    - `env_is_wrapped(Monitor)` is True for anything that reports `info["episode"]`.
    - `reset()` after `step_async` discards the step, but envs in workers will have made it.
    - With Gymnasium's vector envs, a first reset whose options differ between envs is preceded by a plain one.
    """
    require("stable_baselines3", "sb3")
    from envkit.adapters._sb3 import adapt

    return adapt(envs)


def to_cleanrl(envs: VectorEnv) -> VectorEnv:
    """Return `envs` in same-step mode, with the infos that CleanRL's scripts read.

    On a step that ends an episode, `final_info` and `final_observation` are lists with None for the other envs.
    `final_obs` is there too. It takes the same vector envs as `to_sb3`, and closing it closes them.
    """
    from envkit.adapters._cleanrl import CleanRLEnvs

    return CleanRLEnvs(envs)


def to_tianshou(envs: VectorEnv) -> BaseVectorEnv:
    """Return `envs` as a Tianshou vector env. Closing it closes `envs`, which it keeps as `vector_env`.

    Its `step(actions, ids)` moves only those envs, and answers in their order. An env whose episode has ended must be
    reset first. `seed(s)` seeds the envs and their action spaces and resets the envs, as Tianshou's own does.
    """
    require("tianshou", "tianshou")
    from envkit.adapters._tianshou import TianshouVectorEnv

    return TianshouVectorEnv(envs)


def to_torchrl(envs: VectorEnv) -> EnvBase:
    """Return `envs` as a TorchRL env. Closing it closes `envs`, which it keeps as `vector_env`.

    It gives what a `SerialEnv` of `GymWrapper(env, categorical_action_encoding=True)` would, and takes the same vector
    envs as `to_sb3`. Where that has no form for a space, the parts of a Tuple stand under the keys "0", "1" and so on,
    a Dict whose keys TorchRL has other uses for stands under "observation" or "action", and values with no fixed shape
    are not tensors. `reset(seed=s)` gives env `i` the seed `s + i`.
    """
    require("torchrl", "torchrl")
    from envkit.adapters._torchrl import TorchRLEnv

    return TorchRLEnv(envs)


def to_dm_env(env: gymnasium.Env, seed: int | None = None) -> dm_env.Environment:
    """Return the single `env` as a `dm_env.Environment`, for Acme and the like. `seed` is for its first reset.

    Box, Discrete, MultiDiscrete, MultiBinary and Text spaces become specs, nested as their Dicts and Tuples are.
    `get_info()` returns the latest info.
    """
    require("dm_env", "dm-env")
    from envkit.adapters._dm_env import DmEnv

    return DmEnv(env, seed)


@with_advice(*EnvOptions.__annotations__)
def to_rllib(
    id: EnvIds,
    *,
    seed: int | None = None,
    log_dir: Folder = None,
    start_rank: int = 0,
    **options: Unpack[EnvOptions],
) -> str:
    """Register `make_env(id, ...)` with RLlib, and return the name that `config.environment(...)` takes.

    Every env has its own rank, and so its own seed and log. With `k` envs in each env runner, the first runner has the
    ranks 0 to `k - 1`, and the next goes on from there. Evaluation runners count from 1,000,000. If there are remote
    runners, the envs of a local one come 500,000 later.

    Args:
        id: As for `make_env`.
        seed: Gives each rank its own stream. The seed of RLlib's config is mixed in. With None, RLlib seeds the envs.
        log_dir: The folder for `<rank>.monitor.csv`, on each runner's machine. Evaluation runners use its subfolder
            `evaluation`.
        start_rank: Added to every rank.
        options: The other arguments of `make_env`. RLlib's `env_config` is added to `env_kwargs`.
    """
    require("ray.rllib", "rllib")
    from envkit.adapters._rllib import register

    return register(id, seed, log_dir, start_rank, options)


def __getattr__(name: str) -> Any:
    if name != "SB3SubprocVecEnv":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("stable_baselines3", "sb3")
    from envkit.adapters._sb3 import SB3SubprocVecEnv

    return SB3SubprocVecEnv
