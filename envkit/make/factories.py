"""`make_env`, `make_vec` and `make_pool`."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from envkit.atari import AtariConfig
from envkit.checks import one_of, whole_number
from envkit.make.ids import EnvId
from envkit.make.recipe import Env, EnvKwargs, Folder, Recipe, WrapperEntry, recipes
from envkit.system.resources import usable_cpus
from envkit.vec import Pool, VecEnv, VecNormalize
from envkit.vec.backends import BACKENDS, MAX_ENVS
from envkit.wrappers.first_seed import FirstSeed

# Envs that step in a few microseconds, and how many such steps one more worker costs the caller. The time of a vector
# step, n / workers + cost * workers, is then least at sqrt(n / cost) workers.
_LIGHT_FAMILIES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_STEPS_A_MESSAGE = 8


def make_env(
    id: EnvId,
    seed: int | None = None,
    rank: int = 0,
    log_dir: Folder = None,
    *,
    atari: str | AtariConfig = "deepmind",
    max_episode_steps: int | None = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Iterable[WrapperEntry] = (),
    render_mode: str | None = None,
    monitor: bool = True,
) -> Env:
    """Build one env.

    Args:
        id: A Gymnasium id, "module:Id-v0", an `EnvSpec`, a callable that returns an env, or an Atari game.
        seed: With `rank`, seeds the first `reset()` and the action space. Each pair has a stream of its own.
        rank: The env's number in its run.
        log_dir: The folder for `<rank>.monitor.csv`. It is created if it is missing.
        atari: The protocol for Atari games. Other envs ignore it.
        max_episode_steps: Replaces the registered limit, in agent steps. None keeps it, and -1 removes it.
        env_kwargs: The env's own arguments, or a function from rank to them.
        wrappers: Applied in order, outside Monitor. Each is a callable or `{"type": class or name, "args": {...}}`.
        render_mode: Passed to the env.
        monitor: Whether to add `Monitor`.
    """
    (recipe,) = recipes(
        id,
        seed,
        [whole_number("rank", rank, 0)],
        log_dir,
        atari=atari,
        max_episode_steps=max_episode_steps,
        env_kwargs=env_kwargs,
        wrappers=wrappers,
        render_mode=render_mode,
        monitor=monitor,
    )
    return FirstSeed(recipe(), recipe.reset_seed)


def make_vec(
    id: EnvId,
    n: int = 1,
    seed: int | None = None,
    log_dir: Folder = None,
    *,
    backend: str = "auto",
    workers: int | None = None,
    autoreset: str | AutoresetMode = "same_step",
    start_rank: int = 0,
    normalize: bool = False,
    copy: bool = True,
    timeout: float | None = None,
    on_error: str = "raise",
    ray_options: Mapping[str, Any] | None = None,
    **make_env_options: Any,
) -> Any:
    """Build a `gymnasium.vector.VectorEnv` whose slot `i` is `make_env(id, seed, start_rank + i, log_dir, ...)`.

    Args:
        id: As for `make_env`. So are `seed`, `log_dir` and `make_env_options`.
        n: How many envs.
        backend: "dummy" (all in the caller), "subproc" (none in the caller), "ray", or "auto" for the fastest.
        workers: How many processes step envs. Default: the CPUs that this process may use, at most `n`.
        autoreset: "same_step", "next_step", "disabled", or Gymnasium's enum.
        start_rank: The first env's rank.
        normalize: Wrap the result in `VecNormalize`.
        copy: Return fresh observations. Otherwise they are views that hold until the next call.
        timeout: Seconds allowed for one step or reset of one env.
        on_error: "raise", or "restart" to rebuild envs that fail and go on.
        ray_options: With backend="ray", each actor's resources and placement, and `start_timeout`.
    """
    slots = _slots("make_vec", id, n, seed, log_dir, backend, start_rank, make_env_options)
    if backend == "auto" and workers is None and _is_light(slots[0]):
        workers = max(1, min(usable_cpus(), math.isqrt(len(slots) // _STEPS_A_MESSAGE)))
    envs = VecEnv(
        slots,
        workers,
        backend=backend,
        ray_options=ray_options,
        autoreset=autoreset,
        copy=copy,
        timeout=timeout,
        on_error=on_error,
        seed=[slot.reset_seed for slot in slots],
    )
    _seed_actions(envs, slots[0])
    if not normalize:
        return envs
    try:
        return VecNormalize(envs)
    except BaseException:
        envs.close()
        raise


def make_pool(
    id: EnvId, n: int, batch_size: int, seed: int | None = None, log_dir: Folder = None, **options: Any
) -> Pool:
    """Build a first-ready pool of the same envs as `make_vec`, whose `recv()` returns `batch_size` of them.

    `options` are those of `make_vec`, except `normalize`.
    """
    if options.pop("normalize", False):
        raise ValueError(
            "A pool cannot share statistics between envs, because results would then depend on timing. "
            "Give each env its own with wrappers=[envkit.wrappers.Normalize]."
        )
    whole_number("batch_size", batch_size, 1, whole_number("n", n, 1, MAX_ENVS))
    backend, start_rank = options.pop("backend", "auto"), options.pop("start_rank", 0)
    names = ("workers", "autoreset", "copy", "timeout", "on_error", "ray_options")
    own = {name: options.pop(name) for name in names if name in options}
    slots = _slots("make_pool", id, n, seed, log_dir, backend, start_rank, options)
    pool = Pool(slots, batch_size, backend=backend, seed=[slot.reset_seed for slot in slots], **own)
    _seed_actions(pool, slots[0])
    return pool


def _slots(
    factory: str, id: EnvId, n: int, seed: int | None, log_dir: Folder, backend: str, start_rank: int, options: Any
) -> list[Recipe]:
    known = [name for name, given in inspect.signature(make_env).parameters.items() if given.kind is given.KEYWORD_ONLY]
    for name in options:
        if name not in known:
            raise TypeError(
                f"{factory}() has no argument {name!r}. If it is the env's own, write env_kwargs={{{name!r}: ...}}."
            )
    one_of("backend", backend, BACKENDS)
    first = whole_number("start_rank", start_rank, 0)
    ranks = range(first, first + whole_number("n", n, 1, MAX_ENVS))
    return [recipe.slot() for recipe in recipes(id, seed, ranks, log_dir, **options)]


def _is_light(recipe: Recipe) -> bool:
    """Judged by family, because timing a spare env would run the user's code and its side effects."""
    entry_point = recipe.source.entry_point if isinstance(recipe.source, EnvSpec) else None
    return isinstance(entry_point, str) and entry_point.startswith(_LIGHT_FAMILIES) and recipe.render_mode is None


def _seed_actions(envs: VecEnv | Pool, first: Recipe) -> None:
    """Seed here too, since envs of one process may share a space, which then has the last one's seed."""
    if first.action_seed is not None:
        envs.single_action_space.seed(first.action_seed)
        envs.action_space.seed(first.action_seed)
