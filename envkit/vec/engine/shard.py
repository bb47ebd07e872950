"""The one stepping loop, and the only autoreset code. Every back end runs its envs in a `Shard`."""

import contextlib
import copy
import functools
import itertools
import pickle
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envkit import snapshots
from envkit.logs import same_start
from envkit.multi import rows as parallel
from envkit.vec import isolation
from envkit.vec.engine import calls, compatibility
from envkit.vec.engine.commands import Command, Failure, Phase, Result
from envkit.vec.engine.idleness import IdleMeter
from envkit.vec.memory.buffers import Buffers
from envkit.vec.memory.rows import AgentRows, Rows
from envkit.vec.memory.states import CALL, SENT, SLAB, States
from envkit.vec.registry import identity
from envkit.vec.serialization import IMMUTABLE, Packed, pack, unpack, unpack_copy

Env = gymnasium.Env[Any, Any]
Factory = Callable[[], Any]
INDEX, PHASE, COUNT = range(3)  # The words in which a shard posts its `Activity`.
_IDLE, _STEP, _RESET, _CALL = map(int, (Phase.IDLE, Phase.STEP, Phase.RESET, Phase.CALL))
_SAME_STEP, _NEXT_STEP = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP  # A look-up on the class costs time.
_WRITTEN: Any = object()


class Replacement(NamedTuple):
    """How to replace a failed env: its `Settings`, and the last observation and flags that the caller saw."""

    mode: AutoresetMode | None
    seed: int | None
    options: Packed
    row: Packed
    attributes: dict[str, Packed]
    statistics: Packed
    started: bool


class ShardSpec(NamedTuple):
    """What a shard starts from.

    Attributes:
        in_pool: Whether the caller may want one env's result before the others'.
        restarts: Whether failed envs are replaced.
        buffers: The packed `BufferSpec`, if the shard replaces a lost one. Then each env has one of `replacements`.
    """

    indices: range
    in_pool: bool
    restarts: bool
    buffers: Packed
    replacements: Mapping[int, Replacement]


class Link(NamedTuple):
    """How a shard reaches the caller.

    Attributes:
        activity: Three words that the caller can read.
        open_buffers: Takes the packed `BufferSpec`.
        send: Takes a result.
        states: The envs' states, if steps are flagged.
        finish: Marks envs DONE, and wakes the caller if it waits for them.
        eager: Whether to do that for each env at once, for a pool that may want it before the shard's others.
        mail: Containers. While one holds anything, a step is answered with a message.
        in_caller: Whether Ctrl-C and the program's signal handlers can interrupt the shard.
    """

    activity: Any
    open_buffers: Callable[[Packed], Buffers]
    send: Callable[[Result], Any]
    states: States | None = None
    finish: Any = None
    eager: bool = False
    mail: Sequence[Any] = ()
    in_caller: bool = False


class _RestartStep(NamedTuple):
    """The step to report for a restarted env. If it is no placeholder, only its autoreset is left to do."""

    step: tuple[Any, ...]
    placeholder: bool


class Shard:
    """The envs of one process or thread, and the code that moves them."""

    def __init__(self, spec: ShardSpec, factories: Mapping[int, Factory], link: Link) -> None:
        self._spec, self._factories, self._link, self._activity = spec, factories, link, link.activity
        self._mode: AutoresetMode | None = None  # It comes with each reset or restore.
        self._envs: dict[int, Env] = {}
        self._seeds: dict[int, int | None] = {}  # For each env's next reset, unless that brings its own.
        self._options: dict[int, Packed] = {}  # For every reset that brings none.
        self._ended: set[int] = set()  # In next-step mode, the envs whose next step is a reset.
        self._replacements: dict[int, Replacement] = {}
        self._unreset: set[int] = set()  # The replacements of envs that had been reset, until they are too.
        self._restart_steps: dict[int, _RestartStep] = {}
        self._failed_autoresets: dict[int, tuple[Any, ...]] = {}
        self._meter = IdleMeter() if len(spec.indices) > 1 and not spec.replacements else None
        self._news: dict[str, Any] = {}  # The attributes of the next result.
        self._published = 0  # How many envs of the step under way the caller has been given.
        self._words: Any = link.states and link.states.words
        self._loop: Callable[..., None] | None = None  # `_step`, as it is best called now.
        if spec.buffers is not None:
            self._attach(spec.indices[0], spec.buffers)
        for index, replacement in spec.replacements.items():
            self._rebuild(index, replacement)

    def step_flagged(self, indices: Sequence[int]) -> None:
        """Step or call envs whose state is GO. Mark them DONE or, if there is more to say, send a message."""
        link: Any = self._link
        try:
            if size := self._words[CALL]:
                self._call(indices, pickle.loads(link.states.call[:size]), None, True)
            else:
                (self._loop or self._choose_loop())(self, indices, link.eager)
        except BaseException as error:
            self._fail(error)
        if self._published:
            indices, self._published = indices[self._published :], 0
        if indices and (self._news or any(link.mail)):
            link.states.set(indices, SENT)  # First: once the caller has the result, it may flag the next step.
            self._answer(Command("step", indices))
        else:
            self._activity[PHASE] = _IDLE
            link.finish(indices)

    def run(self, command: Command) -> None:
        """Do a command and answer it. Whatever an env raises goes into the result."""
        activity = self._activity
        activity[INDEX], activity[PHASE], activity[COUNT] = command.indices[0], _CALL, activity[COUNT] + 1
        try:
            self._do(command)
        except BaseException as error:
            self._fail(error)
        self._answer(command)

    def env(self, index: int) -> Env:
        """One env, fit to be called.

        A replacement is reset with the seed of its next episode. That episode starts with a reset of its own, so what
        the caller steps is the same whether it called the env meanwhile or not.
        """
        if index in self._unreset:
            self._reset_env(index)
            self._activity[PHASE] = _CALL
        return self._envs[index] if index in self._envs else self._built(index, _CALL)

    def _choose_loop(self) -> Callable[..., None]:
        self._loop = isolation.batched(Shard._step, self._envs.values(), len(self._spec.indices))
        return self._loop

    def _step(self, indices: Sequence[int], eager: bool) -> None:
        envs, activity, rows, rewards, terminations, truncations, vectors, write_observation, write_info = self._at_hand
        unusual = self._ended | self._restart_steps.keys() if self._ended or self._restart_steps else ()
        step: Any
        activity[INDEX], activity[PHASE], activity[COUNT] = indices[0], _STEP, activity[COUNT] + 1
        if self._meter:
            self._meter.start()
        for index, action in zip(indices, rows.read_actions(indices)):  # noqa: B905 (it costs time)
            activity[INDEX] = index
            step = envs[index].step(action) if index not in unusual else self._unusual_step(index)
            if step is not _WRITTEN:
                try:
                    observation, reward, terminated, truncated, info = step
                    rewards[index], terminations[index], truncations[index] = reward, terminated, truncated
                except (TypeError, ValueError) as error:
                    raise compatibility.bad_step(step, error) from None
                if not ((terminated or truncated) and self._end_episode(index, step)):
                    if vectors is not None and type(observation) is ndarray:
                        try:
                            vectors[index][:] = observation
                        except ValueError:
                            write_observation(index, observation)
                    else:
                        write_observation(index, observation)
                    if info or rows.info_ids[index]:
                        write_info(index, info)
            if eager and not (self._news or any(self._link.mail)):  # Else a message must go with it.
                self._published += 1
                self._link.finish((index,))
        if self._slab_copies and (slab := self._words[SLAB]):
            for target, source in self._slab_copies[slab - 1]:
                target[...] = source
        if self._meter and (waits := self._meter.stop(len(indices))) is not None:
            self._meter = None
            if waits:
                self._news["mostly_waits"] = True

    def _end_episode(self, index: int, step: tuple[Any, ...]) -> bool:
        """Returns whether the env was reset, so that its rows show the next episode."""
        if self._mode is _NEXT_STEP:
            self._ended.add(index)
        elif self._mode is _SAME_STEP:
            self._rows.write_final_observation(index, step[0])
            self._rows.write_final_info(index, step[4])
            self._autoreset(index, step)
            return True
        return False

    def _unusual_step(self, index: int) -> tuple[Any, ...]:
        """The step of an env that has ended or was restarted, or `_WRITTEN` if this has written its rows."""
        if index in self._ended:
            self._reset(index, self._mode)
            self._activity[PHASE] = _STEP
            return _WRITTEN
        step, placeholder = self._restart_steps[index]
        if not placeholder:
            self._rows.rewards[index], self._rows.terminated[index], self._rows.truncated[index] = step[1:4]
            self._autoreset(index, step)
        self._news.setdefault("restarted", {})[index] = self._restart_steps.pop(index).placeholder
        return step if placeholder else _WRITTEN

    def _autoreset(self, index: int, step: tuple[Any, ...]) -> None:
        try:
            self._start_episode(index)
        except BaseException:  # The episode did end. If the env is restarted, that is still what to report.
            if not self._news.get("restarted", {}).pop(index, False):
                self._failed_autoresets[index] = step
            raise
        self._activity[PHASE] = _STEP

    def _reset(self, index: int, mode: AutoresetMode | None, seed: int | None = None, options: Packed = None) -> None:
        self._mode = mode
        self._failed_autoresets.pop(index, None)
        self._start_episode(index, seed, options)
        self._rows.rewards[index], self._rows.terminated[index], self._rows.truncated[index] = 0.0, False, False
        self._ended.discard(index)
        if self._restart_steps.pop(index, None):
            self._news.setdefault("restarted", {})[index] = False

    def _start_episode(self, index: int, seed: int | None = None, options: Packed = None) -> None:
        observation, info = self._reset_env(index, seed, options)
        self._seeds[index] = None  # Only now: if the reset had raised, the next one would still need it.
        self._rows.write_observation(index, observation)
        self._rows.write_info(index, info)

    def _reset_env(self, index: int, seed: int | None = None, options: Packed = None) -> tuple[Any, Any]:
        self._activity[PHASE] = _RESET
        env = self._envs[index] if index in self._envs else self._built(index, _RESET)
        seed = self._seeds.get(index) if seed is None else seed
        options = options or self._options.get(index)
        if seed is None and options is None:
            result = env.reset()
        else:
            result = env.reset(seed=seed, options=options and unpack_copy(options)[0])
        self._unreset.discard(index)
        return result

    def _built(self, index: int, phase: int) -> Env:
        """One env, about to be used in `phase`. It is built if it is new or was lost."""
        self._activity[INDEX] = index
        if index not in self._envs:
            self._activity[PHASE] = Phase.BUILD
            replacement = self._replacements.get(index)
            with contextlib.nullcontext() if replacement is None else same_start():
                env = parallel.as_env(self._factories[index]())
            if replacement is not None:
                compatibility.check_rebuilt(env, self._buffers.spec)
                for name, value in replacement.attributes.items():
                    env.set_wrapper_attr(name, unpack_copy(value)[0])
                calls.put_statistics(env, unpack_copy(replacement.statistics))
            self._envs[index] = env
        self._activity[PHASE] = phase
        return self._envs[index]

    def _do(self, command: Command) -> None:
        job, indices, arguments, own, _ = command
        if job == "call":
            self._call(indices, arguments, own, False)
        elif job == "step":
            for (objects,) in (own or {}).values():
                self._buffers.actions.objects.update(objects)
            (self._loop or self._choose_loop())(self, indices, False)
        elif job == "catch_up":  # Its answer shows that all which an error or Ctrl-C left behind is over.
            self._news.clear()
        else:
            self._loop, method = None, getattr(self, f"_{job}")  # It may seed or replace an env.
            for index in indices:
                self._activity[INDEX] = index
                if (value := method(index, *arguments, *(own[index] if own else ()))) is not None:
                    self._news.setdefault("values", {})[index] = value

    def _set_options(self, index: int, options: Packed) -> None:
        self._options[index] = options

    def _call(self, indices: Sequence[int], call: tuple[Any, ...], own: Any, flagged: bool) -> None:
        function, arguments, activity = getattr(calls, call[0]), call[1], self._activity
        plain = type(arguments) is tuple and IMMUTABLE.issuperset(map(type, arguments)) and not own
        activity[PHASE], activity[COUNT] = _CALL, activity[COUNT] + 1
        for index in indices:  # Every env gets the call even if one raises, as envs in other workers do.
            activity[INDEX] = index
            env = self.env(index) if self._replacements else self._envs[index]
            try:
                given = arguments if plain else unpack_copy(arguments) + (unpack_copy(own[index][0]) if own else ())
                value = isolation.apply(env, functools.partial(function, *given))
                if flagged:
                    self._buffers.final_infos.write(index, {"value": value}, "The result")
                else:
                    self._news.setdefault("values", {})[index] = pack(value, "The result")
            except Exception as error:
                self._fail(error)
            if self._spec.restarts:
                self._report_statistics(index)

    def _report_statistics(self, index: int) -> None:
        statistics = calls.frozen_statistics(self._envs[index])
        self._news.setdefault("statistics", {})[index] = pack(statistics, "The statistics")

    def _build(self, index: int, seed: int | None, options: Packed) -> Packed:
        self._seeds[index], self._options[index] = seed, options
        env = self._built(index, Phase.BUILD)
        found = compatibility.describe(env, identity(parallel.inside(env), self._factories[index]))
        return pack(found, "The env's spaces or metadata")

    def _attach(self, index: int, spec: Packed) -> None:
        if index != self._spec.indices[0]:
            return
        self._buffers = buffers = self._link.open_buffers(spec)
        self._rows = rows = Rows(buffers, self._spec.indices) if buffers.spec.agents is None else AgentRows(buffers)
        arrays = rows.rewards, rows.terminated, rows.truncated, rows.vectors
        self._at_hand = self._envs, self._activity, rows, *arrays, rows.write_observation, rows.write_info
        own = buffers.spec.rows(self._spec.indices)
        part, homes = slice(own[0], own[-1] + 1), buffers.observations.arrays
        self._slab_copies = [
            [(array[part], home[part]) for array, home in zip(buffers.slab_arrays(slab), homes, strict=True)]
            for slab in buffers.slabs
        ]

    def _rebuild(self, index: int, replacement: Replacement) -> None:
        """Give up an env. Its episode ends as truncated, and a new env is built when it is next needed."""
        ending, row = self._failed_autoresets.get(index), unpack(replacement.row)
        self._go_on_from(index, replacement.mode, replacement.seed, replacement.options, row)
        placeholder = (row and row[0], 0.0, False, True, self._rows.no_info)
        self._restart_steps[index] = _RestartStep(ending or placeholder, placeholder=ending is None)
        self._replacements[index] = replacement
        if replacement.started:
            self._unreset.add(index)
        self._discard(index)

    def _snapshot(self, index: int) -> Packed:
        env, owed = snapshots.snapshot(self.env(index)), self._restart_steps.get(index)
        return pack({"env": env, "seed": self._seeds.get(index), "owed": owed and owed.step}, "The snapshot")

    def _check(self, index: int, packed: Packed) -> None:
        snapshots.check_fit(self._built(index, _CALL), unpack(packed)["env"])

    def _restore(self, index: int, mode: AutoresetMode, packed: Packed) -> None:
        snapshots.restore(self._built(index, _CALL), (state := unpack(packed))["env"])
        self._go_on_from(index, mode, state["seed"], state["options"], state["row"])
        if state["owed"]:
            self._restart_steps[index] = _RestartStep(copy.deepcopy(state["owed"]), placeholder=True)
        if self._spec.restarts:
            self._report_statistics(index)

    def _go_on_from(self, index: int, mode: AutoresetMode | None, seed: int | None, options: Packed, row: Any) -> None:
        self._mode, self._seeds[index], self._options[index] = mode, seed, options
        self._restart_steps.pop(index, None)
        self._failed_autoresets.pop(index, None)
        self._unreset.discard(index)
        self._ended.discard(index)
        if mode is _NEXT_STEP and row is not None and np.any(row[1:]):
            self._ended.add(index)

    def _close(self, index: int) -> None:
        self._discard(index)
        for name in ("_buffers", "_rows", "_at_hand", "_slab_copies"):
            vars(self).pop(name, None)

    def _discard(self, index: int) -> None:
        if (env := self._envs.pop(index, None)) is not None:
            self._activity[INDEX], self._activity[PHASE] = index, Phase.CLOSE
            try:
                env.close()
            except Exception as error:
                self._news.setdefault("warnings", []).append(f"Env {index} raised in close: {error!r}")

    def _fail(self, error: BaseException) -> None:
        """Blame the running env, unless the error interrupted it from outside."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        from_outside = self._link.in_caller and (isinstance(error, KeyboardInterrupt) or _has_signal_handler(frames))
        for frame in frames[1:]:
            if frame.f_code is Shard._step.__code__:
                frame.clear()  # A kept error must not keep the shared memory alive.
                len(frame.f_locals)  # Before Python 3.13, this refreshes the frame's own copy of them.
        if from_outside:
            raise error
        self._news.setdefault("failure", Failure.raised(self._activity[INDEX], Phase(self._activity[PHASE]), error))

    def _answer(self, command: Command) -> None:
        result, indices = Result(command.ticket, **self._news), command.indices
        self._news.clear()
        if (failure := result.failure) is not None:
            stop = indices.index(failure.index) if failure.index in indices else 0
            result.undone, indices = command.only(indices[stop:]), indices[:stop]
        if command.moves:
            result.done = indices
        self._activity[PHASE] = _IDLE
        self._link.send(result)


def _has_signal_handler(frames: Sequence[Any]) -> bool:
    """A handler is the only function that is given the very frame that it runs on top of."""
    for outer, inner in itertools.pairwise(frames):
        values = list(inner.f_locals.values())
        if any(value is outer or (type(value) is tuple and any(item is outer for item in value)) for value in values):
            return True
    return False
