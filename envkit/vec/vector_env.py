"""The lock-step vector env: check the input, start the shards, wait, and read the buffers."""

from __future__ import annotations

import contextlib
import copy as copying
import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_differing_spaces, batch_space

from envkit.checks import switch
from envkit.errors import SnapshotError
from envkit.outcomes.record import Moves
from envkit.preprocessing.freezing import TrainingSwitch
from envkit.spaces import any_true
from envkit.vec.arguments import ResetOptions
from envkit.vec.base import BaseVecEnv, EnvFns, Step
from envkit.vec.engine.commands import Command
from envkit.vec.engine.supervisor import DeadlinePassed
from envkit.vec.gymnasium_api import NoCallError, Options, OrderError, PendingCallError, Seeds, WaitTimeout
from envkit.vec.memory.lending import Lender
from envkit.vec.memory.states import HELD, SLAB
from envkit.vec.order import BROKEN, CALLING, CLOSED, NEW, READY, RESETTING, STEPPING, WAITING, exclusive
from envkit.vec.serialization import pack

if TYPE_CHECKING:
    from typing_extensions import Unpack


class VecEnv(TrainingSwitch, BaseVecEnv, VectorEnv[Any, Any, np.ndarray]):
    """Envs that step together, on any back end, with the results of Gymnasium's `SyncVectorEnv`.

    Args:
        env_fns: One function for each env, which builds a Gymnasium env or a PettingZoo parallel env.
        workers: How many processes step envs. Default: one for each usable CPU. Never more than there are envs.
        copy: Return fresh observations. Otherwise they are views that hold until the next call.
        backend: "dummy" (all in this process), "subproc" (all in workers), "mixed" (this process steps some),
            "thread" (each in a thread of its own), "ray", or "auto", which never splits your own code between
            this process and workers.
        **options: Those below. Gymnasium's `autoreset_mode`, `context`, `max_concurrency`, `shared_memory` and `daemon`
            are accepted too.

    Keyword Args:
        autoreset (str): "same_step" (the default), "next_step", "disabled", or Gymnasium's enum.
        timeout (float): Seconds allowed for one step, reset or call of one env.
        on_error (str): "raise" (the default), or "restart" to rebuild envs that fail and go on.
        seed (int | list): Seeds for the first reset, in the forms that `reset` takes.
        reset_options (dict | Callable): The options of every reset that brings none, or a function from index to them.
        start_method (str): "forkserver" (the default) forks workers from a fresh interpreter where that is safe.
            "spawn" starts each afresh. "fork" copies this process.
        worker_env (dict | Callable): Environment variables for workers, or a function from a worker's number to them.
        isolate_rng (bool): As for [`make_env`][envkit.make_env]. An env has a seed from `seed` or from a reset.
        observation_mode (str | tuple): "same" (the default), "different" if bounds may differ between envs, or the
            batched and the single observation space.
        ray_options (dict): With backend="ray", each actor's resources and placement, and `start_timeout`.

    Attributes:
        backend (str): What was chosen: "dummy", "subproc", "mixed", "thread" or "ray".
        workers (int): How many processes or threads step envs, counting this one if it does.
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
        self._moving: Any = self._supervisor.states.everyone  # The envs of the step or reset under way.
        self._state_after_call = NEW
        self.results = 0
        self._chosen: np.ndarray | None = None  # The rows of the latest call, if not all.
        self._resetting: np.ndarray | None = None  # Those that it only reset, if it can have reset any.
        self._absent: np.ndarray | None = None  # The agents that were absent before it.

    @functools.cached_property
    def observation_space(self) -> Space[Any]:  # type: ignore[override]
        """The space of a batch. It is made when first used, since a Box's bounds take four times a batch's memory."""
        if isinstance(self.observation_mode, tuple):
            return self.observation_mode[0]
        if self._differing_spaces is None:
            return batch_space(self.single_observation_space, self.num_envs)
        return batch_differing_spaces([each for each in self._differing_spaces for _ in range(self._spec.rows_per_env)])

    @exclusive
    def reset(self, *, seed: Seeds = None, options: ResetOptions = None) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. An int gives env `i` the seed `seed + i`.

        A list of seeds or of options gives each env its own. None in it means that env's default.
        """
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
        self._start_step(actions, mask if mask is not None else ())
        return self._finish_step()

    @exclusive
    def step_async(self, actions: Any) -> None:
        """Start a step with `actions`. Envs in workers move while the caller does something else."""
        self._start_step(actions, None)
        self._state = STEPPING

    @exclusive
    def step_wait(self, timeout: float | None = None) -> Step:
        """Finish the step that `step_async` started.

        After `timeout` seconds this raises `multiprocessing.TimeoutError`. The step goes on, so wait for it again.
        """
        return self._wait(STEPPING, timeout, self._finish_step)

    @exclusive
    def reset_async(self, seed: Seeds = None, options: ResetOptions = None) -> None:
        """Start a reset. `seed` and `options` are as for `reset`."""
        self._start_reset(seed, options)
        self._state = RESETTING

    @exclusive
    def reset_wait(self, timeout: float | None = None) -> tuple[Any, dict[str, Any]]:
        """Finish the reset that `reset_async` started. `timeout` is as for `step_wait`."""
        return self._wait(RESETTING, timeout, self._finish_reset)

    @exclusive
    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start `call(name, *args, **kwargs)` on every env."""
        command = self._method_call(name, args, kwargs, None)
        self._before_call()
        self._supervisor.start_call(command)
        self._state_after_call, self._state = self._state, CALLING

    @exclusive
    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Finish the call that `call_async` started. `timeout` is as for `step_wait`."""
        return self._wait(CALLING, timeout, lambda: self._values(range(self._count)))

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
        if self._state is BROKEN or self._state in WAITING:
            raise SnapshotError(f"Cannot take a snapshot now. {self._refusal()}")
        slots = self._ask(Command("snapshot", range(self._count)))
        buffers, settings = self._supervisor.buffers, self._settings
        options = copying.deepcopy(settings.options)
        return {
            "slots": [{**slot, "row": buffers.get_row(i), "options": options[i]} for i, slot in enumerate(slots)],
            "started": self._state is READY,
            "absent": copying.copy(buffers.actions.absent),
            "restarts": [list(settings.seeds), list(settings.counts), [dict(each) for each in settings.attributes]],
        }

    @exclusive
    def envkit_check(self, state: dict[str, Any]) -> None:
        """Refuse a snapshot unless it fits every env."""
        self._ask(Command("check", range(self._count), own=self._packed_slots(state)))

    @exclusive
    def envkit_restore(self, state: dict[str, Any]) -> None:
        """The hook behind `envkit.restore`."""
        supervisor, settings, slots = self._supervisor, self._settings, self._packed_slots(state)
        self._before_call()
        self._state, settings.mode = BROKEN, self.autoreset_mode
        self._run(Command("restore", range(self._count), (self.autoreset_mode,), slots))
        supervisor.states.set(range(self._count), HELD)
        for index, slot in enumerate(state["slots"]):
            supervisor.buffers.set_row(index, slot["row"])
            settings.options[index] = copying.deepcopy(slot.get("options", settings.options[index]))
        if self.agents is not None:
            supervisor.buffers.actions.absent[:] = state["absent"]
        if state["restarts"]:
            settings.seeds, settings.counts, settings.attributes = copying.deepcopy(state["restarts"])
        if supervisor.restarts is not None:
            supervisor.restarts.keep(range(self._count))
        settings.started = state["started"]
        self._state = READY if state["started"] else NEW

    @contextlib.contextmanager
    def manual_resets(self) -> Iterator[None]:
        """Disable autoreset for a `with` block. Reset every env at the start of the block, and again after it."""
        before = self.autoreset_mode
        self._check_open()
        if self._state in WAITING:
            raise self._refusal()
        try:
            self._switch_mode(AutoresetMode.DISABLED)
            yield
        finally:
            self._switch_mode(before)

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
        if self._state is READY:
            self._state = BROKEN

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs}, backend={self.backend!r}, workers={self.workers})"

    def _start_step(self, actions: Any, mask: Any) -> None:
        self._check_ready()
        supervisor = self._supervisor
        buffers, envs = supervisor.buffers, None if mask is None else self._parse.masked("mask", mask)
        if self._manual:
            self._refuse_ended(envs)
        buffers.actions.write(actions, None if mask is None else np.flatnonzero(mask))  # Raises before any env moves.
        self._state = BROKEN  # Until the results are out, so that an error or Ctrl-C anywhere leaves it so.
        self._resetting = None if self._same_step or self._manual else buffers.terminated | buffers.truncated
        if self.agents is not None:
            self._absent = buffers.actions.absent.copy()
        self._chosen, self._moving = None, supervisor.states.everyone
        if mask is not None:
            self._chosen, self._moving = np.array(mask), envs
            supervisor.hold_all()
        if self._lender is not None:
            self._slab = supervisor.states.words[SLAB] = self._lender.free_slab() if self.copy and mask is None else 0
        if len(self._moving):
            supervisor.start(self._moving)

    def _finish_step(self) -> Step:
        supervisor = self._supervisor
        supervisor.wait(len(self._moving))
        buffers = supervisor.buffers
        observations = self._lender.lend(self._slab) if self._slab else buffers.observations.batch(self.copy)  # type: ignore
        rewards, terminated, truncated = buffers.rewards.copy(), buffers.terminated.copy(), buffers.truncated.copy()
        ended = terminated | truncated if self._same_step and any_true(buffers.flags) else None
        if (mask := self._chosen) is not None:
            rewards, terminated, truncated = np.where(mask, rewards, 0.0), terminated & mask, truncated & mask
            ended = ended & mask if ended is not None and any_true(ended & mask) else None
        infos = self._take(self._moving, None, ended)
        self.results += 1
        self._state = READY
        return observations, rewards, terminated, truncated, infos

    def _start_reset(self, seed: Seeds, options: ResetOptions) -> None:
        self._check_open()
        command = self._parse.reset(seed, options, self._settings.options, self.autoreset_mode)
        supervisor, everyone = self._supervisor, len(command.indices) == self._count
        if self._state is NEW and not everyone:
            raise OrderError("Reset every env before resetting only some.")
        if self._state in WAITING or (self._state is BROKEN and not everyone):
            raise self._refusal()
        self._before_call()
        self._state = BROKEN
        if not everyone:
            supervisor.hold_all()
        self._moving = supervisor.states.everyone if everyone else np.array(command.indices)
        self._chosen = self._resetting = np.zeros(self.num_envs, np.bool_)
        self._chosen.reshape(self._count, -1)[command.indices,] = True
        supervisor.reset(command)

    def _finish_reset(self) -> tuple[Any, dict[str, Any]]:
        self._supervisor.wait(len(self._moving))
        result = self._supervisor.buffers.observations.batch(self.copy), self._take(self._moving, None, None)
        self.results += 1
        self._state = READY
        return result

    def _switch_mode(self, mode: AutoresetMode) -> None:
        """The shards learn of it at the next reset or restore."""
        if self._state is not CLOSED:
            self._state = NEW if self._state in (READY, NEW) else BROKEN
        self._set_mode(mode)
        self.metadata["autoreset_mode"] = mode

    def _wait(self, state: str, timeout: float | None, finish: Callable[[], Any]) -> Any:
        self._check_open()
        if self._state is not state:
            raise NoCallError(f"Call {state}_async() before {state}_wait().", state)
        try:
            with self._supervisor.at_most(timeout):
                self._state = self._state_after_call if state is CALLING else BROKEN
                return finish()
        except DeadlinePassed:
            self._state = state
            raise WaitTimeout(
                f"The {state} did not finish within {timeout:g} s. Call {state}_wait() again, or close()."
            ) from None

    def _before_call(self) -> None:
        self._check_open()
        if self._state in WAITING:
            raise self._refusal()
        if self._state is BROKEN:
            self._supervisor.abandon()

    def _refusal(self) -> OrderError:
        if (name := self._state) in WAITING:
            return PendingCallError(f"A {name} is under way. Call {name}_wait() first.", name)
        if self._state is NEW:
            return OrderError("Call reset() before step().")
        return OrderError(
            "The last step or reset did not finish, so the envs are out of step. Reset them all, or restore a snapshot."
        )

    def _packed_slots(self, state: dict[str, Any]) -> dict[int, Any]:
        options = self._settings.options  # They stay, if the snapshot is from before there were any.
        return {i: (pack({"options": options[i], **slot}, "The snapshot"),) for i, slot in enumerate(state["slots"])}


class DummyVecEnv(VecEnv):
    """A `VecEnv` that steps every env in this process, one after another.

    `env_fns`, `copy` and `options` are as for [`VecEnv`][envkit.vec.VecEnv].
    """

    def __init__(self, env_fns: EnvFns, copy: bool = True, **options: Unpack[Options]):
        super().__init__(env_fns, copy=copy, backend="dummy", **options)


class SubprocVecEnv(VecEnv):
    """A `VecEnv` that runs no env in this process: `workers` processes each step several.

    `env_fns`, `copy` and `options` are as for [`VecEnv`][envkit.vec.VecEnv].
    """

    def __init__(self, env_fns: EnvFns, workers: int | None = None, *, copy: bool = True, **options: Unpack[Options]):
        super().__init__(env_fns, workers, copy=copy, backend="subproc", **options)
