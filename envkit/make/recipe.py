"""Everything that one env is built from, checked in the caller and small enough to send to a worker."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from importlib import import_module
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from envkit import atari as games
from envkit import wrappers as ours
from envkit.checks import whole_number
from envkit.logs.relay import RelayWriter
from envkit.make.ids import EnvId, Source, require_family, resolve
from envkit.wrappers.time_limit import replace_time_limit

Env = gymnasium.Env[Any, Any]
EnvKwargs = Mapping[str, Any] | Callable[[int], Mapping[str, Any]] | None
WrapperEntry = Callable[[Any], Any] | Mapping[str, Any]
Folder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Recipe:
    """Call it to build the env. The first reset's seed is left to whoever holds the env."""

    source: Source
    atari: str | games.AtariConfig
    max_episode_steps: int | None
    wrappers: tuple[Callable[[Any], Any], ...]
    render_mode: str | None
    monitor: bool
    kwargs: Mapping[str, Any] | None = None
    log_path: str | None = None
    reset_seed: int | None = None
    action_seed: int | None = None
    relay_index: int | None = None
    copies: bool = False

    def slot(self) -> Recipe:
        """This recipe for an env in a group. It builds from copies of its arguments, as it would in a worker."""
        return replace(self, copies=True)

    def __call__(self) -> Env:
        if self.copies:
            source = _copied(self.source) if callable(self.source) else self.source
            kwargs = {key: _copied(value) for key, value in (self.kwargs or {}).items()}
            return replace(self, source=source, kwargs=kwargs, wrappers=_copied(self.wrappers), copies=False)()
        monitor = self._monitor if self.monitor else None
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
            env = env if monitor is None else monitor(env)
        for wrapper in self.wrappers:
            env = _an_env(wrapper(env), wrapper)
        if self.action_seed is not None:
            env.action_space.seed(self.action_seed)
        return env

    def relayed(self, index: int) -> Recipe:
        """This recipe for another machine, from which env `index` sends its episodes home instead of writing them."""
        return replace(self, log_path=None, relay_index=index)

    def _monitor(self, env: Env) -> Env:
        monitor = ours.Monitor(env, self.log_path)
        if self.relay_index is not None:
            monitor._writer = RelayWriter(self.relay_index, getattr(env.unwrapped.spec, "id", None))
        return monitor

    def _plain(self, source: EnvSpec | Callable[..., Env]) -> Env:
        kwargs = dict(self.kwargs or {})
        if self.render_mode is not None:
            kwargs["render_mode"] = self.render_mode
        if not isinstance(source, EnvSpec):
            return replace_time_limit(_an_env(source(**kwargs), source), self.max_episode_steps)
        require_family(source)
        if source.additional_wrappers:  # Gymnasium would put the limit beneath them, where it is not in agent steps.
            return replace_time_limit(gymnasium.make(source, **kwargs), self.max_episode_steps)
        if self.max_episode_steps is not None:
            kwargs["max_episode_steps"] = self.max_episode_steps
        if str(source.entry_point).startswith("gymnasium.envs."):  # Its own envs pass, and the layer costs time.
            kwargs.setdefault("disable_env_checker", True)
        return gymnasium.make(source, **kwargs)


def recipes(
    id: EnvId,
    seed: int | None,
    ranks: Iterable[int],
    log_dir: Folder,
    *,
    atari: str | games.AtariConfig = "deepmind",
    max_episode_steps: int | None = None,
    env_kwargs: EnvKwargs = None,
    wrappers: Iterable[WrapperEntry] = (),
    render_mode: str | None = None,
    monitor: bool = True,
) -> list[Recipe]:
    """One recipe for each rank. Raises for a bad argument before anything is built or created."""
    if seed is not None:
        seed = whole_number("seed", seed, 0)
    if max_episode_steps is not None and not (
        max_episode_steps := whole_number("max_episode_steps", max_episode_steps, -1)
    ):
        raise ValueError("max_episode_steps must be at least 1, or -1 for no limit, but max_episode_steps=0 was given.")
    if log_dir is not None and not monitor:
        raise ValueError("log_dir needs monitor=True: it is Monitor that writes the logs.")
    if callable(wrappers) or isinstance(wrappers, str | Mapping):
        raise TypeError(f"wrappers must be a list. For one wrapper, write wrappers=[{wrappers!r}].")
    games.config.as_config(atari)
    base = Recipe(resolve(id), atari, max_episode_steps, tuple(map(_wrapper, wrappers)), render_mode, monitor)
    found = []
    for rank in ranks:
        kwargs = env_kwargs(rank) if callable(env_kwargs) else env_kwargs
        if kwargs is not None and not isinstance(kwargs, Mapping):
            raise TypeError(f"env_kwargs must be a dict or a function from rank to dict, but it gave {kwargs!r:.80}.")
        path = None if log_dir is None else os.path.join(os.path.abspath(log_dir), f"{rank}.monitor.csv")
        reset_seed, action_seed = seeds_for(seed, rank)
        found.append(replace(base, kwargs=kwargs, log_path=path, reset_seed=reset_seed, action_seed=action_seed))
    if log_dir is not None:
        try:
            os.makedirs(log_dir, exist_ok=True)
        except OSError as error:
            raise OSError(
                error.errno, f"log_dir must be a folder that can be written ({error.strerror})", os.fspath(log_dir)
            ) from None
    return found


def seeds_for(seed: int | None, rank: int) -> tuple[int | None, int | None]:
    """The seeds of the first reset and of the action space. They have 32 bits, the most that some envs take."""
    if seed is None:
        return None, None
    reset_seed, action_seed = np.random.SeedSequence(seed, spawn_key=(rank,)).generate_state(2).tolist()
    return reset_seed, action_seed


def _wrapper(entry: WrapperEntry) -> Callable[[Any], Any]:
    if callable(entry):
        return entry
    config = {"type": entry} if isinstance(entry, str) else entry
    if not isinstance(config, Mapping) or "type" not in config or not set(config) <= {"type", "args"}:
        raise TypeError(
            f"Each wrapper must be a callable or {{'type': class or name, 'args': {{...}}}}, not {entry!r}."
        )
    kind, arguments = config["type"], config.get("args") or {}
    if isinstance(kind, str):
        kind = _named_wrapper(kind)
    if not callable(kind) or not isinstance(arguments, Mapping):
        raise TypeError(f"A wrapper's 'type' must be a class or a name, and its 'args' a dict, but it is {entry!r}.")
    return functools.partial(kind, **arguments)


def _named_wrapper(name: str) -> Any:
    """One of envkit's wrappers, else one of Gymnasium's, or "module:Class" or "module.Class"."""
    module, _, attribute = name.replace(":", ".").rpartition(".")
    homes = [import_module(module)] if module else [ours, gymnasium.wrappers]
    known = {key: home for home in reversed(homes) for key in dir(home) if module or key[0].isupper()}
    if attribute not in known:
        near = ", ".join(map(repr, get_close_matches(attribute, known)))
        advice = f"Did you mean {near}?" if near else "Name one of envkit's or Gymnasium's, or 'module:Class'."
        raise ValueError(f"There is no wrapper {name!r}. {advice}")
    return getattr(known[attribute], attribute)


def _copied(value: Any) -> Any:
    try:
        return copy.deepcopy(value)
    except Exception:  # It cannot go to a worker either, so it is only ever used in the caller.
        return value


def _an_env(value: Any, maker: Any) -> Env:
    if not isinstance(value, gymnasium.Env):
        raise TypeError(f"{maker!r} must return a gymnasium.Env, but it returned {value!r:.80}.")
    return value
