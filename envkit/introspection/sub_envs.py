"""Reaching the envs inside any vector env: envkit's, Gymnasium's or Stable-Baselines3's."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from numbers import Integral
from typing import Any, NamedTuple

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envkit.checks import whole_number
from envkit.introspection.layers import layers

Indices = int | Iterable[int] | None


def sub_envs(envs: Any) -> Any:
    """An object with envkit's `apply`, `call`, `get_attr` and `set_attr`, which may raise NotImplementedError."""
    base = layers(envs)[-1]
    return base if hasattr(base, "apply") else _Foreign(base)


def envs_with(envs: Any, name: str) -> list[int]:
    """The envs inside that have this attribute on some layer. It asks by name, as other libraries' workers allow."""
    with suppress(NotImplementedError):
        return [index for index, has in enumerate(sub_envs(envs).call("has_wrapper_attr", name)) if has]
    return []


def attributes(envs: Any, name: str) -> dict[int, Any]:
    """The attribute of each of those envs, by index."""
    found = envs_with(envs, name)
    return dict(zip(found, sub_envs(envs).get_attr(name, found), strict=True)) if found else {}


def rows_per_env(envs: Any) -> int:
    """How many rows each env inside has: one, or one for each of its agents."""
    return len(set(getattr(layers(envs)[-1], "agents", None) or [None]))


def task_ids(envs: Any) -> tuple[str | None, ...]:
    """The id of each row's task, with None for an env that has none."""
    base = layers(envs)[-1]
    if isinstance(given := getattr(base, "env_ids", None), tuple):
        return given
    ids: Sequence[str | None] = [_spec_id(base)]
    if ids[0] is None:
        try:
            ids = sub_envs(base).apply(_spec_id)
        except NotImplementedError:
            # A spec can hold a wrapper's lambda, and other libraries' workers die of a result that does not pickle.
            with suppress(NotImplementedError):
                found = [re.fullmatch(r"<.+<([\w:./-]+)>+", text) for text in sub_envs(base).call("__str__")]
                ids = [match and match[1] for match in found]
    return tuple(each for each in ids for _ in range(envs.num_envs // len(ids)))


def _spec_id(env: Any) -> str | None:
    return getattr(getattr(env.unwrapped, "spec", None), "id", None)


class _Foreign:
    def __init__(self, base: Any) -> None:
        self._base, self._is_sb3 = base, hasattr(base, "env_method")

    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        if not (isinstance(self._base, SyncVectorEnv) or (self._is_sb3 and hasattr(self._base, "envs"))):
            raise NotImplementedError(
                f"The envs of {type(self._base).__name__} cannot be reached in this way. "
                "Build them with envkit.make_vec or envkit.vec.SubprocVecEnv."
            )
        return tuple(fn(self._base.envs[index]) for index in self._choose(indices))

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        base, chosen = self._base, self._choose(indices)
        if self._is_sb3:
            return tuple(base.env_method(name, *args, indices=chosen, **kwargs))
        if not isinstance(base, AsyncVectorEnv):
            found = self.apply(lambda env: env.get_wrapper_attr(name), chosen)
            return tuple(value(*args, **kwargs) if callable(value) else value for value in found)
        # These are checked first, because AsyncVectorEnv shuts a worker down over any error.
        if name in ("reset", "step", "close"):
            raise ValueError(f"Gymnasium's AsyncVectorEnv does not allow call({name!r}). Use envs.{name}().")
        needed = args[0] if name == "get_wrapper_attr" else name
        if name != "has_wrapper_attr" and not all(self.call("has_wrapper_attr", needed, indices=chosen)):
            raise AttributeError(f"Not every one of the envs {chosen} has an attribute {needed!r}.")
        pids = {base.processes[index].pid for index in chosen}
        results = base.call(name if len(pids) == base.num_envs else _NameFor(pids, name), *args, **kwargs)  # type: ignore[arg-type]
        return tuple(results[index] for index in chosen)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        return self.call("get_wrapper_attr", name, indices=indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        chosen = self._choose(indices)
        values = values if isinstance(values, list | tuple) else [values] * len(chosen)
        if len(values) != len(chosen):
            raise ValueError(f"set_attr got {len(values)} values for {len(chosen)} envs. Give one value, or one each.")
        for index, value in zip(chosen, values, strict=True):
            self.call("set_wrapper_attr", name, value, indices=index)

    def _choose(self, indices: Any) -> list[int]:
        n = self._base.num_envs
        listed = range(n) if indices is None else [indices] if isinstance(indices, Integral) else indices
        return [whole_number("indices", index, 0, n - 1) for index in listed]


class _NameFor(NamedTuple):
    """Unpickles as `name` in the processes `pids`, and in the others as an attribute that is harmless to read.

    `AsyncVectorEnv.call` always goes to every worker, and this is how it is made to act on only some.
    """

    pids: set[Any]
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _name_here, tuple(self)


def _name_here(pids: set[int], name: str) -> str:
    return name if os.getpid() in pids else "render_mode"
