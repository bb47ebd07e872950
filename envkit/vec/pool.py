"""The pool: EnvPool's send and receive pattern, for any Python env."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.vector.utils import batch_space

from envkit.checks import switch, whole_number
from envkit.spaces import any_true
from envkit.vec.arguments import ResetOptions
from envkit.vec.base import BaseVecEnv, EnvFns, Step
from envkit.vec.engine.commands import name_envs
from envkit.vec.engine.supervisor import DeadlinePassed
from envkit.vec.gymnasium_api import Options, OrderError, Seeds
from envkit.vec.memory.states import DONE, HELD
from envkit.vec.order import BROKEN, NEW, READY, exclusive

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Pool(BaseVecEnv):
    """Envs that step on their own, and are handed back when they are ready.

    Each env is either *out* (stepping, or ready for `recv`) or *held* (received, and waiting for its action). Of the
    ready envs, those that were sent first come first, so no env starves. Calls such as `get_attr` first wait for the
    steps under way.

    Args:
        env_fns: One function for each env, which builds it.
        batch_size: How many envs `recv` returns.
        workers: How many processes step envs. Default: one for each usable CPU. Never more than there are envs.
        backend: As for `VecEnv`. So are `options`.
        ordered: Return fixed groups in turn: envs 0 to `batch_size - 1`, then the next. A seeded run then repeats
            exactly. `batch_size` must divide the number of envs.

    Attributes:
        observation_space: The space of one batch. So is `action_space`.
    """

    _in_pool = True

    def __init__(
        self,
        env_fns: EnvFns,
        batch_size: int,
        workers: int | None = None,
        *,
        backend: str = "auto",
        ordered: bool = False,
        **options: Unpack[Options],
    ) -> None:
        factories = list(env_fns)
        self.batch_size = whole_number("batch_size", batch_size, 1, len(factories) or None)
        self.ordered = self._interleaved = switch("ordered", ordered)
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
        self._everyone = frozenset(range(self._count))
        self._out = np.zeros(0, int)  # In the order they were sent. An ordered pool has no use for it.
        self._next_group = 0

    @exclusive
    def async_reset(self, *, seed: Seeds = None, options: ResetOptions = None) -> None:
        """Start resetting every env, dropping results not yet received; or the held envs in `options["reset_mask"]`.

        `seed` and `options` are as for `VecEnv.reset`. `recv` returns a reset as a step with a reward of 0 and False
        flags.
        """
        self._check_open()
        command = self._parse.reset(seed, options, self._settings.options, self.autoreset_mode)
        supervisor = self._supervisor
        if len(command.indices) < self.num_envs:
            ids = self._held_ids(command.indices)
            self._state = BROKEN
            self._note_sent(ids)
        else:
            under_way, self._state = self._state is not NEW, BROKEN
            self._out, self._next_group = np.arange(self.num_envs), 0
            if under_way:
                supervisor.abandon()
        for index in command.indices:  # One by one, so that each can be received when it is ready.
            supervisor.reset(command.only((index,)))
        self._state = READY

    @exclusive
    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of each env in `env_ids`, with one row of `actions` each. Bad input raises before any moves.

        Each must have been returned by `recv` since it was last sent an action.
        """
        ids = self._held_ids(env_ids)
        if not len(ids):
            return
        if self._manual:
            self._refuse_ended(ids)
        self._supervisor.buffers.actions.write(actions, ids, False)
        self._state = BROKEN
        self._supervisor.start(ids)
        self._note_sent(ids)
        self._state = READY

    @exclusive
    def recv(self, timeout: float | None = None) -> Step:
        """The five step values of the next `batch_size` envs. `infos["env_id"]` says which they are.

        Args:
            timeout: After this many seconds, return the envs that are ready, even none. If fewer than `batch_size`
                are out, it waits only for those. Envs in this process still finish first. An ordered pool refuses it.
        """
        self._check_ready()
        if timeout is not None and self.ordered:
            raise ValueError("An ordered pool returns whole groups, so that a run repeats. It takes no timeout.")
        ids = self._wait_for_group() if self.ordered else self._wait_for_first(timeout)
        buffers = self._supervisor.buffers
        self._supervisor.states.array[ids] = HELD
        terminated, truncated = buffers.terminated[ids], buffers.truncated[ids]
        ended = terminated | truncated
        infos = self._take(ids, ids, ended if self._same_step and any_true(ended) else None)
        result = buffers.observations.take(ids), buffers.rewards[ids], terminated, truncated, infos
        infos["env_id"] = ids  # With no mask, as in ALE and EnvPool. That tells it from an env's own.
        self._state = READY
        return result

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, batch_size={self.batch_size}, backend={self.backend!r})"

    def _wait_for_first(self, timeout: float | None) -> np.ndarray:
        supervisor, out = self._supervisor, self._out
        if timeout is not None:
            with contextlib.suppress(DeadlinePassed), supervisor.at_most(timeout):
                self._state = BROKEN
                supervisor.wait_for_some(min(self.batch_size, len(out)))
        elif len(out) < self.batch_size:
            raise self._would_hang(f"{self.batch_size} envs")
        else:
            self._state = BROKEN
            supervisor.wait_for_some(self.batch_size)
        ready = supervisor.states.array[out] == DONE
        if len(ids := out[ready]) > self.batch_size:
            ready[ready.nonzero()[0][self.batch_size] :] = False
            ids = ids[: self.batch_size]
        self._out = out[~ready]
        return ids

    def _wait_for_group(self) -> np.ndarray:
        group = range(self._next_group, self._next_group + self.batch_size)
        if HELD in self._supervisor.states.of(group):
            raise self._would_hang(name_envs(group))
        self._state = BROKEN
        self._supervisor.states.count_among(group)
        self._supervisor.wait_for_some(len(group))
        self._next_group = group.stop % self.num_envs
        return np.arange(group.start, group.stop)

    def _would_hang(self, needed: str) -> OrderError:
        held = np.flatnonzero(self._supervisor.states.array == HELD).tolist()
        return OrderError(
            f"recv() could never return: it needs {needed} to be stepping. First send() actions to envs {held}."
        )

    def _note_sent(self, ids: np.ndarray) -> None:
        if not self.ordered:
            self._out = np.concatenate((self._out, ids))

    def _before_call(self) -> None:
        """Let the steps under way finish, so that a call's failure is never mistaken for theirs."""
        self._check_open()
        if self._state is READY:
            self._state, states = BROKEN, self._supervisor.states
            states.count_among(states.everyone)
            self._supervisor.wait_for_some(self._count - states.of(states.everyone).count(HELD))
            self._state = READY
        elif self._state is BROKEN:
            self._supervisor.abandon()

    def _refusal(self) -> OrderError:
        cut_short = (
            "An error or an interrupt cut a call short, so results may be lost. Call async_reset() to start afresh."
        )
        return OrderError("Call async_reset() first." if self._state is NEW else cut_short)

    def _held_ids(self, env_ids: Any) -> np.ndarray:
        """`env_ids` as an array, if they are different envs that the caller holds."""
        self._check_ready()
        ids = env_ids
        plain = type(ids) is np.ndarray and ids.ndim == 1 and ids.dtype == np.int64
        if not plain or len(self._everyone.intersection(ids.tolist())) < len(ids):
            ids = np.array(self._parse.indices(ids.tolist() if hasattr(ids, "tolist") else ids), int)
            if len(set(ids.tolist())) < len(ids):
                raise ValueError(f"env_ids names an env twice: {ids.tolist()}.")
        if (states := self._supervisor.states.array[ids]).tobytes().count(HELD) < len(ids):
            raise ValueError(
                f"Envs {sorted(ids[states != HELD].tolist())} were already sent, and recv() has not returned them "
                "since. Send only to the ids in infos['env_id']."
            )
        return ids
