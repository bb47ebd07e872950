"""The pool: EnvPool's send and receive pattern, for any Python env."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector.utils import batch_space

from envkit.checks import switch, whole_number
from envkit.infos import add_signal
from envkit.vec.backends.choice import divide
from envkit.vec.base import BaseVecEnv, EnvFns, Step
from envkit.vec.gymnasium_api import Options, OrderError, Seeds
from envkit.vec.states import State, exclusive

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool(BaseVecEnv):
    """Envs that step on their own, and are handed back in the order they finish.

    Each env is either *out* (stepping, or finished and queued for `recv`) or *held* (received, and waiting for its
    action). The queue is first in, first out, so no env starves. Calls such as `get_attr` first wait for the steps
    under way.

    Args:
        env_fns: One function for each env, which builds it.
        batch_size: How many envs `recv` returns.
        workers: How many processes step envs. Default: one for each usable CPU. Never more than there are envs.
        copy: Accepted for symmetry with `VecEnv`. A pool's results are always fresh.
        backend: As for `VecEnv`. So are `options`.
        ordered: Return fixed groups in turn: envs 0 to `batch_size - 1`, then the next. A seeded run then repeats
            exactly. `batch_size` must divide the number of envs.

    Attributes:
        observation_space: The space of one batch. So is `action_space`.
    """

    _always_isolate = True  # Envs in the caller could not step while the policy thinks.

    def __init__(
        self,
        env_fns: EnvFns,
        batch_size: int,
        workers: int | None = None,
        *,
        copy: bool = True,
        backend: str = "auto",
        ordered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        factories = list(env_fns)
        self.batch_size = whole_number("batch_size", batch_size, 1, len(factories) or None)
        self.ordered = switch("ordered", ordered)
        switch("copy", copy)
        if self.ordered and len(factories) % self.batch_size:
            raise ValueError(f"With ordered=True, batch_size must divide n={len(factories)}, but it is {batch_size}.")
        super().__init__(factories, workers, backend, options)
        if self.agents is not None:
            self.close()
            raise ValueError(
                "A pool has one row for each env, and a multi-agent env needs one for each agent. Use make_vec, with "
                "step_async and step_wait to overlap the policy."
            )
        self.observation_space = batch_space(self.single_observation_space, self.batch_size)
        self.action_space = batch_space(self.single_action_space, self.batch_size)
        self._own_keys |= {"env_id", "_env_id"}
        self._held: set[int] = set()
        self._next_group = 0

    @exclusive
    def async_reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start resetting every env, dropping results not yet received; or the held envs in `options["reset_mask"]`.

        `seed` is as for `VecEnv.reset`. `recv` returns a reset as a step with a reward of 0 and False flags.
        """
        command, supervisor = self._parse_reset(seed, options), self._supervisor
        if len(command.indices) < self.num_envs:
            self._check_held(list(command.indices))
        self._state = State.BROKEN
        if len(command.indices) == self.num_envs:
            supervisor.abandon()
            supervisor.finished, self._next_group = [], 0
            if supervisor.restarts is not None:
                supervisor.restarts.forget()
        self._held.difference_update(command.indices)
        for index in command.indices:
            self._submit_reset(command.only((index,)))
        self._state = State.READY

    @exclusive
    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of each env in `env_ids`, with one row of `actions` each. Bad input raises before any moves.

        Each must have been returned by `recv` since it was last sent an action.
        """
        self._check_open()
        indices = list(self._indices(env_ids.tolist() if isinstance(env_ids, np.ndarray) else env_ids))
        self._check_held(indices)
        command, supervisor = self._write_actions(actions, indices, full=False), self._supervisor
        self._state = State.BROKEN
        self._held.difference_update(indices)
        supervisor.backend.note_caller_back()
        for number in range(self.workers):
            # Few requests wake the caller less often. With at most half of its envs in one, a worker has more to do
            # while the caller deals with the results.
            worker = supervisor.workers[number]
            share, most = [index for index in indices if index in worker.indices], max(len(worker.indices) // 2, 1)
            for start in range(0, len(share), most):
                supervisor.send(worker, command.only(share[start : start + most]))
        self._state = State.READY

    @exclusive
    def recv(self) -> Step:
        """The five step values of the next `batch_size` envs. `infos["env_id"]` says which they are."""
        self._check_ready()
        size, supervisor = self.batch_size, self._supervisor
        group = range(self._next_group, self._next_group + size)
        if self._held.intersection(group) if self.ordered else self.num_envs - len(self._held) < size:
            needed = f"envs {group[0]} to {group[-1]}" if self.ordered else f"{size} envs"
            raise OrderError(
                f"recv() could never return: it needs {needed} to be stepping. First send() actions to envs "
                f"{sorted(self._held)}."
            )
        self._state = State.BROKEN
        if self.ordered:
            indices = list(group)
            self._gather(lambda: set(indices).issubset(supervisor.finished))
            supervisor.finished = [index for index in supervisor.finished if index not in group]
            self._next_group = group.stop % self.num_envs
        else:
            self._gather(lambda: len(supervisor.finished) >= size)
            indices, supervisor.finished = supervisor.finished[:size], supervisor.finished[size:]
        ids, buffers = np.array(indices), supervisor.buffers
        terminated, truncated = buffers.terminated[ids], buffers.truncated[ids]
        ended = terminated | truncated
        infos = self._infos(indices, ended if self._same_step and 1 in ended.tobytes() else None)
        result = buffers.observations.take(indices), buffers.rewards[ids], terminated, truncated, infos
        add_signal(infos, "env_id", ids, np.ones(size, np.bool_))
        self._held.update(indices)
        self._state = State.READY
        return result

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, batch_size={self.batch_size}, backend={self.backend!r})"

    def _divide(self) -> Sequence[Sequence[int]]:
        """If ordered, every worker has a part of every group, so that all of them work on whichever group is out."""
        if not self.ordered:
            return divide(self._count, self.workers)
        in_turn = sorted(range(self._count), key=lambda index: index % self.batch_size)
        return [tuple(sorted(in_turn[run.start : run.stop])) for run in divide(self._count, self.workers)]

    def _before_call(self) -> None:
        """Let the steps under way finish, so that a call's failure is never mistaken for theirs."""
        self._check_open()
        if self._state is State.READY:
            self._state = State.BROKEN
            self._gather()
            self._state = State.READY
        else:
            self._supervisor.abandon()

    def _check_ready(self) -> None:
        self._check_open()
        if self._state is State.NEW:
            raise OrderError("Call async_reset() first.")
        if self._state is not State.READY:
            raise OrderError(
                "An error or an interrupt cut a call short, so results may be lost. Call async_reset() to start afresh."
            )

    def _check_held(self, indices: list[int]) -> None:
        self._check_ready()
        if len(set(indices)) < len(indices):
            raise ValueError(f"env_ids names an env twice: {indices}.")
        if not self._held.issuperset(indices):
            raise ValueError(
                f"Envs {sorted(set(indices) - self._held)} were already sent, and recv() has not returned them since. "
                "Send only to the ids in infos['env_id']."
            )
