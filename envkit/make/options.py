"""The types of the factories' arguments, and advice on arguments that they do not have."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, ParamSpec, TypedDict, TypeVar

from gymnasium.vector import AutoresetMode

from envkit.atari import AtariConfig
from envkit.checks import signature
from envkit.make.wrapper_entries import WrapperEntry
from envkit.vec.gymnasium_api import GymnasiumOptions, ObservationMode
from envkit.vec.process import WorkerEnv

Folder = str | os.PathLike[str] | None
ByRank = Mapping[str, Any] | Callable[[int], Mapping[str, Any] | None] | None
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class EnvOptions(TypedDict, total=False):
    """What each env is built with. `make_env` describes them."""

    atari: str | AtariConfig
    max_episode_steps: int | None
    env_kwargs: ByRank
    wrappers: Iterable[WrapperEntry]
    render_mode: str | None
    monitor: bool
    info_keywords: Iterable[str]
    reset_options: ByRank
    isolate_rng: bool | None
    debug: bool


class RunOptions(GymnasiumOptions, total=False):
    """What goes to the vector env's class. `make_vec` describes them."""

    backend: str
    workers: int | None
    autoreset: str | AutoresetMode
    copy: bool
    timeout: float | None
    on_error: str
    ray_options: Mapping[str, Any] | None
    start_method: str | None
    worker_env: WorkerEnv
    observation_mode: ObservationMode | None


class VecOptions(EnvOptions, RunOptions, total=False):
    """The keyword arguments that `make_vec` and `make_pool` share."""

    start_rank: int | None


class NormalizeOptions(TypedDict, total=False):
    """The arguments of `VecNormalize`."""

    obs: bool | Collection[str]
    reward: bool
    gamma: float
    clip: float


# What other libraries call the factories' arguments.
_OTHER_NAMES = {
    **dict.fromkeys(("num_envs", "n_envs", "num_env", "nenvs"), "n"),
    **dict.fromkeys(("vectorization_mode", "vec_env_cls", "asynchronous"), "backend"),
    **dict.fromkeys(("wrapper_class", "wrapper_kwargs", "env_wrapper"), "wrappers"),
    **dict.fromkeys(("num_workers", "num_threads"), "workers"),
    **dict.fromkeys(("start_index", "rank"), "start_rank"),
    "env_id": "id",
    "monitor_dir": "log_dir",
    "monitor_kwargs": "info_keywords",
    "norm_obs": "obs",
    "norm_obs_keys": "obs",
    "norm_reward": "reward",
    "clip_obs": "clip",
    "clip_reward": "clip",
}


def with_advice(
    *more: str,
) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Make a factory say what to write in place of an unknown argument. `more` are the names in its `**options`."""

    def decorate(factory: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        parameters = signature(factory).parameters.values()
        known = [*(parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD), *more]

        @functools.wraps(factory)
        def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            for name in kwargs:
                if name not in known:
                    advice = _advice(name, known)
                    if _OTHER_NAMES.get(name) not in known:
                        advice += f" If it is the env's own, write env_kwargs={{{name!r}: ...}}."
                    raise TypeError(f"{factory.__name__}() has no argument {name!r}.{advice}")
            return factory(*args, **kwargs)

        return checked

    return decorate


def check_normalize_options(settings: Mapping[str, Any]) -> None:
    """Refuse a key that `VecNormalize` does not take, before any env is built."""
    known = list(NormalizeOptions.__annotations__)
    for name in settings:
        if name not in known:
            raise TypeError(f"normalize has no setting {name!r}.{_advice(name, known)} It takes {', '.join(known)}.")


def _advice(name: str, known: list[str]) -> str:
    if (ours := _OTHER_NAMES.get(name)) in known:
        return f" envkit calls it {ours!r}, so write {ours}= in its place."
    if _OTHER_NAMES.get(name, name) in ("n", "backend", "workers", "normalize"):
        return " make_vec builds several envs."
    if name in ("ordered", "batch_size") and "n" in known:
        return " make_pool has it."
    near = get_close_matches(str(name), known, 1, cutoff=0.75)
    return f" Did you mean {near[0]!r}?" if near else ""
