"""Whether envs can share one batch, and the errors that say why not."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.spaces.utils import is_space_dtype_shape_equiv

from envkit.multi.rows import ParallelRows
from envkit.spaces import is_array, leaves
from envkit.vec.memory.buffers import BufferSpec


class Description(NamedTuple):
    """What the caller needs to know of a newly built env. Envs with one `identity` are one object."""

    observation_space: Space[Any]
    action_space: Space[Any]
    agents: tuple[Any, ...] | None
    metadata: dict[str, Any]
    render_mode: str | None
    identity: Any


class SpaceMismatch(ValueError, RuntimeError):
    """Envs have spaces that cannot be batched together."""


def describe(env: gymnasium.Env[Any, Any], identity: Any) -> Description:
    agents = env.unwrapped.row_agents if isinstance(env.unwrapped, ParallelRows) else None
    return Description(
        env.observation_space, env.action_space, agents, dict(env.metadata or {}), env.render_mode, identity
    )


def check_together(found: Sequence[Description], observations_like: Space[Any] | None) -> None:
    """Raise unless the envs are separate objects with the same spaces.

    Args:
        found: Each env.
        observations_like: If given, observation spaces need only have its shapes and dtypes.
    """
    owners: dict[Any, int] = {}
    for index, env in enumerate(found):
        owner = owners.setdefault(env.identity, index)
        if owner != index:
            raise ValueError(f"Envs {owner} and {index} are the same object. Each env function must build a new env.")
        for name in ("agents", "observation_space", "action_space"):
            ours, first, advice = getattr(env, name), getattr(found[0], name), ""
            if name == "observation_space" and observations_like is not None:
                first = observations_like
                if _same_form(ours, first):
                    continue
            elif index == 0 or ours == first or (name == "observation_space" and _same_arrays(ours, first)):
                continue
            elif name == "observation_space" and _same_form(ours, first):
                advice = " If only the bounds differ, give observation_mode='different'."
            raise SpaceMismatch(
                f"All envs need the same {name}, but env {index} has {ours} and env 0 has {first}.{advice}"
            )


def check_rebuilt(env: gymnasium.Env[Any, Any], spec: BufferSpec) -> None:
    if not (_same_form(env.observation_space, spec.observation_space) and env.action_space == spec.action_space):
        raise ValueError("The rebuilt env has other spaces than the one that it replaces.")


def bad_step(step: Any, error: Exception) -> TypeError:
    """The error for what an env's `step` returned, which raised `error` when it was stored."""
    if isinstance(step, tuple) and len(step) == 5 and isinstance(step[1], np.ndarray | list | tuple):
        return TypeError(
            f"The reward must be one number, but it is {step[1]!r:.80}, of shape {np.shape(step[1])}. Return "
            "reward.item(), or reduce several with a wrapper such as mo_gymnasium.wrappers.LinearReward."
        )
    return TypeError(
        f"step must return five values: an observation, a number as the reward, two bools and an info ({error})."
    )


def _same_arrays(first: Space[Any], second: Space[Any], same: Callable[[Any, Any], bool] = operator.eq) -> bool:
    """Parts that are no arrays, such as a mission's text, are passed through, so they need only be of one kind."""
    ours, theirs = dict(leaves(first)), dict(leaves(second))
    return ours.keys() == theirs.keys() and all(
        same(leaf, theirs[path]) if is_array(leaf) else type(leaf) is type(theirs[path]) for path, leaf in ours.items()
    )


def _same_form(first: Space[Any], second: Space[Any]) -> bool:
    return _same_arrays(first, second, is_space_dtype_shape_equiv)
