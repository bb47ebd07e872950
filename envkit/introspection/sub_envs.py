"""Reaching the envs inside any vector env: envkit's, or Gymnasium's, which have no `apply` and no `indices=`."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

from gymnasium.error import AlreadyPendingCallError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envkit.checks import whole_number

Indices = int | Iterable[int] | None


def has_sub_envs(envs: Any) -> bool:
    """Whether `envs` has envkit's ways of reaching the envs inside, as its vector envs and its pool do."""
    return hasattr(envs, "apply") and hasattr(envs, "num_envs")


def sub_envs(envs: Any) -> Any:
    """An object with envkit's `apply`, `call`, `get_attr` and `set_attr` for the envs inside `envs`.

    What it cannot do raises NotImplementedError.
    """
    base = getattr(envs, "unwrapped", envs)
    if isinstance(base, SyncVectorEnv):
        return _Local(base)
    if isinstance(base, AsyncVectorEnv):
        return _Async(base)
    return base if has_sub_envs(base) else _Nobody(base)


def rows_per_env(envs: Any) -> int:
    """How many rows of a Gymnasium vector env each env inside has: one, or one for each of its agents."""
    agents = getattr(envs.unwrapped, "agents", None)
    return 1 if agents is None else len(set(agents))


def task_ids(envs: Any) -> tuple[str | None, ...]:
    """The id of each row's task in any Gymnasium vector env, with None for an env that has none."""
    base = envs.unwrapped
    if isinstance(given := getattr(base, "env_ids", None), tuple):
        return given
    ids: Sequence[str | None] = [getattr(envs.spec, "id", None)]
    if envs.spec is None:
        with suppress(NotImplementedError):
            ids = spec_ids(sub_envs(envs))
    return tuple(each for each in ids for _ in range(envs.num_envs // len(ids)))


def spec_ids(inside: Any) -> Sequence[str | None]:
    """The id in each env's spec, given an object with `apply` and `call` for the envs."""
    try:
        return inside.apply(_spec_id, None)
    except NotImplementedError:
        # A spec can hold a wrapper's lambda, and other libraries' workers die of a result that does not pickle.
        found = [re.fullmatch(r"<.+<([\w:./-]+)>+", text) for text in inside.call("__str__")]
        return [match and match[1] for match in found]


def _spec_id(env: Any) -> str | None:
    return getattr(getattr(env.unwrapped, "spec", None), "id", None)


class _Nobody:
    def __init__(self, base: Any) -> None:
        self._name = type(base).__name__

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"{self._name} holds no separate Gymnasium envs, so call, get_attr, set_attr and apply cannot reach "
            "one. Use the attributes of envs.unwrapped, or build the envs with envkit.make_vec."
        )

    apply = call = get_attr = set_attr = _refuse


class _Foreign:
    def __init__(self, base: Any) -> None:
        self.base = base

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        return self._call(self._having(name, indices), name, args, kwargs)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        return self._call(self._having(name, indices), "get_wrapper_attr", (name,), {})

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        chosen = self._choose(indices)
        if not isinstance(values, (list, tuple)):
            values = [values] * len(chosen)
        if len(values) != len(chosen):
            raise ValueError(f"set_attr got {len(values)} values for {len(chosen)} envs. Give one value, or one each.")
        for index, value in zip(chosen, values, strict=True):
            self._call([index], "set_wrapper_attr", (name, value), {})

    def _choose(self, indices: Any) -> list[int]:
        if self.base.closed:
            raise RuntimeError("The vector env is closed.")
        if indices is None:
            return list(range(self.base.num_envs))
        listed = [indices] if isinstance(indices, Integral) else indices
        return [whole_number("indices", index, 0, self.base.num_envs - 1) for index in listed]

    def _having(self, name: str, indices: Indices) -> list[int]:
        # Asked first, because AsyncVectorEnv shuts a worker down over any error.
        chosen = self._choose(indices)
        for index, found in zip(chosen, self._call(chosen, "has_wrapper_attr", (name,), {}), strict=True):
            if not found:
                raise AttributeError(f"Env {index} has no attribute {name!r}.")
        return chosen

    def _call(self, chosen: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        raise NotImplementedError


class _Local(_Foreign):
    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        return tuple(fn(self.base.envs[index]) for index in self._choose(indices))

    def _call(self, chosen: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        found = self.apply(partial(_attribute, name), chosen)
        return tuple(value(*args, **kwargs) if callable(value) else value for value in found)


class _Async(_Foreign):
    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        raise NotImplementedError(
            "Gymnasium's AsyncVectorEnv cannot run a function in its workers. "
            "Use call, get_attr or set_attr, or envkit.vec.SubprocVecEnv."
        )

    def _call(self, chosen: list[int], name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if name in ("reset", "step", "close"):
            raise ValueError(f"Gymnasium's AsyncVectorEnv does not allow call({name!r}). Use envs.{name}().")
        pids = {self.base.processes[index].pid for index in chosen}
        try:
            results = self.base.call(name if len(pids) == self.base.num_envs else _NameFor(pids, name), *args, **kwargs)
        except AlreadyPendingCallError:
            raise RuntimeError("A step is under way. Call step_wait() first.") from None
        return tuple(results[index] for index in chosen)


class _NameFor:
    """Unpickles as `name` in the processes `pids`, and in the others as an attribute that is harmless to read.

    `AsyncVectorEnv.call` always goes to every worker, and this is how it is made to act on only some.
    """

    def __init__(self, pids: set[int], name: str) -> None:
        self._arguments = (pids, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _name_here, self._arguments


def _name_here(pids: set[int], name: str) -> str:
    return name if os.getpid() in pids else "render_mode"


def _attribute(name: str, env: Any) -> Any:
    return env.get_wrapper_attr(name)
