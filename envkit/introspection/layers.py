"""Walking a stack of wrappers, of any library."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv, VectorWrapper

# Where the wrappers of PettingZoo and Stable-Baselines3, and envkit's adapters, keep what they wrap.
_INNER = ("env", "aec_env", "venv", "vector_env")


def layers(env: Any) -> list[Any]:
    """Every layer of `env`, single or vector, from the outermost wrapper to the env itself."""
    found = []
    while env is not None:
        found.append(env)
        env = env.env if isinstance(env, (gymnasium.Wrapper, VectorWrapper)) else _inside(env)
    return found


def _inside(layer: Any) -> Any:
    if isinstance(layer, (gymnasium.Env, VectorEnv)):
        return None
    own = getattr(layer, "__dict__", {})  # These wrappers forward every attribute.
    return next((own[name] for name in _INNER if hasattr(own.get(name), "unwrapped")), None)
