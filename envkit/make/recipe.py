"""Everything that one env is built from, checked in the caller and small enough to send to a worker."""

import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import PassiveEnvChecker, RecordEpisodeStatistics

from envkit import atari as games
from envkit.checks import switch, whole_number
from envkit.introspection.layers import layers, skip_passive_checker
from envkit.logs.writer import LogWriter, checked_keywords
from envkit.make import old_gym
from envkit.make.debug import LayerChecker
from envkit.make.ids import EnvIds, Task, require_family, tasks
from envkit.make.options import EnvOptions, Folder
from envkit.make.wrapper_entries import Wrapping, parse_wrappers
from envkit.multi.rows import ParallelRows, as_env, declared_name, is_pettingzoo, possible_agents
from envkit.seeding.search import own_generators
from envkit.vec.engine.backend import EnvFactory
from envkit.vec.isolation import Isolation, checked_mode, is_quiet
from envkit.vec.serialization import IMMUTABLE, copy_argument
from envkit.wrappers.monitor import Monitor, OuterEnds
from envkit.wrappers.time_limit import limit, replace_time_limit

Env = gymnasium.Env[Any, Any]
_BUILTIN_MODULES = ("gymnasium.", "ale_py.", "envkit.wrappers.")


class Recipe(EnvFactory):
    """Call it to build the env. Whoever holds the env gives its first reset `seed` and `reset_options`."""

    isolation: Isolation  # It depends on the other recipes of the run.

    def __init__(
        self, task: Task, rank: int, seed: int | None, folder: str | None, wrappers: list[Wrapping], options: EnvOptions
    ) -> None:
        self.source, self.name, self.task, self.one_of_several = task
        self.rank = rank
        self.seed, self.action_seed = seeds_for(seed, rank)
        self.kwargs = _of_rank("env_kwargs", options, rank) or {}
        self.reset_options = _of_rank("reset_options", options, rank)
        self.wrappers = tuple(wrap for wrap, only in wrappers if only is None or rank in only)
        self.render_mode = options.get("render_mode")
        self.debug = switch("debug", options.get("debug", False))
        steps = options.get("max_episode_steps")
        self.max_episode_steps = None if steps is None else limit("max_episode_steps", steps)
        self.atari = options.get("atari", "deepmind")
        if (config := games.config.as_config(self.atari)).full_action_space is None and self.one_of_several:
            self.atari = replace(config, full_action_space=True)
        self.monitor = switch("monitor", options.get("monitor", True))
        self.info_keywords = tuple(options["info_keywords"])
        self.log_path = folder and os.path.join(folder, f"{rank}.monitor.csv")
        if not self.monitor and (self.log_path or self.info_keywords):
            needy = "log_dir" if self.log_path else "info_keywords"
            raise ValueError(f"{needy} needs monitor=True: it is Monitor that reports episodes and writes the logs.")

    def __call__(self) -> Env:
        ours = self._with_copied_arguments() if self.isolation.in_vector else self
        sources = ours._sources()
        if self.isolation.mode is not None or self.kwargs or not self.is_builtin():
            return self.isolation.build(ours._build, sources, self._sources())
        env = ours._build()  # A stock constructor draws only if it is told to, so a quiet env is spared the streams.
        return env if is_quiet(env) else self.isolation.build(lambda: env, sources, sources)

    def _with_copied_arguments(self) -> "Recipe":
        """An env in the caller is built from copies, as it would be in a worker."""
        ours = copy.copy(self)
        ours.source = copy_argument(self.source) if callable(self.source) else self.source
        ours.kwargs = {key: copy_argument(value) for key, value in self.kwargs.items()}
        ours.wrappers = copy_argument(self.wrappers)
        return ours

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
            if self.monitor and isinstance(env, RecordEpisodeStatistics) and env._stats_key == "episode":
                warnings.warn(  # It would fail a bare assertion.
                    "RecordEpisodeStatistics will fail when an episode ends, because Monitor already writes "
                    "info['episode']. Leave it out of wrappers, or pass monitor=False.",
                    stacklevel=1,
                )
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

    def _plain(self, source: EnvSpec | Callable[..., Any]) -> Any:
        kwargs = dict(self.kwargs)
        if self.render_mode is not None:
            kwargs["render_mode"] = self.render_mode
        if not isinstance(source, EnvSpec):
            env = old_gym.build(source, **kwargs)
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
    mode = checked_mode(options.get("isolate_rng"), threads=options.get("backend") == "thread")
    options = {**options, "info_keywords": checked_keywords(options.get("info_keywords") or ())}
    found, wrappers = tasks(id), parse_wrappers(options.get("wrappers", ()))
    folder = None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir))
    made = [Recipe(found[rank % len(found)], rank, seed, folder, wrappers, options) for rank in ranks]
    if in_vector:  # Only a function of the rank can give each env a generator of its own.
        roots: list[Any] = [recipe.kwargs if callable(options.get("env_kwargs")) else None for recipe in made]
    else:
        roots = [(id, recipe.kwargs, recipe.wrappers) for recipe in made]
    for recipe, own in zip(made, own_generators(roots), strict=True):
        recipe.isolation = Isolation(mode, recipe.seed, recipe.rank, own, in_vector, from_factory=True)
    return made


def seeds_for(seed: int | None, rank: int) -> tuple[int | None, int | None]:
    """The seeds of the first reset and of the action space. They have 32 bits, the most that some envs take."""
    if seed is None:
        return None, None
    return tuple(np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=(rank,)).generate_state(2).tolist())


def _of_rank(name: str, options: Any, rank: int) -> Mapping[str, Any] | None:
    value = given(rank) if callable(given := options.get(name)) else given
    if not isinstance(value, Mapping | None):
        raise TypeError(f"{name} must be a dict or a function from rank to dict, but it gave {value!r:.80}.")
    return value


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
        if isinstance(layer, PassiveEnvChecker):
            try:
                inspect.signature(layer.env.reset)
            except NameError:
                skip_passive_checker(layer)
