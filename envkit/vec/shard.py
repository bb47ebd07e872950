"""The one stepping loop, and the only autoreset code. Every back end and the pool run their envs in a `Shard`."""

from __future__ import annotations

import copy
import itertools
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy import ndarray

from envkit import snapshots
from envkit.multi import rows as parallel
from envkit.vec import commands as c
from envkit.vec import compatibility, isolation
from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Failure, Phase, Request, Result
from envkit.vec.registry import identity
from envkit.vec.rows import AgentRows, Rows
from envkit.vec.serialization import Packed, pack, unpack, unpack_copy

Env = gymnasium.Env[Any, Any]
INDEX, PHASE = range(2)  # The words of `Shard.activity`.
_IDLE, _STEP = int(Phase.IDLE), int(Phase.STEP)


@dataclass
class ShardSpec:
    """What a shard starts from. Each dict is by env.

    Attributes:
        seeds: For each env's next reset, unless that brings its own.
        options: For every reset that brings none.
        buffers: The packed `BufferSpec`, if that is known already, as it is when a lost worker is replaced.
    """

    indices: Sequence[int]
    mode: AutoresetMode
    factories: dict[int, Callable[[], Any]]
    seeds: dict[int, int | None] = field(default_factory=dict)
    options: dict[int, Packed] = field(default_factory=dict)
    buffers: Packed = None


class _RestartStep(NamedTuple):
    """The step to report for a restarted env. If it is no placeholder, only its autoreset is left to do."""

    step: tuple[Any, ...]
    placeholder: bool


class Shard:
    """Some of the envs, and the code that moves them.

    Args:
        spec: Its envs.
        activity: Two shared words, in which it posts the env that it is running and the `Phase`.
        open_memory: Returns the block that the buffers live in, given its size.
        in_caller: Whether Ctrl-C and the program's signal handlers can interrupt it.
    """

    def __init__(self, spec: ShardSpec, activity: Any, open_memory: Callable[[int], Any], in_caller: bool) -> None:
        self._spec, self._activity, self._open_memory, self._in_caller = spec, activity, open_memory, in_caller
        self._same_step, self._next_step = spec.mode is AutoresetMode.SAME_STEP, spec.mode is AutoresetMode.NEXT_STEP
        self._envs: dict[int, Env] = {}
        self._seeds, self._options = dict(spec.seeds), dict(spec.options)
        self._ended: set[int] = set()  # In next-step mode, the envs whose next step is a reset.
        self._rebuilds: dict[int, c.Rebuild] = {}
        self._restart_steps: dict[int, _RestartStep] = {}
        self._failed_autoresets: dict[int, tuple[Any, ...]] = {}
        self._result = Result(0)
        self._buffers: Buffers | None = None
        if spec.buffers is not None:
            self._attach(unpack(spec.buffers))

    def run(self, request: Request) -> Result:
        """Do a command. Whatever an env raises comes back in the result."""
        command = request.command
        self._activity[INDEX], self._activity[PHASE] = command.indices[0], Phase.CALL
        try:
            for index, order in (request.rebuilds or {}).items():
                self._retire(index, order)
            self._do(command)
        except BaseException as error:
            self._fail(error)
        return self._finish(request.ticket)

    def step_all(self, ticket: int, dtypes: str, slab: int) -> Result | None:
        """The ordinary step. Returns None if everything went into the buffers, so that no message is needed.

        Args:
            ticket: For the result.
            dtypes: Those of the actions.
            slab: The number of a slab that is to get a copy of the observations, or 0.
        """
        try:
            self._step(self._spec.indices, dtypes, None)
            if slab:
                for target, source in self._slab_copies[slab - 1]:
                    target[...] = source
        except BaseException as error:
            self._fail(error)
        result = self._result
        if result.failure or result.restarted or any(self._unshared):
            return self._finish(ticket)
        self._activity[PHASE] = _IDLE
        return None

    def env(self, index: int, phase: Phase | None = Phase.CALL) -> Env:
        """One env, about to be used in `phase`. It is built if it is new or was lost."""
        if phase is None and index in self._envs:  # For `VecEnv.envs`, which may be read during a step.
            return self._envs[index]
        self._activity[INDEX] = index
        if index not in self._envs:
            self._activity[PHASE] = Phase.BUILD
            env = parallel.as_env(self._spec.factories[index]())
            if self._buffers is not None:
                compatibility.check_rebuilt(env, self._buffers.spec)
            for name, value in self._rebuilds[index].attributes.items() if index in self._rebuilds else ():
                env.set_wrapper_attr(name, unpack_copy(value)[0])
            self._envs[index] = env
        self._activity[PHASE] = phase or _IDLE
        return self._envs[index]

    def _step(self, indices: Sequence[int], dtypes: str, objects: dict[int, Any] | None) -> None:
        envs, rows, activity = self._envs, self._rows, self._activity
        rewards, terminations, truncations = rows.rewards, rows.terminated, rows.truncated
        vectors, info_ids = rows.vectors, rows.info_ids
        unusual = self._ended | self._restart_steps.keys() if self._ended or self._restart_steps else ()
        step: Any
        activity[INDEX], activity[PHASE] = indices[0], _STEP
        for index, action in zip(indices, rows.read_actions(indices, dtypes, objects)):  # noqa: B905 (it costs time)
            activity[INDEX] = index
            if index not in unusual:
                step = envs[index].step(action)
            elif (step := self._unusual_step(index)) is None:
                continue
            try:
                observation, reward, terminated, truncated, info = step
                rewards[index], terminations[index], truncations[index] = reward, terminated, truncated
            except (TypeError, ValueError) as error:
                raise compatibility.bad_step(step, error) from None
            if terminated or truncated:
                if self._same_step:
                    rows.write_final_observation(index, observation)
                    rows.write_final_info(index, info)
                    self._autoreset(index, step)
                    continue
                if self._next_step:
                    self._ended.add(index)
            if stored := vectors is not None and type(observation) is ndarray:
                try:
                    vectors[index][:] = observation
                except ValueError:
                    stored = False
            if not stored:
                rows.write_observation(index, observation)
            if info:
                rows.write_info(index, info)
            elif info_ids[index]:
                info_ids[index] = 0

    def _unusual_step(self, index: int) -> tuple[Any, ...] | None:
        """The step of an env that has ended or was restarted, or None if this has written its rows."""
        if index in self._ended:
            self._reset(index, None, None, None)
            self._activity[PHASE] = _STEP
            return None
        step, placeholder = self._restart_steps[index]
        if not placeholder:
            self._rows.rewards[index], self._rows.terminated[index], self._rows.truncated[index] = step[1:4]
            self._autoreset(index, step)
        self._result.restarted[index] = self._restart_steps.pop(index).placeholder
        return step if placeholder else None

    def _autoreset(self, index: int, step: tuple[Any, ...]) -> None:
        try:
            self._start_episode(index, None, None, None)
        except BaseException:  # The episode did end. If the env is restarted, that is still what to report.
            if not self._result.restarted.pop(index, False):
                self._failed_autoresets[index] = step
            raise
        self._activity[PHASE] = _STEP

    def _reset(self, index: int, seed: int | None, options: Packed, fallback: Packed) -> None:
        self._failed_autoresets.pop(index, None)
        self._start_episode(index, seed, options, fallback)
        self._rows.rewards[index], self._rows.terminated[index], self._rows.truncated[index] = 0.0, False, False
        self._ended.discard(index)
        if self._restart_steps.pop(index, None):
            self._result.restarted[index] = False

    def _start_episode(self, index: int, seed: int | None, options: Packed, fallback: Packed) -> None:
        env = self.env(index, Phase.RESET)
        seed = self._seeds.get(index) if seed is None else seed
        options = self._options.get(index) if options is None else options
        if seed is None and options is None and fallback is None:
            observation, info = env.reset()
        else:
            observation, info = env.reset(seed=seed, options=unpack_copy(options or fallback or (None,))[0])
            self._seeds[index] = None  # Only now: if the reset had raised, the next one would still need it.
        self._rows.write_observation(index, observation)
        self._rows.write_info(index, info)

    def _do(self, command: c.Command) -> None:
        match command:
            case c.Step(indices, dtypes, objects):
                self._step(indices, dtypes, objects)
            case c.Reset(indices, seeds, options, fallback):
                for index in indices:
                    self._reset(index, seeds[index], options, fallback)
            case c.Apply(indices, function, arguments):
                self._apply(indices, function, arguments)
            case c.SetOptions(_, options):
                self._options.update(options)
            case c.Build(indices):
                for index in indices:
                    env = self.env(index, Phase.BUILD)
                    found = compatibility.describe(env, identity(parallel.inside(env), self._spec.factories[index]))
                    self._result.values[index] = pack(found, "The env's spaces or metadata")
            case c.Attach(_, spec):
                self._attach(unpack(spec))
            case c.Snapshot(indices):
                for index in indices:
                    self._result.values[index] = pack(self._save(index), "The snapshot")
            case c.Restore(indices, states, check_only):
                for index in indices:
                    self._load(index, unpack(states[index]), check_only)
            case c.Close():
                self._close()

    def _apply(self, indices: Sequence[int], function: Packed, arguments: dict[int, Packed] | None) -> None:
        first_failure = None
        for index in indices:  # Every env gets the call even if one raises, as envs in other workers do.
            env = self.env(index)
            try:
                value = isolation.apply(env, unpack(function), *(unpack_copy(arguments[index]) if arguments else ()))
                self._result.values[index] = pack(value, "The result")
            except Exception as error:
                self._fail(error)
                first_failure = first_failure or self._result.failure
        self._result.failure = first_failure

    def _attach(self, spec: BufferSpec) -> None:
        self._buffers = buffers = Buffers(spec, self._open_memory(Buffers(spec, None).size))
        self._rows = Rows(buffers, self._spec.indices) if spec.agents is None else AgentRows(buffers)
        self._unshared = [column.objects for column in buffers.columns]
        own = spec.rows(self._spec.indices)
        part, homes = slice(own[0], own[-1] + 1), buffers.observations.arrays
        self._slab_copies = [
            [(array[part], home[part]) for array, home in zip(buffers.slab_arrays(slab), homes, strict=True)]
            for slab in buffers.slabs
        ]

    def _retire(self, index: int, order: c.Rebuild) -> None:
        """Give up an env. Its episode ends as truncated, and a new env is built when it is next needed."""
        if index in self._rebuilds and self._rebuilds[index].serial == order.serial:
            return
        self._discard(index)
        ending, row = self._failed_autoresets.get(index), unpack(order.row)
        self._set_row(index, row, order.seed, order.options)
        if ending is None:
            self._restart_steps[index] = _RestartStep(
                (row and row[0], 0.0, False, True, self._rows.no_info), placeholder=True
            )
        else:
            self._restart_steps[index] = _RestartStep(ending, placeholder=False)
        self._rebuilds[index] = order

    def _save(self, index: int) -> dict[str, Any]:
        owed = self._restart_steps.get(index)
        return {"env": snapshots.snapshot(self.env(index)), "seed": self._seeds.get(index), "owed": owed and owed.step}

    def _load(self, index: int, state: dict[str, Any], check_only: bool) -> None:
        if check_only:
            snapshots.check_fit(self.env(index), state["env"])
            return
        snapshots.restore(self.env(index), state["env"])
        self._set_row(index, state["row"], state["seed"], state["options"])
        if state["owed"]:
            self._restart_steps[index] = _RestartStep(copy.deepcopy(state["owed"]), placeholder=True)

    def _set_row(self, index: int, row: Any, seed: int | None, options: Packed) -> None:
        assert self._buffers is not None
        self._buffers.set_row(index, row)
        self._seeds[index], self._options[index] = seed, options
        self._restart_steps.pop(index, None)
        self._failed_autoresets.pop(index, None)
        self._ended.discard(index)
        if self._next_step and row is not None and np.any(row[1:]):
            self._ended.add(index)

    def _discard(self, index: int) -> None:
        self._activity[INDEX], self._activity[PHASE] = index, Phase.CLOSE
        env = self._envs.pop(index, None)
        try:
            if env is not None:
                env.close()
        except Exception as error:
            self._result.warnings.append(f"Env {index} raised in close: {error!r}")

    def _close(self) -> None:
        for index in list(self._envs):
            self._discard(index)
        if self._buffers is not None:
            self._buffers.release()
            self._buffers = None
            vars(self._rows).clear()
            self._slab_copies = []

    def _fail(self, error: BaseException) -> None:
        """Blame the running env, unless the error interrupted it from outside."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        from_outside = self._in_caller and (isinstance(error, KeyboardInterrupt) or _has_signal_handler(frames))
        for frame in frames[1:]:
            if frame.f_code is Shard._step.__code__:
                frame.clear()  # A kept error must not keep the shared memory alive.
                len(frame.f_locals)  # Before Python 3.13, this refreshes the frame's own copy of them.
        if from_outside:
            self._finish(0)
            raise error
        self._result.failure = Failure.raised(self._activity[INDEX], Phase(self._activity[PHASE]), error)

    def _finish(self, ticket: int) -> Result:
        result, self._result = self._result, Result(0)
        result.ticket = ticket
        if self._buffers is not None:
            result.objects = self._buffers.take_objects()
        self._activity[PHASE] = _IDLE
        return result


def _has_signal_handler(frames: Sequence[Any]) -> bool:
    """A handler is the only function that is given the very frame that it runs on top of."""
    for outer, inner in itertools.pairwise(frames):
        values = list(inner.f_locals.values())
        if any(value is outer or (type(value) is tuple and any(item is outer for item in value)) for value in values):
            return True
    return False
