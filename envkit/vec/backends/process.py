"""Shards in child processes: the caller's side."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import time
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from envkit.logs.relay import LogCall
from envkit.system.resources import job_cpus, usable_cpus
from envkit.vec.backends import channel, launch
from envkit.vec.backends import shared_channel as shared
from envkit.vec.backends.base import Backend, Factory, Worker, WorkerLost
from envkit.vec.backends.local import LocalWorker
from envkit.vec.backends.memory import SharedBlock
from envkit.vec.backends.placement import NOWHERE, current_cpu
from envkit.vec.backends.worker_main import STACK_SIGNAL, StartMessage, WorkerHandles
from envkit.vec.buffers import Buffers, BufferSpec
from envkit.vec.commands import Phase, Request, Result
from envkit.vec.registry import World, export_world
from envkit.vec.shard import INDEX, PHASE, ShardSpec

_SPIN_SECONDS = 0.005  # The longest that anyone polls before sleeping.
_SPIN_MICROSECONDS = int(_SPIN_SECONDS * 1e6)
_QUICK_SECONDS = 0.001  # Workers spin only while the caller comes back this soon: otherwise a policy needs the CPU.
_ADVICE_SECONDS = 0.001  # Between quick steps, the caller looks up its CPU only this often.
_CHECK_SECONDS = 0.2  # How often to look for a dead worker whose socket one of its children holds open.

_live: weakref.WeakSet[ProcessWorker] = weakref.WeakSet()


class ProcessWorker(Worker):
    """One child process.

    Attributes:
        episodes: Log rows that its envs have sent, on a Ray node.
    """

    def __init__(
        self, spec: ShardSpec, links: WorkerHandles, control: shared.ControlBlock, world: World | None, mixed: bool
    ) -> None:
        super().__init__(spec.indices)
        self._links, self._control = links, control
        self._activity = control.activities[links.number]
        self._activity[PHASE], control.flags[links.number] = Phase.IDLE, shared.DONE
        control.asleep[links.number] = False
        self._final_activity: tuple[int, Phase] | None = None
        self._ending = "was ended"
        self._next_check = 0.0
        self.episodes: list[LogCall] = []
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                self._child = (
                    launch.spawn(theirs, links, same_session=not mixed)
                    if world
                    else launch.fork(theirs, ours, links, spec)
                )
        except BaseException:
            ours.close()
            raise
        self.channel = channel.Channel(ours)
        _live.add(self)
        try:
            if world:
                self.channel.send(StartMessage(spec, *world))
        except BaseException:
            self.kill()
            raise

    def send(self, request: Request) -> None:
        if self._final_activity is None:
            self.channel.send(request)

    def poll(self) -> Result | None:
        if self._final_activity is not None:
            raise WorkerLost(self._ending)
        if self.broadcast_flag() == shared.DONE:
            return Result(self.requests[0].ticket)
        while type(message := self.channel.receive()) is LogCall:
            self.episodes.append(message)
        if message is None and (self.channel.ended or self._has_exited()):
            self._child.exit_code(1.0)
            self.kill()
            raise WorkerLost(self._ending)
        return message

    def broadcast_flag(self) -> int | None:
        """The worker's flag, if its oldest open request is a step that was broadcast."""
        if (
            self._final_activity is None
            and self.requests
            and self.requests[0].ticket == self._control.words[shared.TICKET]
        ):
            return self._control.flags[self._links.number]
        return None

    def activity(self) -> tuple[int, Phase]:
        return self._final_activity or (self._activity[INDEX], Phase(self._activity[PHASE]))

    def stack(self) -> str:
        area = self._control.stack
        area[:] = bytes(len(area))
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                os.write(self._child.lifeline.fileno(), b"?")
            else:
                start = shared.ControlBlock.size(self._links.shards) - len(area)
                os.lseek(int(self._links.control), start, os.SEEK_SET)  # The worker's descriptor shares this offset.
                os.kill(self._child.pid, STACK_SIGNAL)
        text = b""
        for _ in range(25):
            time.sleep(0.02)
            before, text = text, area.tobytes().rstrip(b"\0")
            if text and text == before:
                break
        lines = [line for line in text.decode(errors="replace").splitlines() if line.startswith(" ")]
        return "\n".join(["It was stuck here (most recent call first):", *lines]) if lines else ""

    def kill(self) -> None:
        if self._final_activity is None:
            self._ending = launch.describe_exit(self._child.kill())
            self.disown()

    def disown(self) -> None:
        """Close this process's ends of the links to the worker."""
        self._final_activity = self.activity()
        del self._activity, self._control
        _live.discard(self)
        self.channel.close()
        with contextlib.suppress(OSError):
            self._child.lifeline.close()

    def _has_exited(self) -> bool:
        if (now := time.monotonic()) < self._next_check:
            return False
        self._next_check = now + _CHECK_SECONDS
        return self._child.exit_code() is not None and not self.channel.is_readable()


class ProcessBackend(Backend):
    """Shards in processes, over one block of shared memory.

    Args:
        shards: How many there will be.
        in_caller: How many envs the caller steps itself, as shard 0.
        fork: Whether workers inherit the caller, rather than start afresh.
        alone: Whether this is all that runs here. On a Ray node it is not, so nothing polls and no memory is reserved.

    Attributes:
        world: What a new interpreter needs of the caller's program.
    """

    def __init__(self, shards: int, in_caller: int = 0, fork: bool = False, alone: bool = True) -> None:
        if fork and not hasattr(os, "fork"):
            raise ValueError("start_method='fork' does not exist on this system. Use 'spawn'.")
        self._shards, self._in_caller, self._fork, self._alone = shards, in_caller, fork, alone
        self._workers_spin = alone and shards <= usable_cpus()
        self._caller_spin = _SPIN_SECONDS if alone and shards + (not in_caller) <= usable_cpus() else 0.0
        self._left = self._advised = 0.0
        self._memory: Any = None
        self._local: LocalWorker | None = None
        self._step = 0, "", 0
        self.world: World | None = None
        self.broadcasts = self.lends = alone and shared.is_supported()
        launch.fill_standard_streams()
        with contextlib.ExitStack() as stack:
            self._block, control = (stack.enter_context(contextlib.closing(SharedBlock())) for _ in range(2))
            self._control = shared.ControlBlock(control.allocate(shared.ControlBlock.size(shards)), shards)
            self._control.words[shared.CALLER_CPU] = NOWHERE
            if self.broadcasts:
                self._shared = shared.SharedMemoryChannel(self._control, bool(in_caller))
                stack.callback(self._shared.close)
            events = self._shared.events if self.broadcasts else []
            self._links = WorkerHandles(0, shards, self._block.handle, control.handle, events, job_cpus())
            self._release = stack.pop_all().close

    def prepare(self, factories: Sequence[Factory]) -> list[Factory]:
        if self._fork:
            return list(factories)
        pickled, self.world = export_world(factories[self._in_caller :], self._in_caller, bool(self._in_caller))
        return [*factories[: self._in_caller], *pickled]

    def start(self, number: int, shard: ShardSpec) -> Worker:
        if self._in_caller and number == 0:
            self._local = LocalWorker(shard, lambda size: self._memory)
            return self._local
        if self._fork and shard.buffers is not None:
            message = "The new worker is a fork of this process as it is now, so it sees changes that others do not."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return ProcessWorker(shard, self._links._replace(number=number), self._control, self.world, self._in_caller > 0)

    def allocate(self, spec: BufferSpec, size: int) -> Buffers:
        self._memory = self._block.allocate(size, reserve=self._alone)
        buffers = Buffers(spec, self._memory)
        self.broadcasts &= len(buffers.actions.arrays) <= shared.MOST_DTYPES
        return buffers

    def broadcast(self, ticket: int, dtypes: str, slab: int) -> None:
        self.note_caller_back()
        self._shared.start(ticket, dtypes, slab)
        self._step = ticket, dtypes, slab

    def join(self, seconds: float) -> bool:
        result = self._local and self._local.shard.step_all(*self._step)
        if result is None and self._shared.join(seconds, self._caller_spin):
            self._left = time.perf_counter()
            return True
        if self._local is not None:
            self._local.ready = result or Result(self._step[0])
        return False

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        remote = [worker for worker in workers if isinstance(worker, ProcessWorker)]
        if len(remote) < len(workers) or not remote:
            return
        also = []
        if any(worker.broadcast_flag() is not None for worker in remote):
            also = [self._shared.rearm()]
            if any(worker.broadcast_flag() == shared.DONE for worker in remote):
                return
        channel.wait([worker.channel for worker in remote], min(seconds, _CHECK_SECONDS), self._caller_spin, also)

    def note_caller_away(self) -> None:
        self._left = time.perf_counter()

    def note_caller_back(self) -> None:
        """Tell workers whether to poll for the next step, and which CPU to leave to the caller meanwhile."""
        if self._left and self._workers_spin:
            now = time.perf_counter()
            quick, self._left = now - self._left < _QUICK_SECONDS, 0.0
            if quick and now - self._advised < _ADVICE_SECONDS:
                return
            self._advised, words = now if quick else 0.0, self._control.words
            words[shared.SPIN_MICROSECONDS] = _SPIN_MICROSECONDS if quick else 0
            # A slow caller may be on another CPU next time.
            words[shared.CALLER_CPU] = current_cpu() if quick and self._in_caller else NOWHERE

    def close(self) -> None:
        self._release()
        for name in ("_memory", "_control", "_shared", "_local"):
            setattr(self, name, None)


def _disown_all() -> None:
    for worker in list(_live):
        worker.disown()


if hasattr(os, "register_at_fork"):  # A forked child, such as a data loader's, must not keep our workers alive.
    os.register_at_fork(after_in_child=_disown_all)
