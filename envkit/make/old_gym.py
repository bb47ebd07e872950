"""Recognising envs and ids of the old `gym` package. `shimmed.py` converts them, and is imported only then."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envkit.extras import require
from envkit.make.signatures import renders_by_mode, takes, takes_any
from envkit.vec.registry import portable_spec


def is_old(env: Any) -> bool:
    """Whether `env` is one of `gym`'s, or is an env of any class whose `reset` takes no seed."""
    if isinstance(env, gymnasium.Wrapper) or not hasattr(getattr(env, "action_space", None), "sample"):
        return False
    return _is_old_class(type(env)) and not hasattr(env, "num_envs")


def build(creator: Callable[..., Any], /, **kwargs: Any) -> Any:
    """`creator(**kwargs)`, converted if it is an old env."""
    render_mode = kwargs.get("render_mode")
    if _is_old_class(creator) and not takes(creator, "render_mode") and renders_by_mode(creator):
        kwargs.pop("render_mode", None)  # Such an env is told the mode in each call of `render`.
    env = creator(**kwargs)
    if not is_old(env):
        return env
    try:
        require("gym", "gym"), require("shimmy", "gym")
    except ModuleNotFoundError as error:
        reason = f"{type(env).__name__} has the old Gym API, which Shimmy converts. {error}"
        raise ModuleNotFoundError(reason, name=error.name) from None
    from envkit.make.shimmed import convert

    return convert(env, render_mode)


def creator(spec: EnvSpec) -> Any:
    """The class or function that builds the env of `spec`."""
    return load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point


def converting(spec: EnvSpec) -> EnvSpec:
    """`spec`, with an entry point that converts the env if it names an old class."""
    kind = creator(spec)
    return dataclasses.replace(spec, entry_point=functools.partial(build, kind)) if _is_old_class(kind) else spec


def registry() -> dict[str, Any]:
    """The ids that are registered with `gym`. There are none unless the program has imported it."""
    specs = getattr(sys.modules.get("gym.envs.registration"), "registry", {})
    return specs if isinstance(specs, dict) else dict(specs.env_specs.items())  # type: ignore[attr-defined]


def as_spec(old: Any) -> EnvSpec:
    """Gymnasium's spec for an entry of `gym`'s registry. It holds all that a worker needs to build the env."""
    kwargs = old.kwargs if hasattr(old, "kwargs") else old._kwargs
    spec = EnvSpec(
        old.id, old.entry_point, old.reward_threshold, old.nondeterministic, old.max_episode_steps, kwargs=dict(kwargs)
    )
    return dataclasses.replace(spec, entry_point=functools.partial(_load_and_build, portable_spec(spec).entry_point))


def _load_and_build(entry_point: Any, /, **kwargs: Any) -> Any:
    return build(load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point, **kwargs)


def _is_old_class(kind: Any) -> bool:
    if not isinstance(kind, type) or not (inspect.isfunction(getattr(kind, "reset", None)) and hasattr(kind, "step")):
        return False
    if issubclass(kind, getattr(sys.modules.get("gym"), "Env", ())) and not issubclass(kind, gymnasium.Env):
        return True
    return not takes(kind.reset, "seed") and not takes_any(kind.reset)  # type: ignore[attr-defined]
