"""The lock-step vector env: check the input, start the shards, wait, and read the buffers."""

from __future__ import annotations

import copy as copying
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from envkit.checks import real_number, switch
from envkit.errors import SnapshotError
from envkit.introspection.freezing import TrainingSwitch
from envkit.outcomes.record import Moves
from envkit.vec import calls
from envkit.vec import commands as c
from envkit.vec.base import BaseVecEnv, EnvFns, Step
from envkit.vec.gymnasium_api import NoCallError, Options, OrderError, PendingCallError, Seeds, WaitTimeout
from envkit.vec.lending import Lender
from envkit.vec.serialization import pack
from envkit.vec.states import WAITING, State, exclusive
from envkit.vec.supervisor import DeadlinePassed

if TYPE_CHECKING:
    from typing_extensions import Unpack

_READY, _BROKEN = State.READY, State.BROKEN  # Looking a member up on its class costs time in a step.


class VecEnv(TrainingSwitch, BaseVecEnv, VectorEnv[Any, Any, np.ndarray]):
    """Envs that step together, on any back end, with the results of Gymnasium's `SyncVectorEnv`.

    Args:
        env_fns: One function for each env, which builds a Gymnasium env or a PettingZoo parallel env.
        workers: How many processes step envs. Default: one for each usable CPU. Never more than there are envs.
        copy: Return fresh observations. Otherwise they are views that hold until the next call.
        backend: "dummy" (all in this process), "subproc" (all in workers), "mixed" (this process steps some),
            "ray", or "auto", which never splits your own code between this process and workers.
        **options: Those below. Gymnasium's `autoreset_mode`, `context`, `max_concurrency`, `shared_memory` and `daemon`
            are accepted too.

    Keyword Args:
        autoreset (str): "same_step" (the default), "next_step", "disabled", or Gymnasium's enum.
        timeout (float): Seconds allowed for one step, reset or call of one env.
        on_error (str): "raise" (the default), or "restart" to rebuild envs that fail and go on.
        seed (int | list): Seeds for the first reset, in the forms that `reset` takes.
        reset_options (dict | Callable): The options of every reset that brings none, or a function from index to them.
        start_method (str): "spawn" (the default) starts each worker afresh, and so does "forkserver". "fork" copies
            this process.
        observation_mode (str | tuple): "same" (the default), "different" if bounds may differ between envs, or the
            batched and the single observation space.
        ray_options (dict): With backend="ray", each actor's resources and placement, and `start_timeout`.

    Attributes:
        backend (str): What was chosen: "dummy", "subproc", "mixed" or "ray".
        workers (int): How many processes step envs, counting this one if it does.
        agents (tuple | None): Each row's agent, or None for single-agent envs.
        restarts (Restarts | None): The rows of the latest step or reset that come from restarted envs.
    """

    def __init__(
        self,
        env_fns: EnvFns,
        workers: int | None = None,
        *,
        copy: bool = True,
        backend: str = "auto",
        **options: Unpack[Options],
    ) -> None:
        self.copy = switch("copy", copy)
        super().__init__(env_fns, workers, backend, options)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        buffers = self._supervisor.buffers
        self._lender = Lender(buffers) if buffers.slabs else None
        self._slab = 0
        self._manual = self.autoreset_mode is AutoresetMode.DISABLED
        self._state_after_call = State.NEW
        self.results = 0
        self._chosen: np.ndarray | None = None  # The rows of the latest call, if not all.
        self._resetting: np.ndarray | None = None  # Those that it only reset, if it can have reset any.
        self._absent: np.ndarray | None = None  # The agents that were absent before it.
        self._looks_back = self.autoreset_mode is AutoresetMode.NEXT_STEP or self.agents is not None

    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        """The space of a batch. It is made when first used, since a Box's bounds take four times a batch's memory."""
        if isinstance(self.observation_mode, tuple):
            return self.observation_mode[0]
        if self._differing_spaces is None:
            return batch_space(self.single_observation_space, self.num_envs)
        return batch_differing_spaces([each for each in self._differing_spaces for _ in range(self._spec.rows_per_env)])

    @exclusive
    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. An int gives env `i` the seed `seed + i`."""
        self._start_reset(seed, options)
        return self._finish_reset()

    @exclusive
    def step(self, actions: Any) -> Step:
        """Step every env. Bad `actions` raise ValueError before any env moves."""
        self._start_step(actions, None)
        return self._finish_step()

    @exclusive
    def step_masked(self, actions: Any, mask: Any) -> Step:
        """Step only the envs where `mask` is True, with their rows of `actions`.

        The other rows of the result hold those envs' last observations, a reward of 0, False flags and no infos.
        """
        self._start_step(actions, self._masked("mask", mask))
        return self._finish_step(np.asarray(mask))

    @exclusive
    def step_async(self, actions: Any) -> None:
        """Start a step with `actions`. Envs in workers move while the caller does something else."""
        self._start_step(actions, None)
        self._state = State.STEPPING

    @exclusive
    def step_wait(self, timeout: float | None = None) -> Step:
        """Finish the step that `step_async` started.

        After `timeout` seconds this raises `multiprocessing.TimeoutError`. The step goes on, so wait for it again.
        """
        return self._wait(State.STEPPING, timeout, self._finish_step)

    @exclusive
    def reset_async(self, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start a reset. `seed` and `options` are as for `reset`."""
        self._start_reset(seed, options)
        self._state = State.RESETTING

    @exclusive
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Finish the reset that `reset_async` started. `timeout` is as for `step_wait`."""
        return self._wait(State.RESETTING, timeout, self._finish_reset)

    @exclusive
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start `call(name, *args, **kwargs)` on every env."""
        function = pack(functools.partial(calls.call, name, args, kwargs), "The arguments", share=True)
        self._before_call()
        self._supervisor.submit(c.Apply(range(self._count), function))
        self._state_after_call, self._state = self._state, State.CALLING

    @exclusive
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish the call that `call_async` started. `timeout` is as for `step_wait`."""
        return self._wait(State.CALLING, timeout, lambda: self._values(range(self._count)))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    @exclusive
    def envkit_snapshot(self) -> dict[str, Any]:
        """The hook behind `envkit.snapshot`."""
        if self._state is State.BROKEN or self._state in WAITING:
            raise SnapshotError(f"Cannot take a snapshot now. {self._refusal()}")
        slots, supervisor = self._ask(c.Snapshot(range(self._count))), self._supervisor
        restarts, options = supervisor.restarts, copying.deepcopy(supervisor.options)
        return {
            "slots": [{**s, "row": supervisor.buffers.get_row(i), "options": options[i]} for i, s in enumerate(slots)],
            "started": self._state is State.READY,
            "absent": copying.copy(supervisor.buffers.actions.absent),
            "restarts": restarts and copying.deepcopy([restarts.seeds, restarts.counts, restarts.attributes]),
        }

    @exclusive
    def envkit_check(self, state: dict[str, Any]) -> None:
        """Refuse a snapshot unless it fits every env."""
        self._ask(c.Restore(range(self._count), self._packed_slots(state), check_only=True))

    @exclusive
    def envkit_restore(self, state: dict[str, Any]) -> None:
        """The hook behind `envkit.restore`."""
        supervisor, everyone, slots = self._supervisor, range(self._count), self._packed_slots(state)
        self._before_call()
        self._state = State.BROKEN
        self._run(c.Restore(everyone, slots))
        for index, slot in enumerate(state["slots"]):
            supervisor.buffers.set_row(index, slot["row"])
            supervisor.options[index] = copying.deepcopy(slot.get("options", supervisor.options[index]))
        if self.agents is not None:
            supervisor.buffers.actions.absent[:] = state["absent"]
        if (restarts := supervisor.restarts) is not None:
            restarts.forget()
            restarts.note_results(everyone, False, {})
            if state["restarts"]:
                restarts.seeds, restarts.counts, restarts.attributes = copying.deepcopy(state["restarts"])
        self._state = State.READY if state["started"] else State.NEW

    def latest_moves(self) -> Moves:
        """What the latest step or reset asked of each row."""
        plain = Moves.everyone(self.num_envs)
        if self._chosen is self._resetting is self._absent is self.restarts is None:
            return plain
        chosen = plain.moved if self._chosen is None else self._chosen
        reset = plain.reset if self._resetting is None else chosen & self._resetting
        moved = chosen & ~reset
        restarted, placeholder = self.restarts or (plain.restarted, plain.failed)
        return Moves(
            moved, reset, moved if self._absent is None else moved & ~self._absent, restarted, placeholder & moved
        )

    def cut_short(self) -> None:
        """Refuse steps and snapshots until a reset, because a wrapper did not finish with the latest result."""
        if self._state is State.READY:
            self._state = State.BROKEN

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs}, backend={self.backend!r}, workers={self.workers})"

    def _start_step(self, actions: Any, indices: Sequence[int] | None) -> None:
        supervisor = self._supervisor
        if self._state is not _READY:
            self._check_open()
            raise self._refusal()
        supervisor.check_alive()
        buffers = supervisor.buffers
        self._resetting = None
        if self._looks_back:
            self._resetting = buffers.terminated | buffers.truncated if not self._same_step else None
            self._absent = None if self.agents is None else buffers.actions.absent.copy()
        if indices is None and not self._manual and (write_all := buffers.actions.write_all):
            dtypes = write_all(actions)
        else:
            command = self._write_actions(actions, indices)
            dtypes = command.dtypes
            if indices is not None or command.objects is not None:
                self._state = _BROKEN
                supervisor.abandon()
                buffers.infos.ids.fill(0)
                supervisor.submit(command)
                return
        self._state = _BROKEN  # Until the results are out, so that an error or Ctrl-C anywhere leaves it so.
        self._slab = self._lender.free_slab() if self._lender is not None and self.copy else 0
        supervisor.start_step(dtypes, self._slab)

    def _finish_step(self, mask: np.ndarray | None = None) -> Step:
        supervisor = self._supervisor
        try:
            lent = supervisor.finish_step() and self._slab
        except DeadlinePassed:
            self._check_open()
            raise
        buffers = supervisor.buffers
        observations = self._lender.lend(lent) if lent else buffers.observations.batch(self.copy)  # type: ignore
        rewards, terminated, truncated = buffers.rewards.copy(), buffers.terminated.copy(), buffers.truncated.copy()
        if mask is not None:
            rewards, terminated, truncated = np.where(mask, rewards, 0.0), terminated & mask, truncated & mask
        ended = terminated | truncated if self._same_step and 1 in buffers.flags.tobytes() else None
        infos = self._infos(None, None if mask is not None and ended is not None and not ended.any() else ended)
        self._chosen = None if mask is None else mask.copy()
        self.results += 1
        self._state = _READY
        return observations, rewards, terminated, truncated, infos

    def _start_reset(self, seed: Seeds, options: dict[str, Any] | None) -> None:
        command, supervisor = self._parse_reset(seed, options), self._supervisor
        if self._state in WAITING or (self._state is not State.READY and len(command.indices) < self._count):
            raise (
                OrderError("Reset every env before resetting only some.")
                if self._state is State.NEW
                else self._refusal()
            )
        if self._state is State.BROKEN and supervisor.restarts is not None:
            supervisor.restarts.forget()
        self._state = State.BROKEN
        supervisor.abandon()
        if len(command.indices) < self._count:
            supervisor.buffers.infos.ids.fill(0)
        self._chosen = self._resetting = np.isin(np.arange(self.num_envs) // self._spec.rows_per_env, command.indices)
        self._submit_reset(command)

    def _finish_reset(self) -> tuple[Any, dict[str, Any]]:
        self._gather()
        self._supervisor.finished.clear()
        result = self._supervisor.buffers.observations.batch(self.copy), self._infos(None, None)
        self.results += 1
        self._state = State.READY
        return result

    def _wait(self, state: State, timeout: float | None, finish: Callable[[], Any]) -> Any:
        self._check_open()
        if self._state is not state:
            raise NoCallError(f"Call {state.value}_async() before {state.value}_wait().", state.value)
        if timeout is not None and timeout != math.inf:
            self._supervisor.deadline = time.monotonic() + real_number("timeout", timeout, 0)
        self._state = self._state_after_call if state is State.CALLING else State.BROKEN
        try:
            return finish()
        except DeadlinePassed:
            self._state = state
            raise WaitTimeout(
                f"The {state.value} did not finish within {timeout:g} s. Call {state.value}_wait() again, or close()."
            ) from None
        finally:
            self._supervisor.deadline = math.inf

    def _before_call(self) -> None:
        self._check_open()
        if self._state in WAITING:
            raise self._refusal()
        self._supervisor.abandon()

    def _refusal(self) -> OrderError:
        """Why the envs cannot step now."""
        if self._state in WAITING:
            name = self._state.value
            return PendingCallError(f"A {name} is under way. Call {name}_wait() first.", name)
        if self._state is State.NEW:
            return OrderError("Call reset() before step().")
        return OrderError(
            "The last step or reset did not finish, so the envs are out of step. Reset them all, or restore a snapshot."
        )

    def _packed_slots(self, state: dict[str, Any]) -> dict[int, Any]:
        options = self._supervisor.options  # They stay, if the snapshot is from before there were any.
        return {i: pack({"options": options[i], **slot}, "The snapshot") for i, slot in enumerate(state["slots"])}


class DummyVecEnv(VecEnv):
    """A `VecEnv` that steps every env in this process, one after another.

    `env_fns`, `copy` and `options` are as for [`VecEnv`][envkit.vec.VecEnv]. `workers` is ignored.
    """

    def __init__(self, env_fns: EnvFns, copy: bool = True, workers: int | None = None, **options: Unpack[Options]):
        super().__init__(env_fns, workers, copy=copy, backend="dummy", **options)


class SubprocVecEnv(VecEnv):
    """A `VecEnv` that runs no env in this process: `workers` processes each step several.

    `env_fns`, `copy` and `options` are as for [`VecEnv`][envkit.vec.VecEnv].
    """

    def __init__(self, env_fns: EnvFns, workers: int | None = None, *, copy: bool = True, **options: Unpack[Options]):
        super().__init__(env_fns, workers, copy=copy, backend="subproc", **options)
