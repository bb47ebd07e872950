"""`make_env`, `make_vec` and `make_pool`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

from gymnasium.envs.registration import EnvSpec

from envkit.atari import AtariConfig
from envkit.checks import signature, switch, whole_number
from envkit.make.ids import EnvIds, is_list
from envkit.make.options import ByRank, Folder, VecOptions, check_names, with_advice
from envkit.make.recipe import Env, Recipe, recipes
from envkit.make.wrapper_entries import WrapperEntry
from envkit.multi.rows import ParallelRows, declared_name, is_pettingzoo
from envkit.system.resources import usable_cpus
from envkit.vec import Pool, VecEnv, VecNormalize
from envkit.vec.choice import MAX_ENVS
from envkit.vec.gymnasium_api import RunOptions
from envkit.wrappers.first_seed import FirstSeed
from envkit.wrappers.reset_options import ResetOptions

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Envs that step in a few microseconds, and how many such steps one more worker costs the caller. The time of a vector
# step, n / workers + cost * workers, is then least at sqrt(n / cost) workers.
_LIGHT_FAMILIES = ("gymnasium.envs.classic_control", "gymnasium.envs.toy_text")
_STEPS_A_WORKER = 2


@with_advice()
def make_env(
    id: EnvIds,
    seed: int | None = None,
    rank: int = 0,
    log_dir: Folder = None,
    *,
    atari: str | AtariConfig = "deepmind",
    max_episode_steps: int | None = None,
    env_kwargs: ByRank = None,
    wrappers: Iterable[WrapperEntry] = (),
    render_mode: str | None = None,
    monitor: bool = True,
    info_keywords: Iterable[str] = (),
    reset_options: ByRank = None,
    isolate_rng: bool | None = None,
    debug: bool = False,
) -> Env:
    """Build one env.

    Args:
        id: A Gymnasium id, "module:Id-v0", an `EnvSpec`, an Atari game, or a callable that returns an env. Old Gym
            envs and ids are converted. From a list of ids, rank `r` gets `id[r % len(id)]`, and Atari games get all
            18 actions unless `full_action_space` is set.
        seed: With `rank`, seeds the first `reset()` and the action space. Each pair has a stream of its own.
        rank: The env's number in its run.
        log_dir: The folder for `<rank>.monitor.csv`. It is created if it is missing.
        atari: The protocol for Atari games. Other envs ignore it.
        max_episode_steps: Replaces the registered limit, in agent steps. None keeps it, and -1 removes it.
        env_kwargs: The env's own arguments, or a function from rank to them.
        wrappers: Applied in order, outside Monitor. Each is a callable, a name, `{"module.Class": {arguments}}` or
            `{"type": class or name, "args": {arguments}}`. Add `"ranks": [...]` to a dict to wrap only those envs.
        render_mode: Passed to the env.
        monitor: Whether to add `Monitor`.
        info_keywords: Keys of an episode's last info that Monitor adds to its report and its log.
        reset_options: The options of every `reset()` that brings none, or a function from rank to them.
        isolate_rng: Once an env has a seed, it has its own `np.random`, `random` and torch CPU generator, and the
            caller's are untouched. True isolates an unseeded env too. False shares the process's generators.
        debug: Check each layer's observations and rewards for NaN, infinities and values outside its space. The
            `EnvError` names the env, the step and the innermost bad layer. Results and snapshots stay the same.
    """
    options: Any = dict(locals())
    (recipe,) = recipes(id, seed, [whole_number("rank", rank, 0)], log_dir, options)
    env = recipe()
    if isinstance(env.unwrapped, ParallelRows):
        env.close()
        raise TypeError(
            "make_env returns a gymnasium.Env, which has one agent. Give a PettingZoo parallel env to make_vec, which "
            "has a row for each agent, or play one agent with envkit.multi.AgainstOpponents."
        )
    return FirstSeed(env if reset_options is None else ResetOptions(env, recipe.reset_options), recipe.seed)


@overload
def make_vec(
    id: EnvIds,
    n: int = 1,
    seed: int | None = None,
    log_dir: Folder = None,
    *,
    normalize: Literal[False] | None = False,
    **options: Unpack[VecOptions],
) -> VecEnv: ...
@overload
def make_vec(
    id: EnvIds,
    n: int = 1,
    seed: int | None = None,
    log_dir: Folder = None,
    *,
    normalize: Literal[True] | Mapping[str, Any],
    **options: Unpack[VecOptions],
) -> VecNormalize: ...
@overload
def make_vec(
    id: EnvIds,
    n: int = 1,
    seed: int | None = None,
    log_dir: Folder = None,
    *,
    normalize: bool,
    **options: Unpack[VecOptions],
) -> VecEnv | VecNormalize: ...
@with_advice(*VecOptions.__annotations__)
def make_vec(
    id: EnvIds, n: int = 1, seed: int | None = None, log_dir: Folder = None, *, normalize: Any = False, **options: Any
) -> VecEnv | VecNormalize:
    """Build a `gymnasium.vector.VectorEnv` whose env `i` is `make_env(id, seed, start_rank + i, log_dir, ...)`.

    The result's `env_ids` names each env's task.

    If `id` is a callable that returns a PettingZoo parallel env, the result has a row for each agent of each env: row
    `i * len(possible_agents) + a` is agent `a` of env `i`. `wrappers` then takes PettingZoo's and SuperSuit's.

    Args:
        n: How many envs.
        normalize: True, or a dict of `VecNormalize`'s arguments, wraps the result in `VecNormalize`.
        **options: Those of [`make_env`][envkit.make_env], which build each env, and those of
            [`VecEnv`][envkit.vec.VecEnv], such as `backend`, `workers`, `autoreset`, `timeout` and `on_error`.

    Keyword Args:
        start_rank (int): The first env's rank. Default: 0. Give it to play only a part of a list of tasks.
        reset_options (dict | Callable): Autoresets and restarts use them too. `envs.set_reset_options` changes them.
    """
    settings = _normalize_settings(normalize)
    env_fns = _vector_recipes(id, n, seed, log_dir, options)
    if options.get("backend", "auto") == "auto" and options.get("workers") is None and all(map(_is_light, env_fns)):
        options["workers"] = max(1, min(usable_cpus(), math.isqrt(len(env_fns) // _STEPS_A_WORKER)))
    return _start(VecEnv, env_fns, options, settings)


@with_advice(*VecOptions.__annotations__)
def make_pool(
    id: EnvIds,
    n: int,
    batch_size: int,
    seed: int | None = None,
    log_dir: Folder = None,
    *,
    ordered: bool = False,
    normalize: Literal[False] | None = False,
    **options: Unpack[VecOptions],
) -> Pool:
    """Build a pool of the same envs as `make_vec`, which step on their own while the policy works.

    Args:
        batch_size: How many envs `recv()` returns.
        ordered: False returns the envs that are ready first. True returns fixed groups in turn, so that a seeded run
            repeats exactly.
        normalize: Must be off. Use `wrappers=[envkit.wrappers.Normalize]`.
        **options: As for [`make_vec`][envkit.make_vec], like `id`, `n`, `seed` and `log_dir`.
    """
    if _normalize_settings(normalize) is not None:
        raise ValueError(
            "A pool cannot share statistics between envs, because results would then depend on timing. "
            "Give each env its own with wrappers=[envkit.wrappers.Normalize]."
        )
    env_fns = _vector_recipes(id, n, seed, log_dir, options)
    switch("copy", options.pop("copy", True))  # A pool's results are always fresh.
    return _start(Pool, env_fns, options, None, batch_size=batch_size, ordered=ordered)


def _normalize_settings(normalize: Any) -> Mapping[str, Any] | None:
    if isinstance(normalize, Mapping):
        check_names("normalize", normalize, list(signature(VecNormalize).parameters)[1:])
        return normalize
    return {} if normalize is not None and switch("normalize, if it is not a dict,", normalize) else None


def _vector_recipes(id: EnvIds, n: int, seed: int | None, log_dir: Folder, options: Any) -> list[Recipe]:
    start_rank = options.get("start_rank")
    first = 0 if start_rank is None else whole_number("start_rank", start_rank, 0)
    ranks = range(first, first + whole_number("n", n, 1, MAX_ENVS))
    if is_list(id) and start_rank is None and n < (count := len(id)):  # type: ignore[arg-type]
        raise ValueError(
            f"id has {count} tasks but n={n}, so some would never be played. Give n={count} or more, or give "
            "start_rank if other processes play the rest."
        )
    return recipes(id, seed, ranks, log_dir, options, in_vector=True)


def _start(kind: Callable[..., Any], env_fns: list[Recipe], options: Any, normalize: Any, **more: Any) -> Any:
    """Build the vector env or the pool. An option that is None is left to its default."""
    names = (*RunOptions.__annotations__, "backend", "workers", "copy")
    more |= {name: options[name] for name in names if options.get(name) is not None}
    if options.get("reset_options") is not None:
        more["reset_options"] = [dict(recipe.reset_options or {}) for recipe in env_fns].__getitem__
    try:
        envs = kind(env_fns, seed=[recipe.seed for recipe in env_fns], **more)
    except Exception as error:
        _name_tasks(error, env_fns)
        raise
    try:
        if (seed := env_fns[0].action_seed) is not None:
            envs.single_action_space.seed(seed)
            envs.action_space.seed(seed)
        envs.env_ids = tuple(id for id in _env_ids(envs, env_fns) for _ in range(envs.num_envs // len(env_fns)))
        return envs if normalize is None else VecNormalize(envs, **normalize)
    except BaseException:
        envs.close()
        raise


def _name_tasks(error: Exception, env_fns: list[Recipe]) -> None:
    """Add their ids to a message that knows envs only by their indices."""
    if env_fns[0].one_of_several and error.args and isinstance(error.args[0], str):
        message, *traceback = re.split(r"(?=\n+Traceback)", error.args[0], maxsplit=1)
        indices = sorted({int(index) for index in re.findall(r"\b[Ee]nv (\d+)", message)})
        names = "".join(f" Env {index} is {env_fns[index].name!r}." for index in indices if index < len(env_fns))
        error.args = (message + names + "".join(traceback), *error.args[1:])


def _env_ids(envs: VecEnv | Pool, env_fns: list[Recipe]) -> tuple[str, ...]:
    """Each id as it was given. A callable's env goes by its registered id, as in its log, if it has one."""
    ask = any(callable(recipe.source) for recipe in env_fns) and not (envs.agents and env_fns[0].one_of_several)
    registered = envs.apply(_registered_id) if ask else [None] * len(env_fns)
    pairs = zip(env_fns, registered, strict=True)
    return tuple(id if id and callable(recipe.source) else recipe.name for recipe, id in pairs)


def _registered_id(env: Env) -> str | None:
    return declared_name(env) if is_pettingzoo(env) else getattr(getattr(env.unwrapped, "spec", None), "id", None)


def _is_light(recipe: Recipe) -> bool:
    """Judged by family, because timing a spare env would run the user's code and its side effects."""
    entry_point = str(recipe.source.entry_point) if isinstance(recipe.source, EnvSpec) else ""
    # Acrobot's step is a Runge-Kutta integration, and takes five of CartPole's.
    return entry_point.startswith(_LIGHT_FAMILIES) and "acrobot" not in entry_point and recipe.render_mode is None
