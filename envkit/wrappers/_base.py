"""What envkit's wrappers have in common."""

from __future__ import annotations

from typing import Any

import gymnasium
from gymnasium.utils import RecordConstructorArgs

from envkit.common.freezing import TrainingSwitch
from envkit.common.layers import layers


class Wrapper(TrainingSwitch, gymnasium.Wrapper, RecordConstructorArgs):
    """Records `arguments`, so that `env.spec` rebuilds the wrapper, and passes `training` on to normalisers."""

    def __init__(self, env: gymnasium.Env, **arguments: Any) -> None:
        RecordConstructorArgs.__init__(self, **arguments)
        gymnasium.Wrapper.__init__(self, env)


def step_limit(env: gymnasium.Env) -> int | None:
    """Return the shortest limit that a TimeLimit in the stack, Gymnasium's or ours, puts on steps."""
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    return min((limit for limit in limits if limit is not None), default=None)
