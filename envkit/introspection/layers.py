"""Walking a stack of wrappers, single or vector."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorWrapper


def layers(env: Any) -> list[Any]:
    """Every layer of `env`, from the outermost wrapper to the env itself."""
    found = [env]
    while isinstance(found[-1], (gymnasium.Wrapper, VectorWrapper)):
        found.append(found[-1].env)
    return found
