"""Gymnasium's names for arguments and its error classes, so that code written for its vector envs keeps working."""

import math
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from gymnasium import Space, error
from gymnasium.vector import AutoresetMode

from envkit.checks import one_of, positive_number, switch, whole_number
from envkit.errors import EnvTimeout
from envkit.system.resources import usable_cpus

Seeds = int | Sequence[int | None] | None
ResetOptions = Mapping[str, Any] | Callable[[int], Mapping[str, Any] | None] | None
ObservationMode = Literal["same", "different"] | tuple[Space[Any], Space[Any]]
_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


class GymnasiumOptions(TypedDict, total=False):
    """The arguments of Gymnasium's vector envs that envkit has under another name, or has no use for.

    Attributes:
        autoreset_mode: The same as `autoreset`.
        context: The same as `start_method`.
        max_concurrency: The most workers to start.
        shared_memory: Changes no result. Arrays are always shared, and other observations never.
        daemon: Changes no result. Workers always end with the caller, and envs may always start processes.
        worker: Must be None, because workers run envkit's own loop.
    """

    autoreset_mode: str | AutoresetMode
    context: str | None
    max_concurrency: int | None
    shared_memory: bool
    daemon: bool
    worker: None


class RunOptions(GymnasiumOptions, total=False):
    """The keyword arguments that the factories pass on. `VecEnv` describes them."""

    autoreset: str | AutoresetMode
    timeout: float | None
    on_error: str
    start_method: str | None
    worker_env: Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
    observation_mode: ObservationMode
    ray_options: Mapping[str, Any] | None


class Options(RunOptions, total=False):
    """The keyword arguments of every vector env and pool."""

    seed: Seeds
    isolate_rng: bool | None
    reset_options: ResetOptions


class OrderError(error.ResetNeeded, RuntimeError):
    """A call came at a time when it cannot work, such as `step` before `reset`."""


class PendingCallError(error.AlreadyPendingCallError, OrderError):
    """A call came before the one under way had been waited for."""


class NoCallError(error.NoAsyncCallError, OrderError):
    """There is nothing to wait for."""


class ClosedError(error.ClosedEnvironmentError, RuntimeError):
    """A call came after `close`."""


class NoBatchError(TypeError, ValueError):
    """One value was given in place of a batch."""


class WaitTimeout(multiprocessing.TimeoutError, EnvTimeout):
    """A wait ran out. The envs are still at work."""

    __init__ = EnvTimeout.__init__


def translate(options: Mapping[str, Any], workers: int | None) -> tuple[Any, int | None]:
    """The options under envkit's names, and the number of workers."""
    if unknown := options.keys() - Options.__annotations__.keys():
        if "debug" in unknown:
            raise TypeError(
                "debug applies as an env is built. Give it to make_vec, which takes a list of functions too, "
                "or have each function return envkit.make_env(..., debug=True)."
            )
        known = ", ".join(sorted(Options.__annotations__))
        raise TypeError(f"A vector env has no argument {min(unknown)!r}. It has backend, copy, workers, {known}.")
    ours = dict(options)
    for theirs, name in (("autoreset_mode", "autoreset"), ("context", "start_method")):
        if (value := ours.pop(theirs, None)) is not None:
            parse: Any = parse_autoreset if name == "autoreset" else str
            if ours.get(name) is not None and parse(ours[name]) != parse(value):
                raise ValueError(f"{name}={ours[name]!r} and {theirs}={value!r} are one setting. Give only one.")
            ours[name] = value
    for name in ("shared_memory", "daemon"):
        switch(name, ours.pop(name, True))
    if ours.pop("worker", None) is not None:
        raise ValueError("worker= is not supported: workers run envkit's own loop. Put that code in an env wrapper.")
    one_of("on_error", ours.get("on_error", "raise"), ("raise", "restart"))
    timeout = ours.get("timeout")
    ours["timeout"] = None if timeout in (None, math.inf) else positive_number("timeout", timeout)
    if (most := ours.pop("max_concurrency", None)) is not None:
        try:
            workers = min(workers or usable_cpus(), whole_number("max_concurrency", most))
        except TypeError as problem:
            raise ValueError(*problem.args) from None
    return ours, workers


def parse_autoreset(mode: str | AutoresetMode) -> AutoresetMode:
    if isinstance(mode, AutoresetMode) or mode in [known.value for known in AutoresetMode]:
        return AutoresetMode(mode)
    return _MODES[one_of("autoreset", mode, _MODES)]


def check_observation_mode(mode: Any) -> None:
    if not isinstance(mode, tuple):
        one_of("observation_mode, unless it is the batched and the single space,", mode, ("same", "different"))
    elif len(mode) != 2 or not all(isinstance(space, Space) for space in mode):
        raise TypeError(f"A tuple as observation_mode must hold the batched and the single space, not {mode!r}.")
