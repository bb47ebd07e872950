"""The lock-step vector env: check the input, fan out, gather."""

from __future__ import annotations

import copy as copying
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from envkit import snapshots
from envkit.errors import SnapshotError
from envkit.introspection.freezing import TrainingSwitch
from envkit.vec.group import EnvGroup, OrderError, Seeds
from envkit.vec.parcels import seal
from envkit.vec.reports import Report
from envkit.vec.results import merge_infos

Step = tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]
EnvFns = Iterable[Callable[[], gymnasium.Env[Any, Any]]]

# The states of a vector env. Each but the first is the reason why it cannot step.
_READY = ""
_NEW = "Call reset() before step()."
_WAITING = "A step is under way. Call step_wait() first."
_BROKEN = "The last step or reset did not finish, so the envs are out of step. Reset them all, or restore a snapshot."


class VecEnv(TrainingSwitch, EnvGroup, VectorEnv[Any, Any, np.ndarray]):
    """Envs that step together, on any back end, with the results of Gymnasium's `SyncVectorEnv`.

    Args:
        env_fns: One function for each env, which builds it.
        workers: How many shards. Default: one for each usable CPU. Never more than there are envs.
        copy: Return fresh observations. Otherwise they are views that hold until the next call.
        options: `backend`, `autoreset`, `timeout`, `on_error` and `seed`, as for `EnvGroup`.
            `autoreset_mode`, Gymnasium's name for `autoreset`, works too.
    """

    def __init__(self, env_fns: EnvFns, workers: int | None = None, *, copy: bool = True, **options: Any) -> None:
        if "autoreset_mode" in options:
            options["autoreset"] = options.pop("autoreset_mode")
        super().__init__(env_fns, workers, **options)
        self.copy = copy
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self._manual = self.autoreset_mode is AutoresetMode.DISABLED
        self._state = _NEW

    def reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Reset every env, or those in `options["reset_mask"]`. An int gives env `i` the seed `seed + i`."""
        indices, seeds, env_options = self._parse_reset(seed, options)
        if self._state is _WAITING or (self._state and len(indices) < self.num_envs):
            raise OrderError("Reset every env before resetting only some." if self._state is _NEW else self._state)
        self._crew.forget()
        self._state = _BROKEN
        self._submit_reset(indices, seeds, env_options)
        observations, *_, infos = self._finish()
        return observations, infos

    def step(self, actions: Any) -> Step:
        """Step every env. Bad actions raise ValueError before any env moves."""
        self._start(actions, None)
        return self._finish()

    def step_async(self, actions: Any) -> None:
        """Start a step. Envs in workers move while the caller does something else."""
        self._start(actions, None)
        self._state = _WAITING

    def step_wait(self) -> Step:
        """Finish the step that `step_async` started."""
        self._check_open()
        if self._state is not _WAITING:
            raise OrderError("Call step_async() before step_wait().")
        self._state = _BROKEN
        return self._finish()

    def step_masked(self, actions: Any, mask: Any) -> Step:
        """Step only the envs where `mask` is True, with their rows of `actions`.

        The other rows of the result hold those envs' last observations, a reward of 0, False flags and no infos.
        """
        self._start(actions, self._masked("mask", mask))
        observations, rewards, terminated, truncated, infos = self._finish()
        return observations, np.where(mask, rewards, 0.0), terminated & mask, truncated & mask, infos

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """A copy of each env's generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """Each env's seed."""
        return self.get_attr("np_random_seed")

    def envkit_snapshot(self) -> dict[str, Any]:
        """The hook behind `envkit.snapshot`."""
        if self._state is _BROKEN or self._state is _WAITING:
            raise SnapshotError(f"Cannot take a snapshot now. {self._state}")
        slots = self._ask("snapshot", range(self.num_envs), None, None, patient=True)
        restarts = self._crew.restarts
        return {
            "slots": [{**slot, "row": self._crew.buffers.row(index)} for index, slot in enumerate(slots)],
            "started": self._state is _READY,
            "restarts": restarts and copying.deepcopy([restarts.seeds, restarts.counts, restarts.attributes]),
        }

    def envkit_check(self, state: dict[str, Any]) -> None:
        """Refuse a snapshot unless it fits every env."""
        envs = {index: seal((slot["env"],), "The snapshot") for index, slot in enumerate(state["slots"])}
        self._ask("apply", range(self.num_envs), envs, seal(snapshots.check_fit, "The function"), patient=True)

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """The hook behind `envkit.restore`."""
        slots, everyone = state["slots"], range(self.num_envs)
        self._state = _BROKEN
        self._ask("restore", everyone, {index: seal(slots[index], "The snapshot") for index in everyone}, None, True)
        crew = self._crew
        for index, slot in enumerate(slots):
            crew.buffers.set_row(index, slot["row"])
        if crew.restarts is not None:
            crew.restarts.keep("restore", Report(everyone), crew.buffers)
            if state["restarts"]:
                crew.restarts.seeds, crew.restarts.counts, crew.restarts.attributes = copying.deepcopy(
                    state["restarts"]
                )
        self._state = _READY if state["started"] else _NEW

    def __repr__(self) -> str:
        return f"{type(self).__name__}(num_envs={self.num_envs}, backend={self.backend!r}, workers={self.workers})"

    def _before_call(self) -> None:
        self._check_open()
        if self._state is _WAITING:
            raise OrderError(self._state)
        self._crew.forget()

    def _start(self, actions: Any, indices: Sequence[int] | None) -> None:
        crew = self._crew
        self._check_open()
        if self._state or crew.unsettled:
            self._before_call()
            if self._state:
                raise OrderError(self._state)
        if self._manual:
            self._refuse_ended(indices)
        codes, parcels = crew.buffers.actions.write(actions, indices)
        self._state = _BROKEN  # Until the results are out, so that an error or Ctrl-C anywhere leaves it so.
        crew.submit("step", indices, parcels, codes)

    def _finish(self) -> Step:
        crew = self._crew
        crew.gather()
        reports, crew.moves = crew.moves, []
        buffers = crew.buffers
        result = (
            buffers.observations.batch(self.copy),
            buffers.rewards.copy(),
            buffers.terminated.copy(),
            buffers.truncated.copy(),
            merge_infos(reports, self.num_envs),
        )
        self._state = _READY
        return result


class DummyVecEnv(VecEnv):
    """A `VecEnv` that steps every env in the caller, one after another."""

    def __init__(self, env_fns: EnvFns, **options: Any) -> None:
        super().__init__(env_fns, backend="dummy", **options)


class SubprocVecEnv(VecEnv):
    """A `VecEnv` that runs no env in the caller: `workers` processes each step several."""

    def __init__(self, env_fns: EnvFns, workers: int | None = None, **options: Any) -> None:
        super().__init__(env_fns, workers, backend="subproc", **options)
