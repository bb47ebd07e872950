"""The functions that a call can run on each env, which comes last, and what a restart keeps of frozen normalisers."""

import difflib
from collections.abc import Callable
from typing import Any

from envkit.introspection.layers import layers
from envkit.multi import rows as parallel
from envkit.preprocessing.normalizer import Normalizer
from envkit.seeding import undoing_draws

_GYMNASIUMS_STATE = ("update_running_mean", "obs_rms", "return_rms")


def apply(fn: Callable[[Any], Any], env: Any) -> Any:
    return fn(env)


def get(name: str, env: Any) -> Any:
    return parallel.get_attribute(env, name)


def put(name: str, value: Any, env: Any) -> str | None:
    """Set an attribute. Returns a warning if no layer had it."""
    stack = layers(env)
    known = any(hasattr(type(layer), name) or hasattr(layer, name) for layer in stack)
    near = () if known else difflib.get_close_matches(name, {key for layer in stack for key in dir(layer)})
    parallel.set_attribute(env, name, value)
    if known:
        return None
    advice = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
    return f"No layer of the env had an attribute {name!r}, so it was set on the outermost.{advice}"


def call(name: str, env: Any) -> Any:
    return attribute() if callable(attribute := parallel.get_attribute(env, name)) else attribute


def call_with(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    return attribute(*args, **kwargs) if callable(attribute := parallel.get_attribute(env, name)) else attribute


def render(env: Any) -> Any:
    return undoing_draws(env.render)


def frozen_statistics(env: Any) -> dict[int, dict[str, Any]]:
    """The state of each normaliser that has stopped learning, and so could not learn it again, by its depth."""
    return {
        depth: layer.envkit_snapshot()
        if isinstance(layer, Normalizer)
        else {name: getattr(layer, name) for name in _GYMNASIUMS_STATE if hasattr(layer, name)}
        for depth, layer in enumerate(layers(env))
        if hasattr(type(layer), "update_running_mean") and not layer.update_running_mean
    }


def put_statistics(env: Any, states: dict[int, dict[str, Any]] | None) -> None:
    for depth, state in (states or {}).items():
        if isinstance(layer := layers(env)[depth], Normalizer):
            layer.envkit_restore(state)
        else:
            for name, value in state.items():
                setattr(layer, name, value)
