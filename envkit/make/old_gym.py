"""Recognising envs and ids of the old `gym` package. `shimmed.py` converts them, and is imported only then."""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator

from envkit.checks import takes
from envkit.extras import require
from envkit.vec.registry import portable_spec


def build(entry_point: Any, /, **kwargs: Any) -> Any:
    """The env that an entry point builds, converted if it is one of `gym`'s or its `reset` takes no seed."""
    creator = loaded(entry_point)
    render_mode = kwargs.get("render_mode")
    if _is_old_class(creator) and not takes(creator, "render_mode") and takes(getattr(creator, "render", None), "mode"):
        kwargs.pop("render_mode", None)  # Such an env is told the mode in each call of `render`.
    env = creator(**kwargs)
    has_spaces = not isinstance(env, gymnasium.Wrapper) and hasattr(getattr(env, "action_space", None), "sample")
    if not (has_spaces and _is_old_class(type(env))) or hasattr(env, "num_envs"):
        return env
    try:
        require("gym", "gym"), require("shimmy", "gym")
    except ModuleNotFoundError as error:
        reason = f"{type(env).__name__} has the old Gym API, which Shimmy converts. {error}"
        raise ModuleNotFoundError(reason, name=error.name) from None
    from envkit.make.shimmed import convert

    return convert(env, render_mode)


def loaded(entry_point: Any) -> Any:
    return load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point


def converting(spec: EnvSpec) -> EnvSpec:
    """`spec`, with an entry point that converts the env if it names an old class."""
    kind = loaded(spec.entry_point)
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
    return dataclasses.replace(spec, entry_point=functools.partial(build, portable_spec(spec).entry_point))


def _is_old_class(kind: Any) -> bool:
    if not isinstance(kind, type) or not (inspect.isfunction(getattr(kind, "reset", None)) and hasattr(kind, "step")):
        return False
    if issubclass(kind, getattr(sys.modules.get("gym"), "Env", ())) and not issubclass(kind, gymnasium.Env):
        return True
    return not takes(kind.reset, "seed", or_any=True)  # type: ignore[attr-defined]
