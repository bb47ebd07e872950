"""What a vector env and a pool have in common: building, states, resets, attribute calls and closing."""

from __future__ import annotations

import functools
import math
import multiprocessing.util
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar, cast

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.checks import one_of, positive_number, real_number, whole_number
from envkit.infos import add_signal
from envkit.logs.episodes import EnvsMask, set_aside
from envkit.multi import rows as parallel
from envkit.system.resources import usable_cpus
from envkit.vec import calls, compatibility, isolation
from envkit.vec import commands as c
from envkit.vec import gymnasium_api as api
from envkit.vec.backends.choice import MAX_ENVS, choose, divide
from envkit.vec.backends.launch import explaining_descriptors
from envkit.vec.buffers import BufferSpec
from envkit.vec.gymnasium_api import ClosedError, OrderError, Seeds
from envkit.vec.restarts import RestartPolicy, Restarts
from envkit.vec.serialization import Packed, pack
from envkit.vec.shard import ShardSpec
from envkit.vec.states import State, exclusive
from envkit.vec.supervisor import STUCK_SECONDS, DeadlinePassed, Supervisor

Indices = int | Iterable[int] | None
EnvFns = Iterable[Callable[[], Any]]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
_Self = TypeVar("_Self", bound="BaseVecEnv")


class BaseVecEnv:
    """Envs spread over workers. `VecEnv` describes the arguments and attributes."""

    closed = False
    env_ids: tuple[str, ...]
    restarts: Restarts | None = None
    _always_isolate = False
    _finalizer: Any = None

    def __init__(self, env_fns: EnvFns, workers: int | None, backend: str, given: Mapping[str, Any]) -> None:
        self._running: dict[int, Any] = {}
        self.env_fns = factories = list(env_fns)
        self._count = whole_number("len(env_fns)", len(factories), 1, MAX_ENVS)
        self.num_envs = self._count
        if not all(map(callable, factories)):
            raise TypeError("env_fns must be functions that each build an env, such as `lambda: MyEnv()`, not envs.")
        options, workers = api.translate(given, workers, usable_cpus)
        self.autoreset_mode = mode = api.parse_autoreset(options.get("autoreset", "same_step"))
        self.observation_mode = options.get("observation_mode", "same")
        api.check_observation_mode(self.observation_mode)
        restart = one_of("on_error", options.get("on_error", "raise"), ("raise", "restart")) == "restart"
        timeout = None if options.get("timeout") in (None, math.inf) else positive_number("timeout", options["timeout"])
        if timeout is not None and backend in ("dummy", "mixed"):
            raise ValueError(f"timeout needs envs that can be ended: use backend='subproc' or 'auto', not {backend!r}.")
        seeds, defaults = self._seeds(options.get("seed")), options.get("reset_options")
        defaults = [_pack_options(defaults(index) if callable(defaults) else defaults) for index in range(self._count)]
        isolate, start_method = self._always_isolate or restart or timeout is not None, options.get("start_method")
        factories = isolation.isolating(factories, seeds, options.get("isolate_rng"), threads=backend == "thread")
        with explaining_descriptors():
            self.backend, host, self.workers, sent = choose(
                backend, factories, workers, isolate, start_method or "spawn", options.get("ray_options")
            )
            shards = [
                ShardSpec(share, mode, *({i: each[i] for i in share} for each in (sent, seeds, defaults)))  # type: ignore
                for share in self._divide()
            ]
            self._supervisor = supervisor = Supervisor(host, shards, timeout)
            self._finalizer, self._close_seconds = weakref.finalize(self, supervisor.close), cast(Any, None)
            if start_method == "fork":  # At exit, multiprocessing would otherwise wait for the workers for ever.
                multiprocessing.util.Finalize(None, self._finalizer, exitpriority=100)
            try:
                self._build([shard.indices[0] for shard in shards], restart)
            except BaseException:
                self.close()
                raise
        if restart:
            supervisor.restarts = RestartPolicy(seeds, supervisor.buffers, mode is AutoresetMode.NEXT_STEP)
        self._own_keys = {"restarted", "_restarted"} if restart else set()
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._own_keys |= {"final_obs", "_final_obs", "final_info", "_final_info"} if self._same_step else set()
        self._state = State.NEW

    @property
    def envs(self) -> list[gymnasium.Env[Any, Any]]:
        """The envs themselves, if all of them are in this process."""
        if self.backend != "dummy":
            raise AttributeError(
                f"With backend={self.backend!r} the envs are in other processes. Reach them with "
                "envs.apply(lambda env: ...), get_attr, set_attr or call, or build them with backend='dummy'."
            )
        self._check_open()
        shard = self._supervisor.backend.worker.shard  # type: ignore[attr-defined]
        return [parallel.inside(shard.env(index, None)) for index in range(self._count)]

    @exclusive
    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `fn(env)` for each chosen env, run where the env lives. Its errors are raised with their own type.

        Args:
            fn: It and its results must be picklable with cloudpickle.
            indices: One env's index, or several. None means all.
        """
        function = pack(fn, "The function", share=True)
        return self._ask(c.Apply(self._indices(indices), function))

    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name(*args, **kwargs)` of the envs in `indices`, at any depth of their wrappers.

        An attribute that is not callable is returned.
        """
        return self.apply(functools.partial(calls.call, name, args, kwargs), indices)

    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Copy the attribute `name` of the envs in `indices`, at any depth of wrappers. A method is not called."""
        return self.apply(functools.partial(calls.get, name), indices)

    @exclusive
    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set the attribute `name` of the envs in `indices`, on the layer that has it.

        If `values` is a list or a tuple, it holds one value for each of those envs. If no layer has the attribute, it
        is set on the outermost, with a warning.
        """
        chosen = self._indices(indices)
        if not isinstance(values, list | tuple):
            values = [values] * len(chosen)
        if len(values) != len(chosen):
            raise ValueError(
                f"set_attr got {len(values)} values for {len(chosen)} envs. "
                "To give every env the same list, repeat it: [value] * n."
            )
        each = {i: pack((value,), f"The value of {name!r}", True) for i, value in zip(chosen, values, strict=True)}
        notes = self._ask(c.Apply(chosen, pack(functools.partial(calls.put, name), "The name"), each))
        if self._supervisor.restarts is not None:
            for index, value in each.items():
                self._supervisor.restarts.attributes[index][name] = value
        if note := next(filter(None, notes), None):
            warnings.warn(note, stacklevel=3)

    @exclusive
    def set_reset_options(self, options: Mapping[str, Any] | None, indices: Indices = None) -> None:
        """Set the `options` for every later reset of the envs in `indices`, autoresets and restarts included.

        None clears them. `reset(options=...)` replaces them for its own call.
        """
        each = dict.fromkeys(self._indices(indices), _pack_options(options))
        self._ask(c.SetOptions(list(each), each))
        self._supervisor.options.update(each)

    @exclusive
    def render(self) -> tuple[Any, ...]:
        """Each env's frame."""
        return self._ask(c.Apply(range(self._count), pack(calls.render, "The function"), slow=True))

    def state(self) -> Any:
        """The global state of each multi-agent env, stacked, for a centralised critic."""
        if self.agents is None:
            raise NotImplementedError("Only PettingZoo envs have a global state. Use call() or get_attr().")
        return parallel.stacked(self.call("state"))

    def close(self, timeout: float | None = None, terminate: bool = False, **kwargs: Any) -> None:
        """Close the envs and end the workers. Closing twice does nothing. An env that is ended early gets a warning.

        From a signal handler or another thread, this takes effect when the running call ends, within 3 s.

        Args:
            timeout: The seconds to allow in all. By default an env that is stuck in a step gets 3, and each env that
                is inside its own `close()` gets 60.
            terminate: End the workers at once, without closing their envs.
            **kwargs: Ignored.
        """
        if timeout is not None and timeout != math.inf:
            timeout = real_number("close()'s timeout, in seconds,", timeout, 0)
        if self.closed or self._finalizer is None:
            return
        self._close_seconds, self.closed = -1.0 if terminate else timeout, True
        if self._running:
            self._supervisor.deadline = time.monotonic() + STUCK_SECONDS
        if not self._running:
            self._shut_down()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> Any:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"A {type(self).__name__} cannot be pickled or copied. To save its state, use envkit.snapshot.")

    def _divide(self) -> Sequence[Sequence[int]]:
        return divide(self._count, self.workers)

    def _build(self, firsts: list[int], restart: bool) -> None:
        """Build one env a worker first, so that buffers which cannot fit are refused before the rest are built."""
        supervisor, mode = self._supervisor, self.observation_mode
        supervisor.start()
        found = dict(zip(firsts, self._run(c.Build(firsts)), strict=True))
        first = found[0]
        space = mode[1] if isinstance(mode, tuple) else first.observation_space
        spec = BufferSpec(space, first.action_space, self._count, first.agents)
        supervisor.allocate(spec, may_lend=getattr(self, "copy", False), with_backup=restart)
        rest = [index for index in range(self._count) if index not in found]
        found.update(zip(rest, self._run(c.Build(rest)), strict=True))
        in_order = [found[index] for index in range(self._count)]
        compatibility.check_together(in_order, None if mode == "same" else space)
        supervisor.attach()
        self._spec, self.num_envs = spec, self._count * spec.rows_per_env
        self._differing_spaces = [env.observation_space for env in in_order] if mode == "different" else None
        self.agents = first.agents and first.agents * self._count
        self.single_observation_space, self.single_action_space = space, first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode

    def _shut_down(self) -> None:
        self._state = State.CLOSED
        if self._finalizer.detach():
            self._supervisor.close(self._close_seconds)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("These envs are closed. Make new ones.")
        self._supervisor.check_alive()

    def _before_call(self) -> None:
        """Raise unless a call is possible now, and deal with whatever is under way."""
        raise NotImplementedError

    def _ask(self, command: c.Command) -> tuple[Any, ...]:
        self._before_call()
        return self._run(command)

    def _run(self, command: c.Command) -> tuple[Any, ...]:
        """Do a command, and return its value for each of its indices."""
        self._supervisor.values = {}
        try:
            self._supervisor.submit(command.only(sorted(set(command.indices))))
            return self._values(command.indices)
        except BaseException:
            self._supervisor.abandon()
            raise

    def _values(self, indices: Sequence[int]) -> tuple[Any, ...]:
        self._gather()
        values, self._supervisor.values = self._supervisor.values, {}
        return tuple(c.unpack_from(index, values.get(index)) for index in indices)

    def _gather(self, enough: Callable[[], bool] | None = None) -> None:
        try:
            self._supervisor.gather(enough)
        except DeadlinePassed:
            self._check_open()
            raise

    def _infos(self, indices: Sequence[int] | None, ended: np.ndarray | None) -> dict[str, Any]:
        """The infos of these envs, or of all, with the last steps of the rows that `ended` marks."""
        supervisor = self._supervisor
        buffers, rows = supervisor.buffers, None if indices is None else np.array(self._spec.rows(indices))
        infos = buffers.infos.batch(rows)
        if infos and not self._own_keys.isdisjoint(infos):
            infos = self._with_own_keys_free(infos)
        if "final_info" in infos:
            infos["_final_info"] = infos["_final_info"].view(EnvsMask)
        if ended is not None:
            finals, places = np.empty(len(ended), object), ended.nonzero()[0].tolist()
            for at in places:
                finals[at] = buffers.final_observations.row(at if rows is None else int(rows[at]))
            columns = buffers.final_infos
            last = columns.batch_few(places, ended) if rows is None else columns.batch(rows, ended)
            if last and not self._own_keys.isdisjoint(last):
                last = self._with_own_keys_free(last)
            infos["final_obs"], infos["_final_obs"] = finals, ended
            infos["final_info"], infos["_final_info"] = last, ended.copy()
        if self.agents is not None:  # An env that a mask left out has no infos, but its agents are still there.
            np.logical_not(infos.get("alive", False), out=buffers.actions.absent, where=infos.get("_alive", False))
            infos["alive"], infos["_alive"] = ~buffers.actions.absent, np.ones(self.num_envs, np.bool_)
        if supervisor.restarts is not None:
            self.restarts = supervisor.restarts.report(range(self._count) if indices is None else indices)
            if self.restarts is not None:
                add_signal(infos, "restarted", self.restarts.restarted.copy(), self.restarts.restarted)
        return infos

    def _with_own_keys_free(self, infos: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(key for key in self._own_keys if key[0] != "_"):
            infos = set_aside(infos, key, batched=True)
        return infos

    def _indices(self, indices: Indices) -> Sequence[int]:
        if indices is None:
            return range(self._count)
        chosen = [indices] if isinstance(indices, Integral) else list(indices)  # type: ignore[arg-type]
        return [whole_number("An env index", index, 0, self._count - 1) for index in chosen]

    def _seeds(self, seed: Any) -> list[int | None]:
        if seed is None:
            return [None] * self._count
        if not isinstance(seed, list | tuple | range | np.ndarray):
            first = whole_number("seed", seed, 0)
            return list(range(first, first + self._count))
        if len(seed) == self.num_envs:  # One for each row. An env with several agents takes its first row's.
            seed = seed[:: self.num_envs // self._count]
        if len(seed) != self._count:
            raise ValueError(f"A list of seeds needs one for each of the {self._count} envs, but has {len(seed)}.")
        return [None if entry is None else whole_number("seed", entry, 0) for entry in seed]

    def _masked(self, name: str, mask: Any) -> list[int]:
        """The envs that a mask of rows marks."""
        array = np.asarray(mask)
        if array.shape != (self.num_envs,):
            raise ValueError(f"{name} must have the shape ({self.num_envs},), but it has the shape {array.shape}.")
        if array.dtype != np.bool_:
            raise TypeError(f"{name} must be an array of bools, but its dtype is {array.dtype}.")
        array = array.reshape(self._count, -1)
        if self.agents is not None and (partly := np.flatnonzero(array.any(1) != array.all(1))).size:
            raise ValueError(
                f"{name} marks only some of the agents of env {partly[0]}. They share one env, so mark all or none."
            )
        return array[:, 0].nonzero()[0].tolist()

    def _parse_reset(self, seed: Seeds, options: Mapping[str, Any] | None) -> c.Reset:
        self._check_open()
        seeds, indices = self._seeds(seed), self._indices(None)
        fallback: Packed = None
        if options is not None and "reset_mask" in options:
            options = dict(options)
            indices = self._masked("options['reset_mask']", options.pop("reset_mask"))
            if not indices:
                raise ValueError("options['reset_mask'] must be True for at least one env.")
            if not options:  # Gymnasium passes the empty dict on, but it must not hide an env's default options.
                options, fallback = None, ({},)
        own: Any
        if options and api.OPTIONS_BY_ROW in options:
            rows = options[api.OPTIONS_BY_ROW][:: self._spec.rows_per_env]
            own = {index: _pack_options(rows[index]) for index in indices}
        else:
            own = None if options is None else pack((options,), "options", share=True)
        return c.Reset(indices, {index: seeds[index] for index in indices}, own, fallback)

    def _submit_reset(self, command: c.Reset) -> None:
        if self._supervisor.restarts is not None:
            self._supervisor.restarts.reseed(command.seeds)
        if type(command.options) is dict:  # A shard takes one dict of options with each command.
            for index, options in command.options.items():
                self._supervisor.submit(c.Reset([index], {index: command.seeds[index]}, options))
        else:
            self._supervisor.submit(command)

    def _write_actions(self, actions: Any, indices: Sequence[int] | None, full: bool = True) -> c.Step:
        """Check and store the actions of these envs, or of all. Nothing has moved if this raises."""
        buffers, chosen = self._supervisor.buffers, range(self._count) if indices is None else indices
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._refuse_ended(chosen)
        dtypes, objects = buffers.actions.write(actions, None if indices is None else self._spec.rows(indices), full)
        if objects is not None and self.agents is not None:
            objects = {index: [objects[row] for row in self._spec.rows([index])] for index in chosen}
        return c.Step(chosen, dtypes, objects)

    def _refuse_ended(self, indices: Sequence[int]) -> None:
        flags = self._supervisor.buffers.flags
        if 1 in flags.tobytes():
            ended = np.flatnonzero((flags[0] | flags[1])[:: self._spec.rows_per_env]).tolist()
            if ended := [index for index in ended if index in indices]:
                raise OrderError(
                    f"Envs {ended} have ended, and autoreset is disabled. "
                    "Reset them with options={'reset_mask': mask}."
                )


def _pack_options(options: Any) -> Packed:
    """In a tuple, because `Command.only` takes any dict for one that has an entry for each env."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"Reset options must be a dict or None, not {options!r:.80}.")
    if options and "reset_mask" in options:
        raise ValueError("'reset_mask' cannot be a default reset option. Give it to reset().")
    return pack((dict(options),), "The reset options", share=True) if options else None
