"""The workers of one vector env or pool: send them commands, gather the results, and deal with those that fail."""

from __future__ import annotations

import math
import os
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from envkit.system.resources import usable_memory
from envkit.vec import commands as c
from envkit.vec.backends.base import Backend, Worker, WorkerLost
from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Command, Failure, Phase, Request, Result, name_envs
from envkit.vec.lending import LEND_FROM_BYTES, SLABS
from envkit.vec.restarts import RestartPolicy
from envkit.vec.serialization import Packed, pack
from envkit.vec.shard import ShardSpec

START_SECONDS = 60.0  # Added to `timeout` for work that may import libraries: building, snapshots and rendering.
STUCK_SECONDS, CLOSE_SECONDS = 3.0, 60.0  # At `close`, for an env in a step, and for an env in its own `close`.
_GRACE_SECONDS = 0.5  # After a failure, the wait for others, so that the lowest index is raised on every back end.
_ONE_INSTANCE = " If its simulator allows only one instance in a process, use backend='subproc' with workers=n."


class Supervisor:
    """Workers with their buffers.

    Attributes:
        finished: The envs that have finished a step or a reset by message, in order. The pool takes them away.
        values: What calls returned, by env.
        options: Each env's default reset options.
        restarts: Set this to restart failed envs instead of raising.
        deadline: When `gather` stops waiting, by `time.monotonic`.
    """

    def __init__(self, backend: Backend, shards: Sequence[ShardSpec], timeout: float | None) -> None:
        self.backend, self._shards, self._timeout = backend, list(shards), timeout
        self.workers: list[Worker] = []
        self.buffers: Buffers = None  # type: ignore[assignment]
        self.restarts: RestartPolicy | None = None
        self.finished: list[int] = []
        self.values: dict[int, Packed] = {}
        self.options = {index: options for shard in shards for index, options in shard.options.items()}
        self.deadline = math.inf
        self._ticket = self._abandoned = 0  # Requests up to the second are no longer waited for.
        self._settled = True  # Whether every worker is known to have answered everything.
        self._broadcast: str | None = None  # The action dtypes of a step that was started without messages.
        self._stepped = False
        self._failures: list[Failure] = []
        self._fatal: Failure | None = None
        self._poll_seconds = 0.2 if timeout is None else min(timeout / 10, 0.1)
        self._looked = 0.0
        self._pid = os.getpid()

    def start(self) -> None:
        for number, shard in enumerate(self._shards):
            self.workers.append(self.backend.start(number, shard))

    def allocate(self, spec: BufferSpec, may_lend: bool, with_backup: bool) -> None:
        """Allocate the buffers, or raise MemoryError before any memory is touched. Restarts need a backup."""
        sizes, room = Buffers(spec, None), usable_memory()
        if may_lend and self.backend.lends and LEND_FROM_BYTES <= sizes.observation_bytes <= room / 50:
            sizes = Buffers(spec := spec._replace(slabs=SLABS), None)
        if (needed := sizes.size + sizes.observation_bytes * with_backup) > room:
            raise MemoryError(
                f"The buffers for n={spec.n} envs need {needed:,} bytes, but only {room:,} are available. "
                "Use a smaller n or smaller observations."
            )
        self.buffers = self.backend.allocate(spec, sizes.size)

    def attach(self) -> None:
        spec = pack(self.buffers.spec, "The spaces")
        self._shards = [replace(shard, buffers=spec) for shard in self._shards]
        self.submit(c.Attach(range(self.buffers.spec.n), spec))
        self.gather()

    def start_step(self, dtypes: str, slab: int) -> None:
        """Have every env step: with no message, if the back end can do that and no worker is behind."""
        if self._settled and self.backend.broadcasts:
            self._settled = False
            self._ticket += 1
            self._broadcast = dtypes
            self.backend.broadcast(self._ticket, dtypes, slab)
        else:
            self.abandon()
            self.submit(c.Step(range(self.buffers.spec.n), dtypes))

    def finish_step(self) -> bool:
        """Wait for the step under way. Returns whether every shard did all that `start_step` asked, slab included."""
        dtypes, self._broadcast = self._broadcast, None
        if dtypes is not None:
            self._stepped = True
            if self.backend.join(self._poll_seconds if self.deadline == math.inf else 0.0):
                if self.restarts is not None:
                    self.restarts.note_results(range(self.buffers.spec.n), True, {})
                self._settled = True
                return True
            for worker in self.workers:  # One has sent a result, or is slow. Wait for them as for any command.
                worker.requests.append(Request(self._ticket, c.Step(worker.indices, dtypes)))
        ticket = self._ticket
        self.gather()
        self.finished.clear()
        return dtypes is not None and ticket == self._ticket

    def submit(self, command: Command) -> None:
        """Send each worker its part of a command."""
        self._settled = False
        everyone = type(command.indices) is range and len(command.indices) == len(self.options)
        self.backend.note_caller_back()
        for worker in self.workers:
            share = worker.indices if everyone else [index for index in command.indices if index in worker.indices]
            if share:
                self.send(worker, command.only(share))

    def send(self, worker: Worker, command: Command) -> None:
        self._settled = False
        self._ticket += 1
        worker.requests.append(request := Request(self._ticket, command, dict(worker.rebuilds) or None))
        worker.send(request)

    def gather(self, enough: Callable[[], bool] | None = None) -> None:
        """Take results until there are `enough`, or none is awaited.

        Raises:
            EnvError: The failure with the lowest index.
            DeadlinePassed: `deadline` has passed. Calling this again goes on waiting.
        """
        give_up = math.inf
        while True:
            for number in range(len(self.workers)):
                self._poll(number)
            busy = [w for w in self.workers if w.requests and w.requests[-1].ticket > self._abandoned]
            if self._failures:
                # After a mere failed call, everyone finishes.
                if self._fatal or any(failure.phase is not Phase.CALL for failure in self._failures):
                    give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)
                if not busy or enough is not None or time.monotonic() > give_up:
                    raise self._error()
            if self._timeout is not None and busy and self._end_stuck(busy, self._timeout):
                continue
            if not self._failures and (not busy or (enough is not None and enough())):
                self._settled = not any([worker.requests for worker in self.workers])  # noqa: C419
                self.backend.note_caller_away()
                return
            if (left := self.deadline - time.monotonic()) < 0:
                raise DeadlinePassed
            self.backend.wait(busy, min(self._poll_seconds, 0.05 if self._failures else left))

    def abandon(self) -> None:
        """Stop waiting for what an error or Ctrl-C left behind. Those results will be dropped."""
        self._abandoned, self._broadcast, self._failures, self.values = self._ticket, None, [], {}

    def check_alive(self) -> None:
        """Raise if a worker has been lost for good."""
        if self._fatal is not None:
            raise self._fatal.as_error(" Its envs are gone: close this and make a new one, or use on_error='restart'.")
        if os.getpid() != self._pid and not self.backend.survives_fork:
            raise RuntimeError("These envs belong to the process that made them. Make new ones after a fork.")

    def close(self, seconds: float | None = None) -> None:
        """Close the envs and end the workers, within `seconds` in all if that is given. Below 0, just end them."""
        if os.getpid() != self._pid and not self.backend.survives_fork:
            return
        deadline = time.monotonic() + (math.inf if seconds is None else seconds)
        notes: list[str] = []
        try:
            waiting = [] if seconds is not None and seconds < 0 else list(self.workers)
            for worker in waiting:
                self.send(worker, c.Close(worker.indices))
            while waiting := [w for w in waiting if self._is_closing(w, notes)]:
                elapsed = self._time_watched()
                for worker in list(waiting):
                    limit = CLOSE_SECONDS if worker.activity()[1] is Phase.CLOSE else STUCK_SECONDS
                    if time.monotonic() > deadline or (worker.stalled(elapsed) > limit and seconds is None):
                        notes += self._ended_early(worker, f"after {limit if seconds is None else seconds:g} s")
                        waiting.remove(worker)
                        worker.kill()
                self.backend.wait(waiting, 0.02)
        finally:  # Also after Ctrl-C.
            while self.workers:
                self.workers.pop().kill()
            if self.buffers is not None:
                self.buffers.release()
            self.backend.close()
        for note in notes:
            warnings.warn(note, RuntimeWarning, stacklevel=1)

    def _is_closing(self, worker: Worker, notes: list[str]) -> bool:
        try:
            while (result := worker.poll()) is not None:
                notes += result.warnings
                while worker.requests and worker.requests[0].ticket <= result.ticket:
                    worker.requests.popleft()
        except WorkerLost as lost:
            if worker.activity()[1] is Phase.CLOSE:
                notes += self._ended_early(worker, f"when its worker {lost}")
            return False
        return True

    def _ended_early(self, worker: Worker, when: str) -> list[str]:
        index, phase = worker.activity()
        if not worker.requests or self._shards[0].buffers is None:  # They were closed, or the build has failed.
            return []
        where = f"Env {index} was still in {phase.describe()}" if phase else "A worker did not answer"
        return [
            f"{where}, and was ended {when}. Its worker held {name_envs(worker.indices)}, which may not all have "
            "been closed. To wait longer, use close(timeout=...)."
        ]

    def _poll(self, number: int) -> None:
        """Take every result that a worker has ready."""
        while (requests := (worker := self.workers[number]).requests) and requests[-1].ticket > self._abandoned:
            try:
                result = worker.poll()
            except WorkerLost as lost:
                self._lose(worker, self._blame(worker, f"its worker {lost}."))
                continue
            if result is None:
                return
            while requests and requests[0].ticket <= result.ticket:  # An interrupt may have cut earlier ones off.
                request = requests.popleft()
                if request.ticket == result.ticket and request.rebuilds == worker.rebuilds:
                    worker.rebuilds = {}
                if request.ticket == result.ticket > self._abandoned:
                    self._take(worker, request.command, result)
            for text in result.warnings:
                warnings.warn(text, RuntimeWarning, stacklevel=1)

    def _take(self, worker: Worker, command: Command, result: Result) -> None:
        failure, done = result.failure, command.indices
        if failure is not None:  # The worker is sound, and has not touched the envs after that one.
            done = done[: done.index(failure.index) if failure.index in done else 0]
        self.values.update(result.values)
        if result.objects:
            self.buffers.put_objects(result.objects)
        if type(command) is c.Step or type(command) is c.Reset:
            self._stepped |= type(command) is c.Step
            self.finished += done
            if self.restarts is not None and done:
                self.restarts.note_results(done, type(command) is c.Step, result.restarted)
        if failure is None:
            return
        if failure.phase is Phase.CALL or not self._may_restart(worker, failure, [failure.index]):
            self._failures.append(failure)
        else:
            self._resume(worker, [failure.index], [command.only(command.indices[len(done) :])], failure)

    def _lose(self, worker: Worker, failure: Failure) -> None:
        """A worker died or hung, and all of its envs are lost."""
        worker.kill()
        if not self._may_restart(worker, failure, worker.indices):
            self._failures.append(failure)
            self._fatal = failure
            worker.requests.clear()
            return
        number = self.workers.index(worker)
        commands = [request.command for request in worker.requests if request.ticket > self._abandoned]
        replacement = self.backend.start(number, self._shards[number])
        try:
            self._resume(replacement, worker.indices, commands, failure, number)
        finally:
            if self.workers[number] is not replacement:  # After Ctrl-C. It would answer the flags of the next one.
                replacement.kill()

    def _may_restart(self, worker: Worker, failure: Failure, lost: Sequence[int]) -> bool:
        if not self._stepped and failure.phase in (Phase.BUILD, Phase.RESET) and failure.index != worker.indices[0]:
            failure.summary += _ONE_INSTANCE * failure.restartable
        return self.restarts is not None and failure.restartable and self.restarts.allow(failure, lost)

    def _resume(
        self, worker: Worker, lost: Sequence[int], commands: list[Any], failure: Failure, place: int | None = None
    ) -> None:
        """Have the lost envs rebuilt, and send the unfinished commands again. A new worker goes at index `place`."""
        assert self.restarts is not None
        worker.rebuilds = worker.rebuilds | {index: self.restarts.rebuild(index, self.options[index]) for index in lost}
        if place is not None:
            self.workers[place] = worker
        for command in commands:
            if type(command) is c.Reset and failure.phase is Phase.RESET:  # That seed may be what made it fail.
                command = replace(command, seeds={**command.seeds, failure.index: None})
            self.send(worker, command)

    def _time_watched(self) -> float:
        """The time since the last look. A long gap counts little: the job was suspended, or the caller was away."""
        before, self._looked = self._looked, time.monotonic()
        return min(self._looked - before, 2 * self._poll_seconds)

    def _end_stuck(self, busy: Sequence[Worker], timeout: float) -> bool:
        """End a worker that has been on one step, reset or call of one env for too long."""
        elapsed = self._time_watched()
        for worker in busy:
            command = worker.requests[0].command
            slow = isinstance(command, c.Build | c.Snapshot | c.Restore) or getattr(command, "slow", False)
            starting = worker.activity()[1] is Phase.BUILD or (not worker.activity()[1] and bool(worker.rebuilds))
            limit = timeout + START_SECONDS * (slow or starting)
            if worker.stalled(elapsed) > limit:
                failure = self._blame(worker, f"it did not return within the timeout of {limit:g} s.")
                self._lose(worker, replace(failure, timed_out=True, details=worker.stack()))
                return True
        return False

    def _blame(self, worker: Worker, what: str) -> Failure:
        index, phase = worker.activity()
        if phase:
            return Failure(index, phase, f"failed in {phase.describe()}: {what}")
        index = worker.requests[0].command.indices[0]
        return Failure(index, Phase.IDLE, f"failed: {what} That worker held {name_envs(worker.indices)}.")

    def _error(self) -> BaseException:
        failure = min(self._failures, key=lambda failure: failure.index)
        self._failures = []
        original = failure.original()
        if failure.phase is Phase.CALL and isinstance(original, Exception):
            original.__cause__ = replace(failure, error=None).as_error()
            return original  # With its own type, so that `except AttributeError` works.
        return failure.as_error()


class DeadlinePassed(Exception):
    """`Supervisor.deadline` has passed."""
