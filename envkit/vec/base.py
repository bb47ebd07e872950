"""What a vector env and a pool have in common: building, calls, taking results and closing."""

import math
import multiprocessing.util
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode

from envkit.checks import real_number, whole_number
from envkit.errors import EnvError
from envkit.logs.episodes import set_aside
from envkit.multi import rows as parallel
from envkit.spaces import any_true
from envkit.vec import gymnasium_api as api
from envkit.vec import isolation
from envkit.vec.arguments import Arguments, Indices, pack_options
from envkit.vec.choice import MAX_ENVS, Choice, choose, needs_workers
from envkit.vec.engine import compatibility
from envkit.vec.engine.closing import STUCK_SECONDS
from envkit.vec.engine.commands import Command
from envkit.vec.engine.restarts import Restarts, Settings
from envkit.vec.engine.shard import ShardSpec
from envkit.vec.engine.supervisor import Supervisor
from envkit.vec.gymnasium_api import ClosedError, OrderError
from envkit.vec.memory.buffers import BufferSpec
from envkit.vec.memory.info_columns import unpack_from
from envkit.vec.memory.states import HELD
from envkit.vec.order import CLOSED, NEW, READY, exclusive
from envkit.vec.process.child import explaining_descriptors
from envkit.vec.registry import WorkersDiffer
from envkit.vec.serialization import pack

EnvFns = Iterable[Callable[[], Any]]
Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
_Self = TypeVar("_Self", bound="BaseVecEnv")


class BaseVecEnv:
    """Envs spread over workers. `VecEnv` describes the arguments and attributes."""

    closed = False
    env_ids: tuple[str, ...]
    restarts: Restarts | None = None
    _in_pool = _interleaved = False
    _finalizer: Any = None
    _close_seconds: float | None = None

    def __init__(self, env_fns: EnvFns, workers: int | None, backend: str, given: Mapping[str, Any]) -> None:
        self._running: dict[int, Any] = {}
        self.env_fns = factories = list(env_fns)
        self._count = whole_number("len(env_fns)", len(factories), 1, MAX_ENVS)
        if not all(map(callable, factories)):
            raise TypeError("env_fns must be functions that each build an env, such as `lambda: MyEnv()`, not envs.")
        options, workers = api.translate(given, workers)
        self._restarting = options.get("on_error") == "restart"
        self._set_mode(api.parse_autoreset(options.get("autoreset", "same_step")))
        self.observation_mode = options.get("observation_mode", "same")
        api.check_observation_mode(self.observation_mode)
        seeds, defaults = Arguments(self._count, self._count).seeds(options.get("seed")), options.get("reset_options")
        defaults = [pack_options(defaults(index) if callable(defaults) else defaults) for index in range(self._count)]
        factories = isolation.isolating(factories, seeds, options.get("isolate_rng"), threads=backend == "thread")
        self._settings = Settings(seeds, defaults)
        may_stay = backend == "auto" and not (self._in_pool or needs_workers(options))
        try:
            with explaining_descriptors():
                self._start(choose(backend, factories, workers, options, self._interleaved, may_stay), options)
        except (WorkersDiffer, EnvError) as error:
            if not (may_stay and (difference := _difference(error))):
                raise
            ignored = f"workers={workers} is ignored, and all" if workers else "All"
            warnings.warn(f"{ignored} envs run in this process. {difference}", stacklevel=3)
            self._start(choose("dummy", factories, workers, options, self._interleaved, may_stay), options)
        self._state = NEW

    @property
    def restart_counts(self) -> tuple[int, ...]:
        """How often each env was restarted since its last seed, including restarts that no step has reported yet."""
        return tuple(self._settings.counts)

    @property
    def envs(self) -> list[gymnasium.Env[Any, Any]]:
        """The envs themselves, if the caller steps them all."""
        if self.backend != "dummy":
            raise AttributeError(
                f"With backend={self.backend!r} the envs are in other processes or threads. Reach them with "
                "envs.apply(lambda env: ...), get_attr, set_attr or call, or build them with backend='dummy'."
            )
        self._check_open()
        shard = self._supervisor.backend.worker.shard  # type: ignore[attr-defined]
        return [parallel.inside(shard.env(index)) for index in range(self._count)]

    @exclusive
    def apply(self, fn: Callable[[Any], Any], indices: Indices = None) -> tuple[Any, ...]:
        """Return `fn(env)` for each chosen env, run where the env lives. Its errors are raised with their own type.

        Args:
            fn: It and its results must be picklable with cloudpickle.
            indices: One env's index, or several. None means all.
        """
        return self._ask(
            Command("call", self._parse.indices(indices), ("apply", pack((fn,), "The function", share=True)))
        )

    @exclusive
    def call(self, name: str, /, *args: Any, indices: Indices = None, **kwargs: Any) -> tuple[Any, ...]:
        """Call the method `name(*args, **kwargs)` of the envs in `indices`, at any depth of their wrappers.

        An attribute that is not callable is returned.
        """
        return self._ask(self._method_call(name, args, kwargs, indices))

    @exclusive
    def get_attr(self, name: str, indices: Indices = None) -> tuple[Any, ...]:
        """Copy the attribute `name` of the envs in `indices`, at any depth of wrappers. A method is not called."""
        return self._ask(Command("call", self._parse.indices(indices), ("get", (name,))))

    @exclusive
    def set_attr(self, name: str, values: Any, indices: Indices = None) -> None:
        """Set the attribute `name` of the envs in `indices`, on the layer that has it.

        If `values` is a list or a tuple, it holds one value for each of those envs. If no layer has the attribute, it
        is set on the outermost, with a warning.
        """
        chosen = self._parse.indices(indices)
        what = f"The value of {name!r}"
        if not isinstance(values, list | tuple):
            each = dict.fromkeys(chosen, pack((values,), what, share=True))
        elif len(values) == len(chosen):
            each = {index: pack((value,), what, share=True) for index, value in zip(chosen, values, strict=True)}
        else:
            raise ValueError(
                f"set_attr got {len(values)} values for {len(chosen)} envs. "
                "To give every env the same list, repeat it: [value] * n."
            )
        self._before_call()
        self._supervisor.start_call(Command("call", sorted(each), ("put", (name,)), {i: (each[i],) for i in each}))
        notes = self._supervisor.values
        try:
            self._supervisor.finish_call()
        finally:  # If one env refuses its value, the others still have theirs.
            for index in notes:
                self._settings.attributes[index][name] = each[index]
        if note := next(filter(None, map(notes.get, chosen)), None):
            warnings.warn(note, stacklevel=3)

    @exclusive
    def set_reset_options(self, options: Mapping[str, Any] | None, indices: Indices = None) -> None:
        """Set the `options` for every later reset of the envs in `indices`, autoresets and restarts included.

        None clears them. `reset(options=...)` replaces them for its own call.
        """
        chosen, packed = self._parse.indices(indices), pack_options(options)
        self._ask(Command("set_options", chosen, (packed,)))
        for index in chosen:
            self._settings.options[index] = packed

    @exclusive
    def render(self, indices: Indices = None) -> tuple[Any, ...]:
        """The frame of each env in `indices`."""
        return self._ask(self._method_call("render", (), {}, indices))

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
            self._supervisor.close_at = time.monotonic() + STUCK_SECONDS
        if not self._running:
            self._shut_down()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> Any:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"A {type(self).__name__} cannot be pickled or copied. To save its state, use envkit.snapshot.")

    def _set_mode(self, mode: AutoresetMode) -> None:
        self.autoreset_mode = mode
        self._same_step, self._manual = mode is AutoresetMode.SAME_STEP, mode is AutoresetMode.DISABLED
        names = ["restarted"] * self._restarting + ["final_obs", "final_info"] * self._same_step
        self._own_keys = {key for name in names + ["env_id"] * self._in_pool for key in (name, f"_{name}")}

    def _start(self, choice: Choice, options: api.Options) -> None:
        self.backend, self.workers = choice.name, len(choice.shares)
        shards = [ShardSpec(share, self._in_pool, self._restarting, None, {}) for share in choice.shares]
        self._supervisor = Supervisor(choice.backend, shards, self._settings, options.get("timeout"))
        self._finalizer = weakref.finalize(self, self._supervisor.close)
        if options.get("start_method") == "fork":  # At exit, multiprocessing would wait for the workers for ever.
            multiprocessing.util.Finalize(None, self._finalizer, exitpriority=100)
        try:
            # Threads would run the first imports, and take the memory of all envs, at once.
            self._build([0] if choice.name == "thread" else [share[0] for share in choice.shares])
        except BaseException:
            self._finalizer()
            raise

    def _build(self, firsts: list[int]) -> None:
        """Build some envs first, so that buffers which cannot fit are refused before the rest are built."""
        supervisor, mode = self._supervisor, self.observation_mode
        own = dict(enumerate(zip(self._settings.seeds, self._settings.options, strict=True)))
        supervisor.launch()
        found = dict(zip(firsts, self._run(Command("build", firsts, own=own)), strict=True))
        first = found[0]
        space = mode[1] if isinstance(mode, tuple) else first.observation_space
        spec = BufferSpec(space, first.action_space, self._count, first.agents)
        supervisor.allocate(spec, may_lend=getattr(self, "copy", False))
        rest = [index for index in range(self._count) if index not in found]
        found.update(zip(rest, self._run(Command("build", rest, own=own)), strict=True))
        in_order = [found[index] for index in range(self._count)]
        compatibility.check_together(in_order, None if mode == "same" else space)
        supervisor.attach()
        self._spec, self.num_envs = spec, self._count * spec.rows_per_env
        self._parse = Arguments(self._count, self.num_envs)
        self._differing_spaces = [env.observation_space for env in in_order] if mode == "different" else None
        self.agents = first.agents and first.agents * self._count
        self.single_observation_space, self.single_action_space = space, first.action_space
        self.metadata = {**first.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = first.render_mode

    def _shut_down(self) -> None:
        self._state = CLOSED
        if self._finalizer.detach():
            self._supervisor.close(self._close_seconds)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError("These envs are closed. Make new ones.")
        self._supervisor.check_alive()

    def _check_ready(self) -> None:
        if self._state is not READY:
            self._check_open()
            raise self._refusal()
        self._supervisor.check_alive()

    def _refusal(self) -> OrderError:
        """Why the envs cannot step now."""
        raise NotImplementedError

    def _before_call(self) -> None:
        """Raise unless a call is possible now, and deal with whatever is under way."""
        raise NotImplementedError

    def _ask(self, command: Command) -> tuple[Any, ...]:
        self._before_call()
        values = self._supervisor.call_by_flags(command)
        return self._run(command) if values is None else values

    def _run(self, command: Command) -> tuple[Any, ...]:
        """Do a command, and return its value for each of its indices."""
        indices = command.indices
        self._supervisor.start_call(command if type(indices) is range else command.only(sorted(set(indices))))
        return self._values(indices)

    def _values(self, indices: Sequence[int]) -> tuple[Any, ...]:
        values = self._supervisor.finish_call()
        return tuple([unpack_from(index, values.get(index)) for index in indices])

    def _method_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], indices: Indices) -> Command:
        if args or kwargs:
            call = "call_with", pack((name, args, kwargs), "The arguments", share=True)
        else:  # Rendering may import libraries. See `Command.slow`.
            call = ("render", ()) if name == "render" else ("call", (name,))
        return Command("call", self._parse.indices(indices), call)

    def _take(self, envs: Any, rows: np.ndarray | None, ended: np.ndarray | None) -> dict[str, Any]:
        """Take these envs' results. Gives the infos of `rows` or of all, with the last steps of those that `ended`."""
        supervisor = self._supervisor
        buffers = supervisor.buffers
        infos = buffers.infos.batch(rows)
        if infos and not self._own_keys.isdisjoint(infos):
            infos = self._with_own_keys_free(infos)
        if ended is not None:
            finals, places = np.empty(len(ended), object), ended.nonzero()[0].tolist()
            few = places if rows is None else rows[ended].tolist()
            for at, observation in zip(places, buffers.final_observations.rows(few)):  # noqa: B905 (it costs time)
                finals[at] = observation
            last = buffers.final_infos.batch_few(len(ended), places, few) if len(few) < 6 else None
            last = buffers.final_infos.batch(rows, ended) if last is None else last
            if last and not self._own_keys.isdisjoint(last):
                last = self._with_own_keys_free(last)
            infos["final_obs"], infos["_final_obs"] = finals, ended
            infos["final_info"], infos["_final_info"] = last, ended.copy()
        if self.agents is not None:  # An env that a mask left out has no infos, but its agents are still there.
            np.logical_not(infos.get("alive", False), out=buffers.actions.absent, where=infos.get("_alive", False))
            infos["alive"], infos["_alive"] = ~buffers.actions.absent, np.ones(self.num_envs, np.bool_)
        if supervisor.restarts is not None:
            supervisor.states.set(envs, HELD)  # From here on, the last good rows are those that the policy keeps.
            moved = envs if type(envs) is range else envs.tolist()
            next_step, shown = not (self._same_step or self._manual), range(self._count) if rows is None else moved
            self.restarts = supervisor.restarts.report(moved, shown, next_step)
            if self.restarts is not None:
                infos["restarted"], infos["_restarted"] = self.restarts.restarted.copy(), self.restarts.restarted.copy()
        return infos

    def _with_own_keys_free(self, infos: dict[str, Any]) -> dict[str, Any]:
        for key in sorted(key for key in self._own_keys if key[0] != "_"):
            infos = set_aside(infos, key, batched=True)
        return infos

    def _refuse_ended(self, envs: np.ndarray | None) -> None:
        """Without autoreset, raise if one of these envs, or of all, has ended."""
        flags = self._supervisor.buffers.flags[:, :: self._spec.rows_per_env]
        if any_true(flags := flags if envs is None else flags[:, envs]):
            ended = np.flatnonzero(flags.any(0)) if envs is None else np.sort(envs[flags.any(0)])
            raise OrderError(
                f"Envs {ended.tolist()} have ended, and autoreset is disabled. "
                "Reset them with options={'reset_mask': mask}."
            )


def _difference(error: BaseException | None) -> WorkersDiffer | None:
    """The `WorkersDiffer` behind an error. A module that an env imports late is checked only when it is built."""
    while error is not None and not isinstance(error, WorkersDiffer):
        error = error.__cause__
    return error
