"""What a vector env and a pool have in common: building, seeds, attribute calls and closing."""

from __future__ import annotations

import copy as copying
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from types import TracebackType
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.checks import one_of, positive_number, whole_number
from envkit.vec import backends
from envkit.vec.buffers import Layout
from envkit.vec.crew import Crew
from envkit.vec.parcels import seal
from envkit.vec.restarts import Restarts
from envkit.vec.results import open_parcel
from envkit.vec.shard import Description

Indices = int | Iterable[int] | None
Seeds = int | Sequence[int | None] | None
_Self = TypeVar("_Self", bound="EnvGroup")
_MODES = {mode.name.lower(): mode for mode in AutoresetMode}


class EnvGroup:
    """Envs spread over workers.

    Args:
        env_fns: One function for each env, which builds it.
        workers: How many shards. Default: one for each usable CPU. Never more than there are envs.
        backend: "auto", "dummy", "subproc" or "ray".
        autoreset: "same_step", "next_step", "disabled", or Gymnasium's enum.
        timeout: Seconds allowed for one step, reset or call of one env.
        on_error: "raise" or "restart".
        seed: Seeds for the first reset, in the forms that `reset` takes.
        ray_options: With backend="ray", each actor's resources and placement, and `start_timeout`.

    Attributes:
        backend: Where the envs run: "dummy", "subproc", "ray", or "mixed" if the caller steps a share.
        workers: How many shards there are.
    """

    closed = False
    _always_isolate = False

    def __init__(
        self,
        env_fns: Iterable[Callable[[], gymnasium.Env[Any, Any]]],
        workers: int | None = None,
        *,
        backend: str = "auto",
        autoreset: str | AutoresetMode = "same_step",
        timeout: float | None = None,
        on_error: str = "raise",
        seed: Seeds = None,
        ray_options: Mapping[str, Any] | None = None,
    ) -> None:
        factories = list(env_fns)
        self.num_envs = whole_number("len(env_fns)", len(factories), 1, backends.MAX_ENVS)
        if not all(map(callable, factories)):
            raise TypeError("env_fns must be functions that each build an env, such as `lambda: MyEnv()`, not envs.")
        self.autoreset_mode = parse_autoreset(autoreset)
        restart = one_of("on_error", on_error, ("raise", "restart")) == "restart"
        if timeout is not None:
            timeout = positive_number("timeout", timeout)
            if backend == "dummy":
                raise ValueError("timeout needs envs that can be ended: use backend='subproc' or 'auto', not 'dummy'.")
        seeds = self._seeds(seed)
        isolate = self._always_isolate or restart or timeout is not None
        self.backend, site, shares, factories = backends.choose(backend, factories, workers, isolate, ray_options)
        self.workers = len(shares)
        self._crew = crew = Crew(site, self.autoreset_mode, timeout)
        self._finalizer = weakref.finalize(self, crew.close)
        try:
            crew.hire(shares)
            recipes = dict(enumerate(zip(factories, seeds, strict=True)))
            # One env a worker comes first, so that buffers which cannot fit are refused before the rest are built.
            found = self._build([share[0] for share in shares], recipes)
            first = found[0]
            layout = Layout(first.observation_space, first.action_space, self.num_envs)
            crew.allocate(layout)
            found |= self._build([index for index in recipes if index not in found], recipes)
            _check_agreement([found[index] for index in recipes])
            crew.attach()
        except BaseException:
            self.close()
            raise
        if restart:
            crew.restarts = Restarts(factories, seeds, layout, self.autoreset_mode is AutoresetMode.NEXT_STEP)
        self.single_observation_space, self.single_action_space = first.observation_space, first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode

    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """`fn(env)` for each chosen env, run where the env lives. An error is raised here, with its own type."""
        return self._ask("apply", self._indices(indices), None, seal(fn, "The function"))

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of each chosen env, at any depth of its wrappers. Any other attribute is returned."""
        return self.apply(functools.partial(_call, name, args, kwargs), indices)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """A copy of an attribute of each chosen env, at any depth of its wrappers."""
        return self.apply(functools.partial(_get, name), indices)

    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set an attribute on the layer that has it. A list or a tuple holds one value for each chosen env."""
        chosen = self._indices(indices)
        if not isinstance(values, list | tuple):
            values = [values] * len(chosen)
        if len(values) != len(chosen):
            raise ValueError(
                f"set_attr got {len(values)} values for {len(chosen)} envs. "
                "To give every env the same list, repeat it: [value] * n."
            )
        each = {index: seal((value,), f"The value of {name!r}") for index, value in zip(chosen, values, strict=True)}
        self._ask("apply", chosen, copying.deepcopy(each), seal(functools.partial(_set, name), "The name"))
        if self._crew.restarts is not None:
            for index, value in each.items():
                self._crew.restarts.attributes[index][name] = value

    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self._ask("apply", range(self.num_envs), None, seal(_render, "The function"), patient=True)

    def close(self, timeout: float | None = None, **kwargs: Any) -> None:
        """Close the envs. Workers are killed after `timeout` seconds, 3 by default. Closing twice does nothing."""
        self.closed = True
        if self._finalizer.detach():
            self._crew.close(timeout)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> Any:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"A {type(self).__name__} cannot be pickled or copied. To save its state, use envkit.snapshot.")

    def _build(self, indices: Sequence[int], recipes: dict[int, Any]) -> dict[int, Description]:
        for index in indices:
            self._crew.submit("build", (index,), recipes, None)  # One job each, so that a crash names its env.
        return {index: Description(*found) for index, found in zip(indices, self._results(indices), strict=True)}

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("These envs are closed. Make new ones.")
        self._crew.check_alive()

    def _before_call(self) -> None:
        """Raise unless attribute calls are possible now."""
        self._check_open()

    def _ask(self, method: str, indices: Sequence[int], each: Any, common: Any, patient: bool = False) -> Any:
        self._before_call()
        crew = self._crew
        crew.values, crew.patient = [], patient
        try:
            crew.submit(method, sorted(set(indices)), each, common)
            return self._results(indices)
        except BaseException:
            crew.forget(keep_moves=True)
            raise
        finally:
            crew.patient = False

    def _results(self, indices: Sequence[int]) -> tuple[Any, ...]:
        self._crew.gather()
        values, self._crew.values = dict(self._crew.values), []
        return tuple(open_parcel(index, values.get(index)) for index in indices)

    def _indices(self, indices: Indices) -> Sequence[int]:
        if indices is None:
            return range(self.num_envs)
        chosen = [indices] if isinstance(indices, Integral) else list(indices)  # type: ignore[arg-type]
        return [whole_number("An env index", index, 0, self.num_envs - 1) for index in chosen]

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self.num_envs
        if not isinstance(seed, list | tuple | range | np.ndarray):
            first = whole_number("seed", seed, 0)
            return list(range(first, first + self.num_envs))
        if len(seed) != self.num_envs:
            raise ValueError(f"A list of seeds needs one for each of the {self.num_envs} envs, but has {len(seed)}.")
        return [None if entry is None else whole_number("seed", entry, 0) for entry in seed]

    def _masked(self, name: str, mask: Any) -> list[int]:
        array = np.asarray(mask)
        if array.dtype != np.bool_:
            raise TypeError(f"{name} must be an array of bools, but its dtype is {array.dtype}.")
        if array.shape != (self.num_envs,):
            raise ValueError(f"{name} must have the shape ({self.num_envs},), but it has the shape {array.shape}.")
        return np.flatnonzero(array).tolist()

    def _parse_reset(self, seed: Seeds, options: dict[str, Any] | None) -> tuple[Sequence[int], dict[int, Any], Any]:
        """The envs that a reset concerns, their seeds, and the options that they get."""
        self._check_open()
        seeds = self._seeds(seed)
        indices: Sequence[int] = range(self.num_envs)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            indices = self._masked("options['reset_mask']", options.pop("reset_mask"))
            if not indices:
                raise ValueError("options['reset_mask'] must be True for at least one env.")
        return indices, {index: seeds[index] for index in indices}, seal(options, "options")

    def _submit_reset(self, indices: Sequence[int], seeds: dict[int, Any], options: Any) -> None:
        if self._crew.restarts is not None:
            self._crew.restarts.reseed(seeds)
        self._crew.submit("reset", indices, seeds, options)

    def _refuse_ended(self, indices: Sequence[int] | None) -> None:
        """With autoreset disabled, an env whose episode has ended must be reset before it steps."""
        ended = np.flatnonzero(self._crew.buffers.terminated | self._crew.buffers.truncated).tolist()
        if ended := [index for index in ended if indices is None or index in indices]:
            raise OrderError(
                f"Envs {ended} have ended, and autoreset is disabled. Reset them with options={{'reset_mask': mask}}."
            )


class OrderError(gymnasium.error.ResetNeeded, RuntimeError):
    """A call came at a time when it cannot work, such as `step` before `reset`."""


class ClosedError(gymnasium.error.ClosedEnvironmentError, RuntimeError):
    """A call came after `close`."""


def parse_autoreset(mode: str | AutoresetMode) -> AutoresetMode:
    if isinstance(mode, AutoresetMode) or mode in [known.value for known in AutoresetMode]:
        return AutoresetMode(mode)
    return _MODES[one_of("autoreset", mode, _MODES)]


def _check_agreement(found: Sequence[Description]) -> None:
    """Raise unless the envs are separate objects with the same spaces."""
    owners: dict[Any, int] = {}
    for index, env in enumerate(found):
        owner = owners.setdefault(env.identity, index)
        if owner != index:
            raise ValueError(f"Envs {owner} and {index} are the same object. Each env function must build a new env.")
        for name in ("observation_space", "action_space"):
            if index and getattr(env, name) != getattr(found[0], name):
                raise ValueError(
                    f"All envs need the same {name}, but env {index} has {getattr(env, name)} "
                    f"and env 0 has {getattr(found[0], name)}."
                )


def _get(name: str, env: Any) -> Any:
    return env.get_wrapper_attr(name)


def _set(name: str, env: Any, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], env: Any) -> Any:
    attribute = env.get_wrapper_attr(name)
    return attribute(*args, **kwargs) if callable(attribute) else attribute


def _render(env: Any) -> Any:
    return env.render()
