"""The workers of one vector env or pool: fan out jobs, gather reports, and deal with whoever fails or hangs."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.system.resources import usable_memory
from envkit.vec.buffers import Buffers, Layout
from envkit.vec.parcels import seal
from envkit.vec.reports import BUILD, CALL, PHASES, RESET, Failure, Job, Report, read_activity
from envkit.vec.restarts import MAX_FAILURES, Restarts
from envkit.vec.workers.base import Site, Worker, WorkerLost

START_SECONDS = 60.0  # Added to `timeout` for work that may import libraries: building, snapshots and rendering.
_GRACE_SECONDS = 0.5  # After a failure, the wait for others, so that the lowest index is raised on every back end.
_CLOSE_SECONDS = 3.0
_MOVES = ("step", "reset")
_RECOVERY = ("attach", "rebuild")


class Crew:
    """Workers with their buffers.

    Attributes:
        moves: Reports of steps and resets, in the order they came. The owner takes them away.
        values: `(index, parcel)` from every other job.
        restarts: Set this to restart failed envs instead of raising.
        unsettled: Whether jobs may be under way, because the last `gather` did not see them all finish.
        patient: Whether the calls under way get `START_SECONDS` more than the timeout.
    """

    def __init__(self, site: Site, mode: AutoresetMode, timeout: float | None) -> None:
        self.site, self._mode, self._timeout = site, mode, timeout
        self.workers: list[Worker] = []
        self.buffers: Buffers = None  # type: ignore[assignment]
        self.restarts: Restarts | None = None
        self.moves: list[Report] = []
        self.values: list[tuple[int, Any]] = []
        self.patient = self.unsettled = False
        self._failures: list[Failure] = []
        self._fatal: Failure | None = None
        self._layout: Any = None
        self._tickets = itertools.count()
        self._watched: dict[Worker, tuple[tuple[int, int], float]] = {}
        self._last_look = 0.0
        self._nap = 1.0 if timeout is None else min(timeout / 10, 0.1)
        self._pid = os.getpid()

    def hire(self, shares: Sequence[range]) -> None:
        for slots in shares:
            self.workers.append(self.site.start(slots, self._mode))

    def allocate(self, layout: Layout) -> None:
        """Allocate the buffers. Shards open them when they are told to `attach`."""
        size, room = layout.size(), usable_memory()
        if size > room:
            raise MemoryError(
                f"The buffers for n={layout.n} envs need {size:,} bytes, but only {room:,} are available. "
                "Use a smaller n or smaller observations."
            )
        self.buffers = Buffers(layout, self.site.allocate(size))
        self.site.attach(self.buffers)
        self._layout = seal(layout, "The spaces")

    def attach(self) -> None:
        self.submit("attach", None, None, self._layout)
        self.gather()

    def submit(self, method: str, indices: Sequence[int] | None, each: dict[int, Any] | None, common: Any) -> None:
        """Send each worker its part of a job. `indices` is None for every env."""
        self.unsettled = True
        for worker in self.workers:
            share = worker.slots if indices is None else [index for index in indices if index in worker.slots]
            if share:
                self._send(worker, method, share, each, common)

    def gather(self, enough: Callable[[], bool] | None = None) -> None:
        """Take reports until there are `enough`, or no job is left. Raises the failure of the lowest index."""
        give_up = None
        if self._watched:
            self._discount_absence()
        while True:
            for worker in self.workers:
                if worker.jobs:
                    self._poll(worker)
            busy = [worker for worker in self.workers if worker.jobs]
            if self._failures:
                if give_up is None and (self._fatal or any(failure.phase != CALL for failure in self._failures)):
                    give_up = time.monotonic() + _GRACE_SECONDS  # After a mere failed call, everyone finishes.
                if not busy or enough is not None or (give_up and time.monotonic() > give_up):
                    raise self._error()
            elif not busy or (enough is not None and enough()):
                self.unsettled = bool(busy)
                return
            if self._timeout is not None and any([self._is_stuck(worker, self._timeout) for worker in busy]):  # noqa: C419
                continue
            self.site.wait(busy, 0.05 if give_up else self._nap)

    def forget(self, keep_moves: bool = False) -> None:
        """Stop waiting for the jobs that an error or Ctrl-C left behind. Their reports will be dropped."""
        for worker in self.workers:
            worker.jobs = deque(job for job in worker.jobs if job.method in _RECOVERY)
        self.moves, self.values, self._failures = self.moves if keep_moves else [], [], []

    def check_alive(self) -> None:
        """Raise if a worker has been lost for good."""
        if self._is_forked():
            raise RuntimeError("These envs belong to the process that made them. Make new ones after a fork.")
        if self._fatal is not None:
            raise self._fatal.as_error(" Its envs are gone: close this and make a new one, or use on_error='restart'.")

    def close(self, seconds: float | None = None) -> None:
        """Give the workers `seconds` in all to close their envs, and end those that are left."""
        if self._is_forked():
            return
        deadline = time.monotonic() + (_CLOSE_SECONDS if seconds is None else seconds)
        try:
            for worker in self.workers:
                worker.ask_to_stop()
            for worker in self.workers:
                worker.stop(max(deadline - time.monotonic(), 0.0))
        finally:  # Also after Ctrl-C.
            while self.workers:
                self.workers.pop().stop(0.0)
            if self.buffers is not None and vars(self.buffers):
                self.buffers.release()
            self.site.close()

    def _is_forked(self) -> bool:
        return not self.site.survives_fork and os.getpid() != self._pid

    def _send(self, worker: Worker, method: str, indices: Sequence[int], each: Any, common: Any) -> None:
        job = Job(next(self._tickets), method, indices, each and {index: each[index] for index in indices}, common)
        worker.jobs.append(job)
        worker.send(job)

    def _poll(self, worker: Worker) -> None:
        """Take every report that a worker has ready."""
        jobs = worker.jobs
        while jobs:
            try:
                reply = worker.poll()
            except WorkerLost as lost:
                self._lose(worker, self._blame(worker, f"its worker {lost}."))
                return
            if reply is None:
                return
            if reply[0] != jobs[0].ticket:
                continue
            job, report = jobs.popleft(), reply[1]
            if job.method in _MOVES:
                for index, parcels in report.parcels:
                    self.buffers.observations.parcels[index] = parcels
                if self.restarts is not None:
                    self.restarts.keep(job.method, report, self.buffers)
                if report.done:
                    self.moves.append(report)
            else:
                self.values += report.values
            if report.failure is not None:
                self._fail(worker, job._replace(indices=job.indices[len(report.done) :]), report.failure)
                return

    def _fail(self, worker: Worker, rest: Job, failure: Failure) -> None:
        """An env raised. Its worker is sound, and has not touched the envs after it in the job."""
        lost = [failure.index_]
        if failure.phase == CALL or not self._may_restart(failure, lost):
            self._failures.append(failure)
        else:
            self._resume(worker, lost, [rest], failure)

    def _lose(self, worker: Worker, failure: Failure) -> None:
        """A worker died or hung, and all of its envs are lost."""
        worker.stop(0.0)
        self._watched.pop(worker, None)
        jobs = [job for job in worker.jobs if job.method not in _RECOVERY]
        worker.jobs.clear()
        if not self._may_restart(failure, worker.slots):
            self._failures.append(failure)
            self._fatal = failure
            return
        self.buffers.activity[worker.slots[0]] = 0
        self.workers[self.workers.index(worker)] = heir = self.site.start(worker.slots, self._mode)
        self._send(heir, "attach", heir.slots, None, self._layout)
        self._resume(heir, heir.slots, jobs, failure)

    def _may_restart(self, failure: Failure, lost: Sequence[int]) -> bool:
        return self.restarts is not None and self.restarts.allow(failure, lost)

    def _resume(self, worker: Worker, lost: Sequence[int], jobs: Sequence[Job], failure: Failure) -> None:
        assert self.restarts is not None
        self._send(worker, "rebuild", lost, {index: self.restarts.order(index) for index in lost}, None)
        for job in jobs:
            # The seed that was asked for may be what makes this env fail, so it gets its restart seed.
            suspect = job.method == "reset" and failure.phase == RESET
            each = {**(job.each or {}), failure.index_: None} if suspect else job.each
            self._send(worker, job.method, job.indices, each, job.common)

    def _discount_absence(self) -> None:
        """A worker in no env may be waiting to send a long report. Time in which nobody listened is not its fault."""
        away = time.monotonic() - self._last_look
        for worker, (seen, since) in self._watched.items():
            if not seen[1]:
                self._watched[worker] = seen, since + away
        self._last_look += away

    def _is_stuck(self, worker: Worker, timeout: float) -> bool:
        """End a worker that has been on one step, reset or call of one env for too long."""
        job, code, now = worker.jobs[0], self._running(worker), worker.clock()
        self._last_look = time.monotonic()
        seen, since = self._watched.get(worker, (None, now))
        if seen != (job.ticket, code):
            self._watched[worker] = (job.ticket, code), now
            return False
        if self.patient or job.method in ("build", "attach") or (code and read_activity(code)[1] == BUILD):
            timeout += START_SECONDS
        if now - since <= timeout:
            return False
        failure = self._blame(worker, f"it did not return within the timeout of {timeout:g} s.")
        self._lose(worker, failure._replace(timed_out=True))
        return True

    def _running(self, worker: Worker) -> int:
        return 0 if self.buffers is None else worker.running(self.buffers)

    def _blame(self, worker: Worker, what: str) -> Failure:
        job, code = worker.jobs[0], self._running(worker)
        if code or job.method == "build":
            index, phase = read_activity(code) if code else (job.indices[0], BUILD)
            return Failure(index, phase, f"failed in {PHASES[phase]}: {what}")
        slots = worker.slots
        return Failure(job.indices[0], BUILD, f"failed: {what} That worker held envs {slots[0]} to {slots[-1]}.")

    def _error(self) -> BaseException:
        failure = min(self._failures, key=lambda failure: failure.index_)
        self._failures = []
        if failure.phase == CALL and failure is not self._fatal:
            original = failure.original()
            if isinstance(original, Exception):  # Keep the type, so that `except AttributeError` works.
                original.__cause__ = failure._replace(error=None).as_error()
                return original
        elif self.restarts is not None:
            return failure.as_error(f" (Gave up after {MAX_FAILURES} failures in a row.)")
        return failure.as_error()
