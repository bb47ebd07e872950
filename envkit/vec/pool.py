"""The first-ready pool: EnvPool's send and receive pattern, for any Python env."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from envkit.checks import whole_number
from envkit.vec.group import EnvGroup, OrderError, Seeds
from envkit.vec.reports import Report
from envkit.vec.results import merge_infos
from envkit.vec.vector_env import EnvFns, Step

_NEW = "Call async_reset() first."
_BROKEN = "An error or an interrupt cut a call short, so results may be lost. Call async_reset() to start afresh."


class Pool(EnvGroup):
    """Envs that step on their own, and are handed back in the order they finish.

    Each env is either *out* (stepping, or finished and queued for `recv`) or *held* (received, and waiting for its
    action). The queue is first in, first out, so no env starves.

    Args:
        env_fns: One function for each env, which builds it.
        batch_size: How many envs `recv` returns.
        workers: How many shards. Default: one for each usable CPU. Never more than there are envs.
        copy: Accepted for symmetry with `VecEnv`. A pool's results are always fresh.
        options: `backend`, `autoreset`, `timeout`, `on_error` and `seed`, as for `EnvGroup`.

    Attributes:
        observation_space: The space of one batch. So is `action_space`.
    """

    _always_isolate = True  # Envs in the caller could not step while the policy thinks.

    def __init__(
        self, env_fns: EnvFns, batch_size: int, workers: int | None = None, *, copy: bool = True, **options: Any
    ) -> None:
        factories = list(env_fns)
        self.batch_size = whole_number("batch_size", batch_size, 1, len(factories) or None)
        super().__init__(factories, workers, **options)
        self.observation_space = batch_space(self.single_observation_space, self.batch_size)
        self.action_space = batch_space(self.single_action_space, self.batch_size)
        self._held: set[int] = set()
        self._trouble = _NEW

    def async_reset(self, *, seed: Seeds = None, options: dict[str, Any] | None = None) -> None:
        """Start resetting every env, dropping results not yet received; or the held envs in `options["reset_mask"]`.

        `recv` returns a reset as a step with a reward of 0 and False flags.
        """
        indices, seeds, env_options = self._parse_reset(seed, options)
        if len(indices) == self.num_envs:
            self._crew.forget()
        else:
            self._check_held(list(indices))
        self._trouble = _BROKEN
        self._held.difference_update(indices)
        for index in indices:
            self._submit_reset((index,), {index: seeds[index]}, env_options)
        self._trouble = ""

    def send(self, actions: Any, env_ids: Any) -> None:
        """Start a step of each env in `env_ids`, which must be held. Bad input raises before any env moves."""
        self._check_open()
        indices = list(self._indices(env_ids.tolist() if isinstance(env_ids, np.ndarray) else env_ids))
        self._check_held(indices)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._refuse_ended(indices)
        codes, parcels = self._crew.buffers.actions.write(actions, indices, full=False)
        self._trouble = _BROKEN
        self._held.difference_update(indices)
        for worker in self._crew.workers:
            # Few jobs wake the caller less often. With at most half of its envs in one, a worker has more to do
            # while the caller deals with the results.
            share, most = [index for index in indices if index in worker.slots], max(len(worker.slots) // 2, 1)
            for start in range(0, len(share), most):
                self._crew.submit("step", share[start : start + most], parcels, codes)
        self._trouble = ""

    def recv(self) -> Step:
        """The five step values of the `batch_size` envs that finished first. `infos["env_id"]` says which."""
        self._check_open()
        if self._trouble:
            raise OrderError(self._trouble)
        size, crew = self.batch_size, self._crew
        if (out := self.num_envs - len(self._held)) < size:
            raise OrderError(
                f"recv() could never return: it needs {size} envs, but only {out} are out. "
                f"First send() actions to envs {sorted(self._held)}."
            )
        self._trouble = _BROKEN
        crew.gather(lambda: sum([len(report.done) for report in crew.moves]) >= size)
        reports: list[Report] = []
        indices: list[int] = []
        while len(indices) < size:
            report = crew.moves.pop(0)
            if len(report.done) > (room := size - len(indices)):
                crew.moves.insert(0, report.part(report.done[room:]))
                report = report.part(report.done[:room])
            reports.append(report)
            indices += report.done
        infos = merge_infos(reports, size, {index: row for row, index in enumerate(indices)})
        infos["env_id"] = ids = np.array(indices)
        infos["_env_id"] = np.ones(size, np.bool_)
        buffers = crew.buffers
        result = (
            buffers.observations.take(indices),
            buffers.rewards[ids],
            buffers.terminated[ids],
            buffers.truncated[ids],
        )
        self._held.update(indices)
        self._trouble = ""
        return *result, infos

    def __repr__(self) -> str:
        return f"Pool(num_envs={self.num_envs}, batch_size={self.batch_size}, backend={self.backend!r})"

    def _before_call(self) -> None:
        """Let the steps under way finish, so that a call's failure is never mistaken for theirs."""
        self._check_open()
        if self._trouble:
            self._crew.forget()
        else:
            self._trouble = _BROKEN
            self._crew.gather()
            self._trouble = ""

    def _check_held(self, indices: list[int]) -> None:
        if self._trouble:
            raise OrderError(self._trouble)
        if len(set(indices)) < len(indices):
            raise ValueError(f"env_ids names an env twice: {indices}.")
        if not self._held.issuperset(indices):
            raise ValueError(
                f"Envs {sorted(set(indices) - self._held)} were already sent, and recv() has not returned them since. "
                "Send only to the ids in infos['env_id']."
            )
