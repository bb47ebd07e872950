"""Walking a stack of wrappers, of any library."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

# Where PettingZoo's wrappers keep what they wrap, and where Stable-Baselines3's and envkit's adapters do.
_INNER, _VECTOR_INNER = ("env", "aec_env"), ("venv", "vector_env")


def layers(env: Any) -> list[Any]:
    """Every layer of `env`, single or vector, from the outermost wrapper to the env itself."""
    found = []
    while env is not None:
        found.append(env)
        env = env.env if isinstance(env, (gymnasium.Wrapper, VectorWrapper)) else _inside(env)
    return found


def skip_passive_checker(env: Any) -> None:
    """Make Gymnasium's checker of an env's first reset and step take them for checked."""
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.PassiveEnvChecker):
            layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True


def _inside(layer: Any) -> Any:
    if isinstance(layer, (gymnasium.Env, VectorEnv)):
        return None
    own = getattr(layer, "__dict__", {})  # These wrappers forward every attribute.
    names = _VECTOR_INNER if "num_envs" in own else _INNER + _VECTOR_INNER  # A user's `VecEnv` may have an `env`.
    return next((own[name] for name in names if hasattr(own.get(name), "unwrapped")), None)
