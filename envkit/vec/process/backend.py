"""Shards in child processes: the caller's side."""

import contextlib
import functools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from envkit.logs.relay import LogCall
from envkit.system.resources import usable_cpus
from envkit.vec.engine.backend import Backend, Worker, WorkerLost
from envkit.vec.engine.commands import Command, Result
from envkit.vec.engine.local import LocalWorker
from envkit.vec.engine.shard import COUNT, PHASE, Factory, ShardSpec
from envkit.vec.memory.buffers import Buffers, BufferSpec
from envkit.vec.memory.states import GO, NEVER, SENT, WANTED, Envs
from envkit.vec.process import channel, output, waking, worker
from envkit.vec.process.block import SharedBlock
from envkit.vec.process.child import Child
from envkit.vec.process.launcher import Launcher
from envkit.vec.process.polling import NOWHERE, current_cpu

_SPIN_SECONDS = 0.005  # The longest that anyone polls before sleeping.
_QUICK_SECONDS = 0.001  # Workers spin only while the caller comes back this soon: otherwise a policy needs the CPU.
_ADVICE_SECONDS = 0.001  # Between quick steps, the caller looks up its CPU only this often.
_CHECK_SECONDS = 0.2  # How often to look for a dead worker whose socket one of its children holds open.


class ProcessWorker(Worker):
    """One child process.

    Attributes:
        episodes: The log calls that its envs have sent, on a Ray node.
    """

    def __init__(self, indices: range, posted: Any, child: Child, backend: "ProcessBackend") -> None:
        super().__init__(indices, posted)
        self._child, self._backend, self.channel = child, backend, child.channel
        self._next_check = 0.0
        self.episodes: list[LogCall] = []

    def send(self, command: Command | tuple[()]) -> None:
        self._backend.note_caller_back()
        if not self._child.ending:
            self.channel.send(command)

    def poll(self) -> Result | None:
        if self._child.ending:
            raise WorkerLost(self._child.ending)
        while type(message := self.channel.receive()) is LogCall:
            self.episodes.append(message)
        if message is None and (self.channel.ended or self._has_exited()):
            self._child.exit_code(1.0)
            self.kill()
            raise WorkerLost(self._child.ending)
        if message is not None:
            self._backend.left = time.perf_counter()
            if message.output:
                self._backend.launcher.hear(message.output)
        return message

    def stack(self) -> str:
        return self._child.stack()

    def kill(self) -> None:
        if not self._child.ending:
            self._child.kill()
            self.posted, self.last_output = list(self.posted), self._child.last_output

    def _has_exited(self) -> bool:
        if (now := time.monotonic()) < self._next_check:
            return False
        self._next_check = now + _CHECK_SECONDS
        return self._child.exit_code() is not None and not self.channel.is_readable()


class ProcessBackend(Backend):
    """Shards in processes, over one block of shared memory.

    Args:
        launcher: Starts them. It is closed with this.
        shards: How many there will be.
        n: How many envs they will hold.
        in_caller: The functions of the envs that the caller steps itself, as shard 0.
        alone: Whether this is all that runs here. On a Ray node it is not, so nothing polls, no memory is reserved,
            steps are messages, and logs are relayed.
    """

    def __init__(
        self,
        launcher: Launcher,
        shards: int,
        n: int = 0,
        in_caller: Mapping[int, Factory] | None = None,
        alone: bool = True,
    ) -> None:
        self.launcher, self._shards, self._n, self._in_caller, self._alone = launcher, shards, n, in_caller, alone
        self._workers_spin = alone and shards <= usable_cpus()
        self._caller_spin = _SPIN_SECONDS if alone and shards + (not in_caller) <= usable_cpus() else 0.0
        self.left = self._advised = 0.0  # When the caller last got results, and when it last told workers how to wait.
        self._local: LocalWorker | None = None
        self._remote: dict[int, ProcessWorker] = {}
        with contextlib.ExitStack() as stack:
            stack.callback(launcher.close)
            self._block, control = (stack.enter_context(contextlib.closing(SharedBlock())) for _ in range(2))
            self._control = waking.ControlBlock(control.allocate(waking.ControlBlock.size(n, shards)), n, shards)
            self._control.words[waking.CALLER_CPU] = NOWHERE
            self._control.words[waking.CALLER_SPINS] = self._caller_spin > 0
            self._handles = [self._block.handle, control.handle]
            if alone and waking.is_supported():
                self._end = stack.enter_context(contextlib.closing(waking.CallerEnd(self._control)))
                self._handles += self._end.events
                self.states, self.lends = self._control.states, True
            launcher.prepare(self._handles)
            self._release = stack.pop_all().close

    @property
    def hint(self) -> str:  # type: ignore[override]
        return "" if self._in_caller else self.launcher.hint

    def start(self, number: int, shard: ShardSpec) -> Worker:
        if self._in_caller and number == 0:
            self._local = LocalWorker(shard, self._in_caller, self)
            return self._local
        activity = self._control.activities[number]
        activity[PHASE] = activity[COUNT] = self._control.asleep[number] = 0
        setup = worker.WorkerSetup(shard, number, self._shards, self._n, not self._alone)
        child = self.launcher.start(number, functools.partial(worker.main, self._handles, setup))
        self._remote[number] = ProcessWorker(shard.indices, activity, child, self)
        if self.states is not None:
            self._end.watch(self._remote[number].channel)
        return self._remote[number]

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        self.buffers = Buffers(spec, self._block.allocate(size, reserve=self._alone))
        return self.buffers

    def flag(self, envs: Envs) -> None:
        self.note_caller_back()
        if not (asleep := self._end.flag(envs)):
            return
        if 2 * len(envs) < self._n and (sleepers := asleep.count(1)) > 2:
            states = self._control.states
            needed = [each for n, each in self._remote.items() if asleep[n] and GO in states.of(each.indices)]
            if 2 * len(needed) < sleepers:
                for each in needed:
                    each.send(())
                return
        self._end.wake_all()

    def join(self, seconds: float) -> int:
        if self.states is None:
            return SENT
        if self._local is not None:
            self._local.step_flagged()
        news = self._end.join(seconds, self._caller_spin)
        self.left = time.perf_counter()
        return news

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        channels = [each.channel for each in workers if isinstance(each, ProcessWorker)]
        if len(channels) < len(workers):
            return
        also = []
        if self.states is not None and self.states.words[WANTED] != NEVER:
            also.append(self._end.arm())
            if self.states.enough():
                return
        channel.wait(channels, min(seconds, _CHECK_SECONDS), self._caller_spin, also)

    def replay(self, records: Sequence[Any]) -> None:
        output.replay(records)

    def note_caller_back(self) -> None:
        """Tell workers whether to poll for the next step, and which CPU to leave to the caller meanwhile."""
        if self.left and self._workers_spin:
            now = time.perf_counter()
            quick, self.left = now - self.left < _QUICK_SECONDS, 0.0
            if quick and now - self._advised < _ADVICE_SECONDS:
                return
            self._advised, words = now if quick else 0.0, self._control.words
            words[waking.SPIN_MICROSECONDS] = int(_SPIN_SECONDS * 1e6) if quick else 0
            # A slow caller may be on another CPU next time.
            words[waking.CALLER_CPU] = current_cpu() if quick and self._in_caller else NOWHERE

    def close(self) -> None:
        self._release()
        for name in ("buffers", "_control", "_end", "_local", "states"):
            setattr(self, name, None)
