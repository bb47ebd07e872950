"""Reading the signatures of an env's methods, which tell one release of Gym's API from another."""

import inspect
from collections.abc import Callable
from typing import Any

from gymnasium.wrappers import PassiveEnvChecker

from envkit.checks import signature
from envkit.introspection.layers import layers


def takes(function: Callable[..., Any], name: str) -> bool:
    """Whether `function` has a parameter of this name."""
    return name in signature(function).parameters


def takes_any(function: Callable[..., Any]) -> bool:
    """Whether `function` has `**kwargs`."""
    return any(given.kind is given.VAR_KEYWORD for given in signature(function).parameters.values())


def renders_by_mode(env: Any) -> bool:
    """Whether an old env, or its class, has the `render(mode)` of Gym 0.25 and before."""
    return hasattr(env, "render") and takes(env.render, "mode")


def skip_failing_checker(env: Any) -> None:
    """On Python 3.14, Gymnasium's checker raises if an annotation of `reset` is imported only for type checkers."""
    for layer in layers(env):
        if isinstance(layer, PassiveEnvChecker):
            try:
                inspect.signature(layer.env.reset)
            except NameError:
                layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True
