"""The types of the factories' arguments, and advice on arguments that they do not have."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, TypedDict, TypeVar, cast

from envkit.atari import AtariConfig
from envkit.checks import signature
from envkit.make.wrapper_entries import WrapperEntry
from envkit.vec.gymnasium_api import RunOptions

Folder = str | os.PathLike[str] | None
ByRank = Mapping[str, Any] | Callable[[int], Mapping[str, Any] | None] | None
_Factory = TypeVar("_Factory", bound=Callable[..., Any])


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


class VecOptions(EnvOptions, RunOptions, total=False):
    """The keyword arguments that `make_vec` and `make_pool` share."""

    start_rank: int | None
    backend: str
    workers: int | None
    copy: bool


# What other libraries call the factories' arguments.
_OTHER_NAMES = {
    **dict.fromkeys(("num_envs", "n_envs", "num_env", "nenvs"), "n"),
    **dict.fromkeys(("vectorization_mode", "vec_env_cls", "asynchronous"), "backend"),
    **dict.fromkeys(("wrapper_class", "wrapper_kwargs", "env_wrapper"), "wrappers"),
    **dict.fromkeys(("num_workers", "num_threads"), "workers"),
    **dict.fromkeys(("start_index", "rank"), "start_rank"),
    **dict.fromkeys(("norm_obs", "norm_obs_keys"), "obs"),
    **dict.fromkeys(("clip_obs", "clip_reward"), "clip"),
    **{"env_id": "id", "monitor_dir": "log_dir", "monitor_kwargs": "info_keywords", "norm_reward": "reward"},
}


def with_advice(*more: str) -> Callable[[_Factory], _Factory]:
    """Make a factory say what to write in place of an unknown argument. `more` are the names in its `**options`."""

    def decorate(factory: _Factory) -> _Factory:
        known = {*signature(factory).parameters, *more} - {"options"}

        @functools.wraps(factory)
        def checked(*args: Any, **kwargs: Any) -> Any:
            check_names(f"{factory.__name__}()", kwargs, known)
            return factory(*args, **kwargs)

        return cast(_Factory, checked)

    return decorate


def check_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse a name that is not `known`, and say what to write in its place."""
    for name in (name for name in given if name not in known):
        if (ours := _OTHER_NAMES.get(name, name)) in known:
            raise TypeError(f"{owner} has no argument {name!r}. envkit calls it {ours!r}, so write {ours}=.")
        advice = "".join(f" Did you mean {near!r}?" for near in get_close_matches(str(name), known, 1, cutoff=0.75))
        if ours in ("n", "backend", "workers", "normalize", "ordered", "batch_size"):
            advice = " make_vec builds several envs, and make_pool a pool of them."
        elif "env_kwargs" in known:
            advice += f" If it is the env's own, write env_kwargs={{{name!r}: ...}}."
        raise TypeError(f"{owner} has no argument {name!r}.{advice or ' It takes ' + ', '.join(known) + '.'}")
