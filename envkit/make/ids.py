"""From whatever names an env to something that any process can build it from."""

import difflib
import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from envkit import atari
from envkit.extras import require
from envkit.make import old_gym
from envkit.multi.rows import is_pettingzoo
from envkit.vec.registry import portable_spec

# A callable may also return an old Gym env or a PettingZoo env, which are not of Gymnasium's type.
EnvId = str | EnvSpec | Callable[..., object]
EnvIds = EnvId | Sequence[EnvId]
Source = atari.Game | EnvSpec | Callable[..., Any]

# The library that a family of envs needs, and the extra that brings it.
_FAMILIES = {
    "gymnasium.envs.mujoco": ("mujoco", "mujoco"),
    "gymnasium.envs.box2d": ("Box2D", "box2d"),
    "minatar": ("minatar", "minatar"),
}


class UnknownEnv(gymnasium.error.NameNotFound, ValueError):
    """No env has this id."""


class Task(NamedTuple):
    """One entry of `id=`. `name` is the id as it was given, or the callable's name."""

    source: Source
    name: str
    place: int
    one_of_several: bool


def is_list(id: EnvIds) -> bool:
    """Whether `id` is a list of tasks, be it of one."""
    return isinstance(id, Sequence) and not isinstance(id, str | bytes)


def tasks(id: EnvIds) -> list[Task]:
    """Resolve one id or a list of them. Different callables of one name get their place in the list as a suffix."""
    ids: list[Any] = list(id) if is_list(id) else [id]  # type: ignore[arg-type]
    if not ids:
        raise ValueError("id is an empty list. Give at least one env's id.")
    found = []
    for place, entry in enumerate(ids):
        clashes = callable(entry) and any(other is not entry and _name(other) == _name(entry) for other in ids)
        name = f"{_name(entry)}-{ids.index(entry)}" if clashes else _name(entry)
        found.append(Task(resolve(entry), name, place, is_list(id)))
    return found


def resolve(id: EnvId) -> Source:
    """An Atari game, a spec, or the callable that was given."""
    if not isinstance(id, str | EnvSpec):
        if callable(id):
            return id
        is_env = isinstance(id, gymnasium.Env) or is_pettingzoo(id)
        hint = " Give a function that builds it, such as `lambda: MyEnv()`." if is_env else ""
        hint = " Give its function `parallel_env`." if hasattr(id, "parallel_env") else hint
        kinds = "a string, an EnvSpec, a callable that returns an env, or a list of those"
        raise TypeError(f"id must be {kinds}, not {id!r:.80}.{hint}")
    if isinstance(id, str) and (module := id.strip().rpartition(":")[0]):
        try:
            import_module(module)
        except Exception as error:
            kind = ModuleNotFoundError if isinstance(error, ModuleNotFoundError) else ImportError
            raise kind(f"{id!r} names the module {module!r}, which cannot be imported: {error}.") from error
    if (game := atari.find_game(id)) is not None:
        return game
    return portable_spec(id if isinstance(id, EnvSpec) else _registered(id))


def require_family(spec: EnvSpec) -> None:
    """Say which extra to install, if the env's simulator is missing."""
    for prefix, needs in _FAMILIES.items():
        if isinstance(spec.entry_point, str) and spec.entry_point.startswith(prefix):
            require(*needs)


def _name(id: EnvId) -> str:
    if isinstance(id, str | EnvSpec):
        return id if isinstance(id, str) else id.id
    while isinstance(id, functools.partial):
        id = id.func
    return re.sub(r"\W", "", getattr(id, "__name__", type(id).__name__))


def _registered(id: str) -> EnvSpec:
    name = id.strip().rpartition(":")[2]
    registry = gymnasium.registry
    if name.lower().startswith("minatar/") and not any(spec.namespace == "MinAtar" for spec in registry.values()):
        require("minatar.gym", "minatar").register_envs()
    with suppress(gymnasium.error.Error):  # The id may be malformed.
        namespace, stem, version = parse_env_id(name)
        if version is None and name not in registry:  # As in Gymnasium, no version means the latest.
            name = get_env_id(namespace, stem, find_highest_version(namespace, stem))
    if name not in registry:
        if name in (old := old_gym.registry()):
            return old_gym.as_spec(old[name])
        names = {known.lower(): known for known in (*old, *registry, *atari.game_names())}
        near = [names[match] for match in difflib.get_close_matches(name.lower(), names, cutoff=0.5)]
        advice = f"Did you mean {', '.join(map(repr, near))}?" if near else "Register it, or give 'module:Id-v0'."
        raise UnknownEnv(f"There is no env {id!r}. {advice}")
    return registry[name]
