"""Shards in child processes: the caller's side.

A worker is a new interpreter, not a fork, so it is safe to start after torch or threads. It never imports the
caller's script, so that needs no `__main__` guard and its heavy imports are not repeated.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from gymnasium.vector import AutoresetMode

from envkit.system.resources import usable_cpus
from envkit.vec.reports import Job, Report
from envkit.vec.shipping import ShippedFactory, export_registry
from envkit.vec.workers import channel, express
from envkit.vec.workers.base import Site, Worker, WorkerLost
from envkit.vec.workers.local import LocalWorker
from envkit.vec.workers.memory import SharedBlock
from envkit.vec.workers.placement import NOWHERE, current_cpu

# The script's folder must not shadow the standard library before the caller's own `sys.path` is in place.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p]; import pickle; "
    "sys.path[:], sys.argv[:], link, *blocks = pickle.load(sys.stdin.buffer); "
    "from envkit.vec.workers.serve import serve; serve(link, *blocks)"
)
_SPIN_SECONDS = 0.005  # The longest that anyone polls before sleeping.
_BRISK_SECONDS = 0.001  # Workers spin only while the caller comes back this soon: otherwise a policy needs the CPU.
_CHECK_SECONDS = 0.2  # How often to look for a dead worker whose socket one of its children holds open.

_live: weakref.WeakSet[ProcessWorker] = weakref.WeakSet()


class ProcessWorker(Worker):
    def __init__(self, slots: range, mode: AutoresetMode, site: ProcessSite) -> None:
        super().__init__(slots)
        self._site = site
        self._stopped = False
        self._next_check = 0.0
        ours, theirs = socket.socketpair()
        try:
            with theirs, contextlib.closing(SharedBlock()) as mailbox:
                self.channel = express.connect(ours, mailbox.allocate(express.BLOCK_SIZE), 0)
                self._process = _launch(theirs, site.block.handle, mailbox.handle)
        except BaseException:
            ours.close()
            raise
        _live.add(self)
        self.channel.send((slots, mode, site.registry))

    def send(self, job: Job) -> None:
        ticket, method, indices, each, common = job
        share = None if indices is self.slots else indices  # A range is slow to pickle.
        spin = self._site.worker_spin()
        # A slow caller may be on another CPU next time. Threads that envs start when they are built get every CPU.
        taken = current_cpu() if spin and self._site.local and method == "step" else NOWHERE
        self.channel.send((ticket, method, share, each, common, spin, taken))

    def poll(self) -> tuple[int, Report] | None:
        message = self.channel.receive()
        now = time.perf_counter()
        if message is not None:
            self._site.last_report = now
            return message[0], Report(self.slots if message[1] is None else message[1], *message[2:])
        if self.channel.ended or (now > self._next_check and self._has_exited(now)):
            self.stop(1.0)
            raise WorkerLost(_describe_exit(self._process.returncode))
        return None

    def ask_to_stop(self) -> None:
        if not self._stopped:
            self.channel.send(())

    def stop(self, seconds: float) -> None:
        if self._stopped:
            return
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and time.monotonic() < deadline:
            if self.channel.ended:
                time.sleep(0.002)
            elif self.channel.receive() is None:  # A worker cannot stop while it waits to send a late report.
                channel.wait([self.channel], 0.02)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With any process that its envs started.
        self._process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)
        self.disown()

    def disown(self) -> None:
        """Close this process's ends of the links to the worker."""
        self._stopped = True
        self.channel.close()
        with contextlib.suppress(OSError):
            self._process.stdin.close()  # type: ignore[union-attr]

    def _has_exited(self, now: float) -> bool:
        self._next_check = now + _CHECK_SECONDS
        return self._process.poll() is not None


class ProcessSite(Site):
    """Shards in processes, over one block of shared memory.

    Args:
        processes: How many shards there will be.
        local: The envs that the caller steps itself, if any.
    """

    def __init__(self, processes: int, local: range = range(0)) -> None:
        self.local = local
        self._may_spin = processes + (not local) <= usable_cpus()
        self._spin = 0.0
        self._memory: Any = None
        self.last_report = 0.0
        self.registry = export_registry()
        _fill_standard_streams()
        self.block = SharedBlock()

    def pack(self, index: int, factory: Callable[[], Any]) -> Callable[[], Any]:
        return factory if index in self.local else ShippedFactory(factory)

    def start(self, slots: range, mode: AutoresetMode) -> Worker:
        if slots == self.local:
            return LocalWorker(slots, mode, lambda size: self._memory)
        return ProcessWorker(slots, mode, self)

    def allocate(self, size: int) -> Any:
        self._memory = self.block.allocate(size)
        return self._memory

    def worker_spin(self) -> float:
        """How long a worker may spin after the job that is being sent."""
        if self.last_report and self._may_spin:  # The first job since a report: the caller is back.
            self._spin = _SPIN_SECONDS if time.perf_counter() - self.last_report < _BRISK_SECONDS else 0.0
            self.last_report = 0.0
        return self._spin

    def wait(self, workers: Sequence[Worker], seconds: float) -> None:
        channels = [worker.channel for worker in workers if isinstance(worker, ProcessWorker)]
        if len(channels) == len(workers):
            channel.wait(channels, min(seconds, _CHECK_SECONDS), _SPIN_SECONDS if self._may_spin else 0.0)

    def close(self) -> None:
        self._memory = None
        self.block.close()


def _launch(connection: socket.socket, *blocks: Any) -> subprocess.Popen[bytes]:
    """Start a worker outside the terminal's process group, so that Ctrl-C reaches the caller alone.

    Its standard input stays open as a lifeline: the worker ends when that closes, however the caller went.
    """
    command = [sys.executable, *(f"-W{option}" for option in sys.warnoptions), "-c", _BOOT]
    link: int | bytes
    if sys.platform == "win32":
        # A virtual environment's python.exe is a launcher, whose child could not take the shared socket.
        command[0] = getattr(sys, "_base_executable", sys.executable)
        variables = {**os.environ, "__PYVENV_LAUNCHER__": sys.executable}
        flags = subprocess.CREATE_NEW_PROCESS_GROUP
        process = subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, creationflags=flags)
        link = connection.share(process.pid)
    else:
        link = connection.fileno()
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=(link, *blocks), start_new_session=True)
    assert process.stdin is not None
    with contextlib.suppress(OSError):  # If it is dead already, `poll` will say how.
        process.stdin.write(pickle.dumps(([str(entry) for entry in sys.path], sys.argv, link, *blocks)))
        process.stdin.flush()
    return process


def _fill_standard_streams() -> None:
    """In a daemon with 0, 1 or 2 closed, our descriptors would take those numbers, which a worker uses as streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = "a signal"
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name} (signal {-code}){hint}"


def _disown_all() -> None:
    for worker in list(_live):
        worker.disown()


if hasattr(os, "register_at_fork"):  # A forked child, such as a data loader's, must not keep our workers alive.
    os.register_at_fork(after_in_child=_disown_all)
