"""One line from an envkit env to each trainer. A trainer is imported only when its adapter is called."""

from __future__ import annotations

from typing import TYPE_CHECKING

from envkit.extras import require

if TYPE_CHECKING:
    import dm_env
    import gymnasium
    from gymnasium.vector import VectorEnv
    from stable_baselines3.common.vec_env import VecEnv
    from tianshou.env import BaseVectorEnv

__all__ = ["to_cleanrl", "to_dm_env", "to_sb3", "to_tianshou"]


def to_sb3(envs: VectorEnv) -> VecEnv:
    """Return `envs` as a Stable-Baselines3 `VecEnv`. Closing it closes `envs`, which it keeps as `vector_env`."""
    require("stable_baselines3", "sb3")
    from envkit.adapters._sb3 import SB3VecEnv

    return SB3VecEnv(envs)


def to_cleanrl(envs: VectorEnv) -> VectorEnv:
    """Return `envs` with the infos that CleanRL's scripts read.

    On a step that ends an episode, `final_info` and `final_observation` are lists with None for the other envs.
    """
    from envkit.adapters._cleanrl import CleanRLEnvs

    return CleanRLEnvs(envs)


def to_tianshou(envs: VectorEnv) -> BaseVectorEnv:
    """Return `envs` as a Tianshou vector env. Closing it closes `envs`, which it keeps as `vector_env`."""
    require("tianshou", "tianshou")
    from envkit.adapters._tianshou import TianshouVectorEnv

    return TianshouVectorEnv(envs)


def to_dm_env(env: gymnasium.Env, seed: int | None = None) -> dm_env.Environment:
    """Return the single `env` as a `dm_env.Environment`, for Acme and the like. `seed` is for its first reset."""
    require("dm_env", "dm-env")
    from envkit.adapters._dm_env import DmEnv

    return DmEnv(env, seed)
