"""Everything that one env is built from, checked in the caller and small enough to send to a worker."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envkit import atari as games
from envkit.checks import switch, whole_number
from envkit.introspection.layers import layers
from envkit.logs.writer import LogWriter, checked_keywords
from envkit.make import old_gym
from envkit.make.debug import LayerChecker
from envkit.make.ids import EnvIds, Source, is_list, require_family, tasks
from envkit.make.options import EnvOptions, Folder
from envkit.make.wrapper_entries import parse_wrappers, warn_of_second_monitor
from envkit.multi.rows import ParallelRows, as_env, declared_name, is_pettingzoo, possible_agents
from envkit.seeding.search import own_generators
from envkit.vec.engine.backend import EnvFactory
from envkit.vec.isolation import Isolation, checked_mode, is_quiet
from envkit.vec.serialization import IMMUTABLE, copy_argument
from envkit.wrappers.monitor import Monitor, OuterEnds
from envkit.wrappers.time_limit import replace_time_limit

Env = gymnasium.Env[Any, Any]
_BUILTIN_MODULES = ("gymnasium.", "ale_py.", "envkit.wrappers.")


@dataclass(frozen=True)
class Recipe(EnvFactory):
    """Call it to build the env. Whoever holds the env gives its first reset `isolation.seed` and `reset_options`.

    Attributes:
        name: The id as it was given, or the callable's name.
        task: The place of its id in the list of ids.
        one_of_several: Whether the ids were a list.
    """

    source: Source
    name: str
    rank: int
    task: int
    one_of_several: bool
    kwargs: Mapping[str, Any]
    atari: str | games.AtariConfig
    max_episode_steps: int | None
    render_mode: str | None
    monitor: bool
    log_path: str | None
    info_keywords: tuple[str, ...]
    wrappers: tuple[Callable[[Any], Any], ...]
    reset_options: Mapping[str, Any] | None
    action_seed: int | None
    isolation: Isolation
    debug: bool

    def __call__(self) -> Env:
        ours = self._with_copied_arguments() if self.isolation.in_vector else self
        sources = ours._sources()
        if self.isolation.mode is not None or self.kwargs or not self.is_builtin():
            return self.isolation.build(ours._build, sources, self._sources())
        env = ours._build()  # A stock constructor draws only if it is told to, so a quiet env is spared the streams.
        return env if is_quiet(env) else self.isolation.build(lambda: env, sources, sources)

    def _with_copied_arguments(self) -> "Recipe":
        """An env in the caller is built from copies, as it would be in a worker."""
        source = copy_argument(self.source) if callable(self.source) else self.source
        kwargs = {key: copy_argument(value) for key, value in self.kwargs.items()}
        return replace(self, source=source, kwargs=kwargs, wrappers=copy_argument(self.wrappers))

    def _sources(self) -> tuple[Any, ...]:
        """All that the env is made of. Its module is imported here, so that the import draws none of its numbers."""
        if not isinstance(self.source, EnvSpec):
            return self.source, dict(self.kwargs), self.wrappers
        require_family(self.source)
        return old_gym.loaded(self.source.entry_point), dict(self.kwargs), self.wrappers, self.source.kwargs

    def _build(self) -> Env:
        monitor = (lambda env: Monitor(env, self.log_path, self.info_keywords)) if self.monitor else None
        if isinstance(self.source, games.Game):
            env = games.build(
                self.source,
                self.atari,
                env_kwargs=self.kwargs,
                render_mode=self.render_mode,
                max_episode_steps=self.max_episode_steps,
                monitor=monitor,
            )
        else:
            env = self._plain(self.source)
            if not isinstance(env, gymnasium.Env):
                return self._in_rows(env)
            _skip_failing_checker(env)
            env = env if monitor is None else monitor(env)
        for wrapper in self.wrappers:
            if not isinstance(env := wrapper(env), gymnasium.Env):
                raise TypeError(f"{wrapper!r} must return a gymnasium.Env, but it returned {env!r:.80}.")
        if self.monitor and self.wrappers:
            env = OuterEnds(env)
        if self.action_seed is not None:
            env.action_space.seed(self.action_seed)
        if self.debug:
            LayerChecker(env, f"{self.name} (rank {self.rank})")
        return env

    def _in_rows(self, env: Any) -> ParallelRows:
        """The same steps for a PettingZoo parallel env."""
        from envkit.multi import wrappers as ours  # It imports PettingZoo.

        ours.add_shortcuts(env)
        env, reports = ours.limit_time(env, self.max_episode_steps), None
        if self.monitor:
            env_id = self.name if self.one_of_several else declared_name(env)
            env = ours.ParallelMonitor(env, functools.partial(LogWriter, self.log_path, env_id), self.info_keywords)
            reports = env._finish
        for wrapper in self.wrappers:
            env = ours.wrapped(env, wrapper)
        if self.action_seed is not None:
            for row, agent in reversed(list(enumerate(possible_agents(env)))):  # Agents may share one space.
                env.action_space(agent).seed(self.action_seed + row)
        if self.debug:
            LayerChecker(env, f"{self.name} (rank {self.rank})")
        return ParallelRows(env, reports)

    def is_builtin(self) -> bool:
        source = self.source
        if isinstance(source, EnvSpec):
            entry_points = [source.entry_point, *(wrapper.entry_point for wrapper in source.additional_wrappers)]
            known = all(isinstance(each, str) and each.startswith(_BUILTIN_MODULES) for each in entry_points)
            return known and _is_builtin((*source.kwargs.values(), *self.kwargs.values(), *self.wrappers))
        return isinstance(source, games.Game) and _is_builtin((*self.kwargs.values(), *self.wrappers))

    def _converts_itself(self) -> bool:
        """With no Monitor in between, the first wrapper may be the user's own cure for a half-ported env."""
        is_ported = isinstance(self.source, type) and issubclass(self.source, gymnasium.Env)
        return is_ported and bool(self.wrappers) and not self.monitor

    def _plain(self, source: EnvSpec | Callable[..., Any]) -> Any:
        kwargs = dict(self.kwargs)
        if self.render_mode is not None:
            kwargs["render_mode"] = self.render_mode
        if not isinstance(source, EnvSpec):
            env = source(**kwargs) if self._converts_itself() else old_gym.build(source, **kwargs)
            if is_pettingzoo(env) and not isinstance(env, gymnasium.Env):
                return env
            env = as_env(env, source)
            if self.one_of_several and env.unwrapped.spec is None:
                env.unwrapped.spec = EnvSpec(self.name)  # Logs of different tasks are told apart by this id.
            return replace_time_limit(env, self.max_episode_steps)
        source = old_gym.converting(source)
        if source.additional_wrappers:  # Gymnasium would put the limit beneath them, where it is not in agent steps.
            return replace_time_limit(gymnasium.make(source, **kwargs), self.max_episode_steps)
        if self.max_episode_steps is not None:
            kwargs["max_episode_steps"] = self.max_episode_steps
        if str(source.entry_point).startswith("gymnasium.envs."):  # Its own envs pass, and the layer costs time.
            kwargs.setdefault("disable_env_checker", True)
        return gymnasium.make(source, **kwargs)


def recipes(
    id: EnvIds, seed: int | None, ranks: Sequence[int], log_dir: Folder, options: EnvOptions, in_vector: bool = False
) -> list[Recipe]:
    """One recipe for each rank. Raises for a bad argument before anything is built or created."""
    if seed is not None:
        seed = whole_number("seed", seed, 0)
    limit = options.get("max_episode_steps")
    if limit is not None and not (limit := whole_number("max_episode_steps", limit, -1)):
        raise ValueError("max_episode_steps must be at least 1, or -1 for no limit, but max_episode_steps=0 was given.")
    monitor, debug = switch("monitor", options.get("monitor", True)), switch("debug", options.get("debug", False))
    mode = checked_mode(options.get("isolate_rng"), threads=options.get("backend") == "thread")
    keywords = checked_keywords(options.get("info_keywords") or ())
    if not monitor and (log_dir is not None or keywords):
        needy = "info_keywords" if log_dir is None else "log_dir"
        raise ValueError(f"{needy} needs monitor=True: it is Monitor that reports episodes and writes the logs.")
    atari = options.get("atari", "deepmind")
    config = games.config.as_config(atari)
    if is_list(id) and config.full_action_space is None:
        atari = replace(config, full_action_space=True)
    chosen, wrappings = tasks(id), parse_wrappers(options.get("wrappers", ()))
    if monitor:
        warn_of_second_monitor(wrappings)
    kwargs, reset_options = (_by_rank(name, options.get(name), ranks) for name in ("env_kwargs", "reset_options"))
    if in_vector:  # Only a function of the rank can give each env a generator of its own.
        own = own_generators(kwargs if callable(options.get("env_kwargs")) else [None] * len(ranks))
    else:
        own = own_generators([(id, kwargs, wrappings)]) * len(ranks)
    folder = None if log_dir is None else _made_folder(log_dir)
    found = []
    for place, rank in enumerate(ranks):
        reset_seed, action_seed = seeds_for(seed, rank)
        recipe = Recipe(
            *chosen[rank % len(chosen)],
            rank=rank,
            task=rank % len(chosen),
            one_of_several=is_list(id),
            kwargs=kwargs[place] or {},
            atari=atari,
            max_episode_steps=limit,
            render_mode=options.get("render_mode"),
            monitor=monitor,
            log_path=folder and os.path.join(folder, f"{rank}.monitor.csv"),
            info_keywords=keywords,
            wrappers=tuple(wrap for wrap, only in wrappings if only is None or rank in only),
            reset_options=reset_options[place],
            action_seed=action_seed,
            isolation=Isolation(mode, reset_seed, rank, own[place], in_vector, from_factory=True),
            debug=debug,
        )
        found.append(recipe)
    return found


def seeds_for(seed: int | None, rank: int) -> tuple[int | None, int | None]:
    """The seeds of the first reset and of the action space. They have 32 bits, the most that some envs take."""
    if seed is None:
        return None, None
    reset_seed, action_seed = np.random.SeedSequence(seed, spawn_key=(rank,)).generate_state(2).tolist()
    return reset_seed, action_seed


def _by_rank(name: str, given: Any, ranks: Sequence[int]) -> list[Mapping[str, Any] | None]:
    values = [given(rank) if callable(given) else given for rank in ranks]
    for value in values:
        if not isinstance(value, Mapping | None):
            raise TypeError(f"{name} must be a dict or a function from rank to dict, but it gave {value!r:.80}.")
    return values


def _made_folder(log_dir: str | os.PathLike[str]) -> str:
    folder = os.path.abspath(os.path.expanduser(log_dir))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        reason = f"log_dir must be a folder that can be written ({error.strerror})"
        raise OSError(error.errno, reason, os.fspath(log_dir)) from None
    return folder


def _is_builtin(value: Any) -> bool:
    """Whether a value cannot change, and holds no code but that of Gymnasium and envkit."""
    if isinstance(value, functools.partial):
        return _is_builtin((value.func, *value.args, *value.keywords.values()))
    if type(value) is tuple:
        return all(map(_is_builtin, value))
    return type(value) in IMMUTABLE or (isinstance(value, type) and value.__module__.startswith(_BUILTIN_MODULES))


def _skip_failing_checker(env: Env) -> None:
    """On Python 3.14, Gymnasium's checker raises if an annotation of `reset` is imported only for type checkers."""
    for layer in layers(env):
        if isinstance(layer, gymnasium.wrappers.PassiveEnvChecker):
            try:
                inspect.signature(layer.env.reset)
            except NameError:
                layer.checked_reset = layer.checked_step = layer.checked_data_reuse = True
