"""Looking down a stack of wrappers."""

from __future__ import annotations

from collections.abc import Iterator

import gymnasium


def layers(env: gymnasium.Env) -> Iterator[gymnasium.Env]:
    """Yield `env` and everything inside it, ending with the base env."""
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
    yield env


def step_limit(env: gymnasium.Env) -> int | None:
    """Return the shortest limit that a TimeLimit in the stack, Gymnasium's or ours, puts on steps."""
    limits = [layer._max_episode_steps for layer in layers(env) if isinstance(layer, gymnasium.wrappers.TimeLimit)]
    return min((limit for limit in limits if limit is not None), default=None)
