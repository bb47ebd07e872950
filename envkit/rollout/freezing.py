"""Holding running statistics still for a while."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from envkit.common.errors import EnvError
from envkit.rollout.drivers import Driver, layers

# What turns updates on: `training` in envkit and Stable-Baselines3, `update_running_mean` in Gymnasium.
_SWITCHES = ("training", "_update_running_mean")
_TURNED_OFF = "_envkit_switches_turned_off"


@contextmanager
def frozen(driver: Driver) -> Iterator[None]:
    """Stop every normalising wrapper, around the vector env or inside it, from updating until the block ends."""
    with ExitStack() as stack:
        stack.callback(_turn_on, driver.layers[:-1])
        _turn_off(driver.layers[:-1])
        base = driver.layers[-1]
        if hasattr(base, "apply"):
            base.apply(_freeze_env)
            stack.callback(_unless_broken, partial(base.apply, _thaw_env))
        elif hasattr(base, "envs"):
            for env in base.envs:
                _freeze_env(env)
                stack.callback(_thaw_env, env)
        else:
            _freeze_by_name(driver, stack)
        yield


def _turn_off(wrappers: Iterable[Any]) -> None:
    for wrapper in wrappers:
        # vars, because a wrapper that only passes `training` on must not be mistaken for its owner.
        switches = [name for name in _SWITCHES if vars(wrapper).get(name) is True]
        if switches:
            vars(wrapper).update(dict.fromkeys(switches, False), **{_TURNED_OFF: switches})


def _turn_on(wrappers: Iterable[Any]) -> None:
    for wrapper in wrappers:
        vars(wrapper).update(dict.fromkeys(vars(wrapper).pop(_TURNED_OFF, ()), True))


def _freeze_env(env: Any) -> None:
    _turn_off(list(layers(env))[:-1])  # A base env's own `training` means something else.


def _thaw_env(env: Any) -> None:
    _turn_on(layers(env))


def _unless_broken(undo: Callable[[], Any]) -> None:
    """Workers that have failed have nothing to put back, and the error that matters is already on its way."""
    if sys.exc_info()[0] is None:
        undo()
        return
    with suppress(EnvError, RuntimeError, OSError, EOFError):
        undo()


def _freeze_by_name(driver: Driver, stack: ExitStack) -> None:
    """Other libraries' workers run only named methods, and those reach the outermost wrapper with a given switch."""
    for name in _SWITCHES:
        if driver.has(name).all() and all(value is True for value in driver.call("get_wrapper_attr", name) or ()):
            driver.call("set_wrapper_attr", name, False)
            stack.callback(_unless_broken, partial(driver.call, "set_wrapper_attr", name, True))
    if (driver.has("_update_running_mean") & driver.has("obs_rms") & driver.has("return_rms")).any():
        warnings.warn(
            "Each env has two normalising wrappers, and this vector env's workers let only the outer one be frozen. "
            "Build the envs with envkit.make_vec or SyncVectorEnv to freeze both.",
            stacklevel=5,
        )
