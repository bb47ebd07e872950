"""The one stepping loop, and the only autoreset code. Every back end and the pool run their envs in a `Shard`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
from gymnasium.vector import AutoresetMode

from envkit import snapshots
from envkit.vec.buffers import Buffers, Layout
from envkit.vec.infos import checked, record
from envkit.vec.parcels import seal, unseal
from envkit.vec.reports import BUILD, CALL, RESET, STEP, Failure, Job, Report, activity, read_activity
from envkit.vec.shipping import identity

Each = dict[int, Any]
_STRIDE = activity(1, STEP) - activity(0, STEP)
_FIRST = activity(0, STEP)


class Description(NamedTuple):
    """What the caller needs to know of a newly built env. Envs with one `identity` are one object."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None
    identity: Any


class Shard:
    """Some of the envs, and the code that moves them. Indices are always those of the whole vector env.

    Args:
        slots: The indices of its envs.
        mode: The autoreset mode.
        open_memory: Returns the block that the buffers live in, given its size.
    """

    def __init__(self, slots: range, mode: AutoresetMode, open_memory: Callable[[int], Any]) -> None:
        self._slots, self._open_memory = slots, open_memory
        self._same_step, self._next_step = mode is AutoresetMode.SAME_STEP, mode is AutoresetMode.NEXT_STEP
        self._envs: dict[int, gymnasium.Env[Any, Any]] = {}
        self._seeds: dict[int, int] = {}  # For an env's next reset, unless that brings its own.
        self._recipes: Each = {}  # For envs that are to be rebuilt when they are next needed.
        self._owed: Each = {}  # The last step of an episode whose env was lost, until it is delivered.
        self._endings: Each = {}  # The last step of an episode whose autoreset raised. A restart will owe it.
        self._activity: Any = [0]
        self._layout: Layout | None = None
        self.buffers: Buffers

    def run(self, job: Job) -> Report:
        """Do a job. Whatever an env raises comes back in the report."""
        values: list[tuple[int, Any]] = []
        finals: list[tuple[int, Any]] = []
        done, failure = job.indices, None
        try:
            getattr(self, job.method)(done, job.each, job.common, values, finals)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            index, phase = read_activity(self._activity[0] or activity(done[0], BUILD))
            done, failure = done[: done.index(index)], Failure.raised(index, phase, error)
        finally:
            self._activity[0] = 0
        if job.method not in ("step", "reset"):
            return Report(done, values, failure=failure)
        restarted = [index for index in done if self._owed.pop(index, None)] if self._owed else ()
        observations = self.buffers.observations
        parcels = [(index, observations.parcels[index]) for index in done] if observations.has_parcels else ()
        return Report(done, values, finals, parcels, restarted, failure)

    def running(self) -> int:
        """The activity code of this moment. Another thread may ask."""
        return self._activity[0]

    def close(self) -> None:
        """Close every env. One that raises gets a warning, and does not stop the others."""
        for index in list(self._envs):
            self._discard(index)
        if self._layout is not None:
            self._layout = None
            for view in (self._activity, self._rewards, self._terminated, self._truncated):
                view.release()
            self._activity = [0]
            self.buffers.release()

    # Each method below is a job's, and takes its fields and the two lists of its report.

    def step(self, indices: Sequence[int], parcels: Each | None, codes: str, infos: Any, finals: Any) -> None:
        envs, owed, posted, write = self._envs, self._owed, self._activity, self.buffers.observations.write
        rewards, terminated, truncated = self._rewards, self._terminated, self._truncated
        same_step, next_step = self._same_step, self._next_step
        posted[0] = _FIRST + _STRIDE * indices[0]
        for index, action in zip(indices, self.buffers.actions.read(indices, codes, parcels), strict=False):
            posted[0] = _FIRST + _STRIDE * index
            if next_step and (terminated[index] or truncated[index]):
                self.reset((index,), None, None, infos, finals)
                continue
            result = owed[index] if owed and index in owed else envs[index].step(action)
            try:
                observation, rewards[index], terminated[index], truncated[index], info = result
            except (TypeError, ValueError) as error:
                raise TypeError(
                    "step must return five values: an observation, a number as the reward, two bools and an info "
                    f"({error})."
                ) from None
            write(index, observation)
            if same_step and (terminated[index] or truncated[index]):
                final = seal(observation, "The observation"), seal(checked(info or {}), "The info")
                try:
                    entry = self._start_episode(index, None, None)
                except Exception:  # The episode did end. If the env is restarted, that is still what to report.
                    self._endings[index] = unseal(final[0]), *result[1:4], unseal(final[1])
                    raise
                finals.append((index, final))
                if entry:
                    infos.append((index, entry))
            elif info:
                infos.append((index, record(info)))

    def reset(self, indices: Sequence[int], seeds: Each | None, options: Any, infos: Any, finals: Any) -> None:
        for index in indices:
            self._activity[0] = activity(index, RESET)
            self._endings.pop(index, None)
            own_options = None if options is None else unseal(seal(unseal(options), "options"))
            entry = self._start_episode(index, seeds[index] if seeds else None, own_options)
            self._rewards[index], self._terminated[index], self._truncated[index] = 0.0, False, False
            if entry:
                infos.append((index, entry))

    def build(self, indices: Sequence[int], recipes: Each, _: None, values: Any, finals: Any) -> None:
        for index in indices:
            self._activity[0] = activity(index, BUILD)
            factory, seed = recipes[index]
            env = self._build(index, factory)
            if seed is not None:
                self._seeds[index] = seed
            who = identity(env, factory)
            found = env.observation_space, env.action_space, dict(env.metadata or {}), env.render_mode, who
            values.append((index, seal(found, "The env's spaces or metadata")))

    def attach(self, indices: Sequence[int], _: None, layout: Any, values: Any, finals: Any) -> None:
        shape: Layout = unseal(layout)
        self.buffers = buffers = Buffers(shape, self._open_memory(shape.size()))
        # Memoryviews take single items faster than arrays do, and refuse a reward of None.
        self._rewards: Any = buffers.rewards.data
        self._terminated: Any = buffers.terminated.data
        self._truncated: Any = buffers.truncated.data
        self._activity = buffers.activity[self._slots[0]].data
        self._layout = shape

    def rebuild(self, indices: Sequence[int], orders: Each, _: None, values: Any, finals: Any) -> None:
        """Give up these envs. Their episodes end as truncated, and new envs are built when they are needed."""
        for index in indices:
            self._activity[0] = activity(index, CALL)
            self._discard(index)
            self._recipes[index], seed, row = orders[index]
            owed = self._endings.get(index) or self._owed.get(index)
            row = unseal(row)
            self._load_row(index, row, seed)
            self._owed[index] = owed or (row and row[0], 0.0, False, True, {})

    def apply(self, indices: Sequence[int], arguments: Each | None, function: Any, values: Any, finals: Any) -> None:
        first_failure = None
        for index in indices:  # Every env gets the call even if one raises, as envs in other workers do.
            env = self._env(index, CALL)
            try:
                result = unseal(function)(env, *(unseal(arguments[index]) if arguments else ()))
                values.append((index, seal(result, "The result")))
            except Exception as error:
                first_failure = first_failure or (index, error)
        if first_failure:
            self._activity[0] = activity(first_failure[0], CALL)
            raise first_failure[1]

    def snapshot(self, indices: Sequence[int], _: None, __: None, values: Any, finals: Any) -> None:
        for index in indices:
            state = {
                "env": snapshots.snapshot(self._env(index, CALL)),
                "seed": self._seeds.get(index),
                "owed": self._owed.get(index),
            }
            values.append((index, seal(state, "The snapshot")))

    def restore(self, indices: Sequence[int], states: Each, _: None, values: Any, finals: Any) -> None:
        for index in indices:
            env = self._env(index, CALL)
            state = unseal(states[index])
            snapshots.restore(env, state["env"])
            self._load_row(index, state["row"], state["seed"])
            if state["owed"]:
                self._owed[index] = copy.deepcopy(state["owed"])

    def _start_episode(self, index: int, seed: int | None, options: Any) -> Any:
        """Reset one env and write its observation. Returns its info's record, or None for an empty info."""
        env = self._env(index, RESET)
        planned = self._seeds.get(index)
        if seed is None and planned is None and options is None:
            observation, info = env.reset()
        else:
            observation, info = env.reset(seed=planned if seed is None else seed, options=options)
        if planned is not None:  # Only now: if the reset had raised, the next one would still need it.
            del self._seeds[index]
        self.buffers.observations.write(index, observation)
        return record(info) if info else None

    def _env(self, index: int, phase: int) -> gymnasium.Env[Any, Any]:
        """One env, about to be used in `phase`."""
        if index in self._recipes:
            self._activity[0] = activity(index, BUILD)
            factory, attributes = self._recipes[index]
            env = self._build(index, factory)
            if self._layout is not None and (env.observation_space, env.action_space) != self._layout[:2]:
                raise ValueError("The rebuilt env has other spaces than the one that it replaces.")
            for name, value in attributes.items():
                env.set_wrapper_attr(name, copy.deepcopy(unseal(value)[0]))
            del self._recipes[index]
        self._activity[0] = _FIRST + _STRIDE * index + phase
        return self._envs[index]

    def _build(self, index: int, factory: Callable[[], Any]) -> gymnasium.Env[Any, Any]:
        env = factory()
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"The env function must return a gymnasium.Env, but it returned {env!r:.80}.")
        self._envs[index] = env
        return env

    def _discard(self, index: int) -> None:
        env = self._envs.pop(index, None)
        try:
            if env is not None:
                env.close()
        except Exception as error:
            warnings.warn(f"Env {index} raised in close: {error!r}", RuntimeWarning, stacklevel=1)

    def _load_row(self, index: int, row: Any, seed: int | None) -> None:
        self.buffers.set_row(index, row)
        for pending in (self._owed, self._endings, self._seeds):
            pending.pop(index, None)
        if seed is not None:
            self._seeds[index] = seed
