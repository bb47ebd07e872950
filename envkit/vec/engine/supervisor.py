"""The workers of one vector env or pool: start their envs, wait for them, and deal with those that fail."""

import contextlib
import math
import os
import pickle
import threading
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from envkit.checks import real_number
from envkit.system.resources import usable_memory
from envkit.vec.engine import blame
from envkit.vec.engine.backend import Backend, Worker, WorkerLost
from envkit.vec.engine.closing import STUCK_SECONDS, close_workers
from envkit.vec.engine.commands import Command, Failure, Phase, Result
from envkit.vec.engine.idleness import MOSTLY_WAITS
from envkit.vec.engine.restarts import RestartPolicy, Settings
from envkit.vec.engine.shard import Replacement, ShardSpec
from envkit.vec.gymnasium_api import ClosedError
from envkit.vec.memory.buffers import Buffers, BufferSpec
from envkit.vec.memory.lending import LEND_FROM_BYTES, SLABS
from envkit.vec.memory.states import CALL, CALL_BYTES, DONE, GO, HELD, NEVER, SENT, WANTED, Envs, States
from envkit.vec.serialization import Packed, pack

START_SECONDS = 60.0  # Added to `timeout` for work that may import libraries: building, snapshots and rendering.
_GRACE_SECONDS = 0.5  # After a failure, the wait for others, so that the lowest index is raised on every back end.


class DeadlinePassed(Exception):
    """The time of `Supervisor.at_most` is up. Waiting again goes on from there."""


class Supervisor:
    """Workers, with their envs' states and buffers.

    Attributes:
        restarts: None unless failed envs are replaced.
        values: What the call under way has returned so far, by env.
        close_at: When to stop waiting, after a `close` from another thread or a signal handler.
    """

    def __init__(self, backend: Backend, shards: list[ShardSpec], settings: Settings, timeout: float | None) -> None:
        self.backend, self._shards, self.settings, self._timeout = backend, shards, settings, timeout
        self.states = backend.states or States(len(settings.seeds))
        self.states.count_among(self.states.everyone)
        self.workers: list[Worker] = []
        self.buffers: Buffers = None  # type: ignore[assignment]
        self.restarts: RestartPolicy | None = None
        self._deadline = self.close_at = math.inf
        self._owners = {index: number for number, shard in enumerate(shards) for index in shard.indices}
        self._by_flags, self._calls_by_flags, self._in_pool = False, False, shards[0].in_pool
        self._behind: set[int] = set()  # The workers that may still be at something that nobody waits for.
        self._called: Collection[int] = ()
        self.values: dict[int, Packed] = {}
        self._output: dict[int, list[Any]] = {}
        self._failures: list[Failure] = []
        self._fatal: Failure | None = None
        self._steps = 0
        self._advised = False
        self._poll_seconds = 0.2 if timeout is None else min(timeout / 10, 0.1)
        self._next_look = 0.0
        self._closed = threading.Event()
        self._pid = os.getpid()

    def start(self, envs: Envs) -> None:
        """Have these envs step with the actions in the buffers."""
        if self._behind:
            self._catch_up(range(len(self.workers)))
        self._steps += 1
        if self._by_flags:
            self.backend.flag(envs)
        else:
            indices, objects = envs.tolist() if isinstance(envs, np.ndarray) else envs, self.buffers.actions.objects
            own = (
                {i: ({row: objects[row] for row in self.buffers.spec.rows([i])},) for i in indices} if objects else None
            )
            self._submit(Command("step", indices, own=own))

    def wait(self, count: int) -> None:
        """Wait until `count` envs are DONE.

        Raises:
            EnvError: The failure with the lowest index.
        """
        self.states.words[WANTED] = count
        if self.backend.join(self._poll_seconds if self._deadline == math.inf else 0.0) != DONE or self._failures:
            self._gather(range(len(self.workers)), stepping=True)

    def wait_for_some(self, count: int) -> None:
        """The same while other envs go on. One of those may be stuck or lost, so look at them now and then."""
        if self._behind:
            self._catch_up(range(len(self.workers)))
        self.wait(count)
        if (now := time.monotonic()) > self._next_look:
            self._next_look = now + self._poll_seconds
            self._gather(range(len(self.workers)), stepping=True)

    @contextlib.contextmanager
    def at_most(self, timeout: float | None) -> Iterator[None]:
        """Have the waits in a `with` block raise `DeadlinePassed` after this many seconds."""
        try:
            if timeout not in (None, math.inf):
                self._deadline = time.monotonic() + real_number("timeout", timeout, 0)
            yield
        finally:
            self._deadline = math.inf

    def hold_all(self) -> None:
        """Before only some envs of a vector env move. Its other results must not count as theirs."""
        self._catch_up(range(len(self.workers)))
        self.states.set(self.states.everyone, HELD)
        self.buffers.infos.ids.fill(0)

    def reset(self, command: Command) -> None:
        """Start a reset. `wait` waits for it as for a step."""
        self._catch_up(range(len(self.workers)))
        settings = self.settings
        settings.started, (settings.mode,) = True, command.arguments
        for index, (seed, _) in (command.own or {}).items():
            if seed is not None:
                settings.seeds[index], settings.counts[index] = seed, 0
        if self.restarts is not None:
            self.restarts.resetting.update(command.indices)
        self._submit(command)

    def start_call(self, command: Command) -> None:
        """Send any other command. No step or reset may be under way, unless it was abandoned."""
        shares = self._shares(command.indices)
        if self._behind:
            self._catch_up(shares)
        self._behind.update(shares)  # Until `finish_call` ends well.
        self._called, self.values, self._failures = shares, {}, []
        for number, share in shares.items():
            self.workers[number].ask(command.only(share))

    def finish_call(self) -> dict[int, Packed]:
        """Wait for that command, and return its values by env."""
        self._gather(self._called, stepping=False)
        self._behind.difference_update(self._called)
        values, self.values = self.values, {}
        return values

    def call_by_flags(self, command: Command) -> tuple[Any, ...] | None:
        """Do a small call of every env as a step is done, and return its values. None if it needs messages."""
        states = self.states
        if not self._calls_by_flags or self._behind or command.indices != states.everyone or command.own:
            return None
        if command.job != "call" or command.slow or len(call := pickle.dumps(command.arguments)) > CALL_BYTES:
            return None
        self._behind.update(range(len(self.workers)))  # Until this ends well.
        states.call[: len(call)], states.words[CALL] = call, len(call)
        self.backend.flag(states.everyone)
        self.wait(len(states.everyone))
        states.words[CALL] = 0
        self._behind.clear()
        return self.buffers.final_infos.values("value", len(states.everyone))

    def abandon(self) -> None:
        """Stop waiting for what is under way, or what an error or Ctrl-C left behind. Its results will be dropped."""
        self._behind.update(range(len(self.workers)))
        self._failures = []
        if self.restarts is not None:
            self.restarts.unreported.clear()

    def launch(self) -> None:
        for number, shard in enumerate(self._shards):
            self.workers.append(self.backend.start(number, shard))
        if self._in_pool and self._timeout is not None:
            threading.Thread(target=self._keep_watch, name="envkit-timeout", daemon=True).start()

    def allocate(self, spec: BufferSpec, may_lend: bool) -> None:
        """Allocate the buffers, or raise MemoryError before any memory is touched."""
        sizes, room, backup = Buffers(spec, None), usable_memory(), self._shards[0].restarts
        if may_lend and self.backend.lends and LEND_FROM_BYTES <= sizes.observation_bytes <= room / 50:
            sizes = Buffers(spec := spec._replace(slabs=SLABS), None)
        if (needed := sizes.size + sizes.observation_bytes * backup) > room:
            raise MemoryError(
                f"The buffers for n={spec.n} envs need {needed:,} bytes, but only {room:,} are available. "
                "Use a smaller n or smaller observations."
            )
        self.buffers = self.backend.allocate(spec, sizes.size)

    def attach(self) -> None:
        """End the build: give the shards their buffers. Only failures after this are restarted."""
        spec = pack(self.buffers.spec, "The spaces")
        self.start_call(Command("attach", self.states.everyone, (spec,)))
        self.finish_call()
        self._shards = [shard._replace(buffers=spec) for shard in self._shards]
        reach = self.backend.shares_objects or self.buffers.actions.all_arrays
        self._by_flags = self.backend.states is not None and reach
        self.restarts = RestartPolicy(self.buffers) if self._shards[0].restarts else None
        self._calls_by_flags = self.backend.states is not None and not (self._in_pool or self.restarts)

    def check_alive(self) -> None:
        """Raise if a worker has been lost for good."""
        if self._fatal is not None:
            advice = "" if self.restarts else ", or use on_error='restart'"
            raise self._fatal.as_error(f" Its envs are gone: close this and make a new one{advice}.")
        if not self.backend.survives_fork and os.getpid() != self._pid:
            raise RuntimeError("These envs belong to the process that made them. Make new ones after a fork.")

    def close(self, seconds: float | None = None) -> None:
        """Close the envs and end the workers, within `seconds` in all if that is given. Below 0, just end them."""
        if os.getpid() != self._pid and not self.backend.survives_fork:
            return
        self._closed.set()
        self.states.words[WANTED] = NEVER
        try:
            workers, self.workers = self.workers, []
            close_workers(self.backend, workers, seconds, built=self._shards[0].buffers is not None)
        finally:  # Also after Ctrl-C.
            if self.buffers is not None:
                self.buffers.release()
            self.states = States(0)
            self.backend.close()

    def _shares(self, indices: Sequence[int]) -> dict[int, Sequence[int]]:
        """Each worker's part of these envs, by its number."""
        if indices == self.states.everyone:
            return {number: shard.indices for number, shard in enumerate(self._shards)}
        shares: dict[int, Any] = {}
        for index in indices:
            shares.setdefault(self._owners[index], []).append(index)
        return shares

    def _submit(self, command: Command) -> None:
        self.states.set(command.indices, SENT)
        for number, share in self._shares(command.indices).items():
            worker = self.workers[number]
            # With at most half of its envs in one request, a pool's worker has more to do while results are taken.
            most = max(len(worker.indices) // 2, 1) if self._in_pool else len(share)
            for start in range(0, len(share), most):
                worker.ask(command.only(share[start : start + most]))

    def _catch_up(self, numbers: Collection[int]) -> None:
        """Wait until none of these workers is behind. Then no late result can be taken for a new one."""
        if behind := sorted(self._behind.intersection(numbers)):
            self._failures = []
            for number in behind:
                self.workers[number].requests.clear()
                self.workers[number].ask(Command("catch_up", self.workers[number].indices))
            self._gather(behind, stepping=False, patience=STUCK_SECONDS)
            if len(behind) == len(self._behind):
                self.states.words[CALL] = 0
            self._behind.difference_update(behind)

    def _gather(self, numbers: Collection[int], stepping: bool, patience: float = math.inf) -> None:
        """Take these workers' results: if `stepping`, until enough envs are done, and else until all are in."""
        states, workers = self.states, self.workers
        give_up, speak_up = math.inf, time.monotonic() + patience
        if not stepping:
            states.words[WANTED] = NEVER
        try:
            while True:
                busy = [workers[number] for number in numbers if self._poll(number, stepping)]
                if self._failures:
                    states.words[WANTED] = NEVER
                    if self._fatal or any(failure.phase is not Phase.CALL for failure in self._failures):
                        give_up = min(give_up, time.monotonic() + _GRACE_SECONDS)  # After a mere call, all finish.
                    if not busy or (stepping and self._in_pool) or time.monotonic() > give_up:
                        failures, self._failures = self._failures, []
                        raise blame.first_error(failures)
                if self._timeout is not None and self._end_stuck(busy, self._timeout):
                    continue
                if not busy or states.enough():
                    return
                now = time.monotonic()
                if now > self.close_at:
                    raise ClosedError("These envs were closed while this call waited for them.")
                if now > self._deadline:
                    raise DeadlinePassed
                if now > speak_up:
                    speak_up = math.inf
                    blame.warn_of_behind(busy)
                self.backend.wait(busy, min(0.005 if self._failures else self._poll_seconds, self._deadline - now))
        finally:
            while self._output:
                self.backend.replay(self._output.pop(min(self._output)))

    def _poll(self, number: int, stepping: bool) -> bool:
        """Take every result that a worker has ready. Returns whether it owes more."""
        while (requests := (worker := self.workers[number]).requests) or (stepping and self._is_stepping(worker)):
            try:
                result = worker.poll()
            except WorkerLost as lost:
                self._lose(number, blame.lost(worker, self.states, f"its worker {lost}."))
                continue
            if result is None:
                return bool(requests) or self._is_stepping(worker)
            if result.output:
                self._output.setdefault(number, []).extend(result.output)
            if requests and requests[0].ticket == result.ticket:
                requests.popleft()
                self._take(worker, result)
            elif stepping:  # It is that of flagged envs. Any other is from before catching up.
                self._take(worker, result)
            for text in result.warnings:
                warnings.warn(text, RuntimeWarning, stacklevel=1)
        return False

    def _is_stepping(self, worker: Worker) -> bool:
        return GO in (states := self.states.of(worker.indices)) or SENT in states

    def _take(self, worker: Worker, result: Result) -> None:
        if result.values:
            self.values.update(result.values)
        if result.objects:
            self.buffers.put_objects(result.objects)
        if result.statistics:
            self.settings.statistics.update(result.statistics)
        if result.restarted and self.restarts is not None:
            self.restarts.unreported.update(result.restarted)
        if result.done:
            self.states.set(result.done, DONE)
        if (failure := result.failure) is not None:  # The worker is sound, and has not touched the envs after that one.
            assert result.undone is not None
            if failure.phase is not Phase.CALL and self._may_restart(worker, failure, [failure.index]):
                replacement = self._replacements([failure.index])[failure.index]
                worker.ask(Command("rebuild", [failure.index], (replacement,)))
                self._redo(worker, [result.undone], failure)
            else:
                self._failures.append(failure)
                if result.undone.moves:
                    self.states.set(result.undone.indices, HELD)
        if result.mostly_waits and not self._advised:
            self._advised = True
            warnings.warn(MOSTLY_WAITS.format(n=len(self._owners)), RuntimeWarning, stacklevel=1)

    def _lose(self, number: int, failure: Failure) -> None:
        """A worker died or hung, and all of its envs are lost."""
        worker = self.workers[number]
        worker.kill()
        if worker.last_output:
            self._output.setdefault(number, []).extend(worker.last_output)
            worker.last_output = ()
        running = self.states.running(worker.indices)
        if not self._may_restart(worker, failure, worker.indices):
            self._failures.append(failure)
            self._fatal = failure
            worker.requests.clear()
            self.states.set(running, HELD)
            return
        self.states.set(running, SENT)
        commands = [command for command in worker.requests if command.job != "rebuild"]
        asked = {index for command in commands for index in command.indices}
        if number not in self._behind and (flagged := [index for index in running if index not in asked]):
            commands.append(Command("step", flagged))
        spec = self._shards[number]._replace(replacements=self._replacements(worker.indices))
        self.workers[number] = self.backend.start(number, spec)
        self._redo(self.workers[number], commands, failure)

    def _may_restart(self, worker: Worker, failure: Failure, lost: Sequence[int]) -> bool:
        if not failure.restartable:
            return False
        if not self._steps and failure.phase in (Phase.BUILD, Phase.RESET) and failure.index != worker.indices[0]:
            failure.summary += blame.ONE_INSTANCE
        if self._steps <= 1 and failure.error is not None and self.backend.hint:
            failure.summary += f" {self.backend.hint.strip()}"
        return self.restarts is not None and self.restarts.allow(failure, lost)

    def _replacements(self, lost: Sequence[int]) -> dict[int, Replacement]:
        assert self.restarts is not None
        self.restarts.roll_back([index for index in lost if self.states.bytes[index] != DONE])
        return {index: self.settings.replacement(index, self.buffers) for index in lost}

    def _redo(self, worker: Worker, commands: Sequence[Command], failure: Failure) -> None:
        for command in commands:
            if command.job == "reset" and failure.phase is Phase.RESET and command.own and failure.index in command.own:
                command.own[failure.index] = (None, *command.own[failure.index][1:])  # That seed may be the cause.
            worker.ask(command)

    def _keep_watch(self) -> None:
        """Time a pool's envs while the caller is away."""
        while not self._closed.wait(self._poll_seconds):
            for worker in self.workers:
                worker.watch_if_busy(2 * self._poll_seconds)

    def _end_stuck(self, busy: Sequence[Worker], timeout: float) -> bool:
        """End a worker that has been on one step, reset or call of one env for too long."""
        for worker in busy:
            _, phase, count = worker.activity()
            slow = phase is Phase.BUILD or not count or (bool(worker.requests) and worker.requests[0].slow)
            limit = timeout + START_SECONDS * slow
            if worker.watch(2 * self._poll_seconds) > limit:
                failure = blame.lost(worker, self.states, f"it did not return within the timeout of {limit:g} s.")
                self._lose(self.workers.index(worker), replace(failure, timed_out=True, details=worker.stack()))
                return True
        return False
