"""Starting and ending a worker's process.

By default it is a new interpreter, so it is safe to start after torch or threads. It never imports the caller's
script, so that needs no `__main__` guard and its heavy imports are not repeated.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from envkit.system.resources import OPENMP_BINDING
from envkit.vec import serialization
from envkit.vec.backends.worker_main import WorkerHandles, run_forked
from envkit.vec.shard import ShardSpec

# The script's folder must not shadow the standard library before the caller's own `sys.path` is in place.
_BOOT = (
    "import sys; sys.path[:] = [p for p in sys.path if p]; import pickle, signal; "
    "signal.signal(signal.SIGTERM, lambda *_: None); "
    "sys.path[:], sys.argv[:], arguments = pickle.load(sys.stdin.buffer); "
    "from envkit.vec.backends.worker_main import run_spawned; run_spawned(*pickle.loads(arguments))"
)


class Child:
    """A process outside the terminal's process group, so that Ctrl-C reaches the caller alone.

    Attributes:
        lifeline: A pipe. The process ends when this closes, however the caller went.
    """

    def __init__(self, process: Any, lifeline: BinaryIO) -> None:
        self._process, self.lifeline, self.pid = process, lifeline, process.pid
        self._end_job = _put_in_job(process) if sys.platform == "win32" else None

    def exit_code(self, seconds: float = 0.0) -> int | None:
        """Wait this long for it to end. None means that it has not."""
        deadline, process = time.monotonic() + seconds, self._process
        while (code := process.poll() if hasattr(process, "poll") else process.exitcode) is None:
            if time.monotonic() >= deadline:
                break
            time.sleep(0.001)
        return code

    def kill(self) -> int | None:
        """End it, with any process that its envs started, and return its exit code."""
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()
        if self._end_job is not None:
            self._end_job()
        code = self.exit_code(1.0)
        if code is not None and hasattr(self._process, "close"):
            self._process.close()
        return code


def _put_in_job(process: Any) -> Callable[[], object]:
    """Have Windows kill a process and its children when the result is called, or when this process ends.

    That works even while an env is stuck holding the GIL.
    """
    assert sys.platform == "win32"
    kernel, pointer = ctypes.WinDLL("kernel32"), ctypes.c_void_p  # type: ignore[attr-defined]
    kernel.CreateJobObjectW.restype = pointer
    job = pointer(kernel.CreateJobObjectW(None, None))
    limits = (ctypes.c_uint32 * (36 if ctypes.sizeof(pointer) == 8 else 28))()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
    limits[4] = 0x2000  # LimitFlags: JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
    kernel.AssignProcessToJobObject(job, pointer(int(process._handle)))
    close = weakref.finalize(process, kernel.CloseHandle, job)
    close.atexit = False  # The envs are closed at exit first.
    return close


def spawn(connection: socket.socket, links: WorkerHandles, same_session: bool) -> Child:
    """Start a new interpreter.

    Linux may schedule by session. In the caller's, a CPU passes between the two sooner. In its own, a worker that is
    woken gets its CPU back sooner from the caller's other threads, such as torch's.
    """
    command = [sys.executable, *(f"-W{option}" for option in sys.warnoptions), "-c", _BOOT]
    # With these, every worker that imports torch would bind itself to the job's first CPU.
    variables = {name: value for name, value in os.environ.items() if name not in OPENMP_BINDING}
    options: dict[str, Any] = {"stdin": subprocess.PIPE, "env": variables}
    link: int | bytes
    if sys.platform == "win32":
        # A virtual environment's python.exe is a launcher, whose child could not take the shared socket.
        command[0], variables["__PYVENV_LAUNCHER__"] = getattr(sys, "_base_executable", sys.executable), sys.executable
        process = subprocess.Popen(command, creationflags=subprocess.CREATE_NEW_PROCESS_GROUP, **options)
        link = connection.share(process.pid)
    else:
        link = connection.fileno()
        inherited: Any = (link, links.block, links.control, *links.events)
        options |= {"process_group": 0} if same_session and sys.version_info >= (3, 11) else {"start_new_session": True}
        process = subprocess.Popen(command, pass_fds=inherited, **options)
    authkey = bytes(multiprocessing.current_process().authkey) if "multiprocessing.managers" in sys.modules else None
    lifeline: Any = process.stdin
    with contextlib.suppress(OSError):  # If it is dead already, its exit code will say how.
        lifeline.write(pickle.dumps((list(map(str, sys.path)), sys.argv, pickle.dumps((link, authkey, links)))))
        lifeline.flush()
    return Child(process, lifeline)


def fork(connection: socket.socket, callers_end: socket.socket, links: WorkerHandles, spec: ShardSpec) -> Child:
    """Through `multiprocessing`, which repairs its proxies, queues and locks in the child."""
    for value in list(vars(sys.modules["__main__"]).values()):
        if isinstance(value, type) and value.__module__ == "__main__":
            with contextlib.suppress(Exception):  # This gives the class one identity in both processes.
                serialization.dumps(value)
    read_end, write_end = os.pipe()
    lifeline = os.fdopen(write_end, "wb")

    def main() -> None:
        lifeline.close()
        callers_end.close()
        run_forked(connection, read_end, links, spec)

    try:
        process = multiprocessing.get_context("fork").Process(target=main, name="envkit-worker", daemon=False)
        process.start()
    finally:
        os.close(read_end)
    return Child(process, lifeline)


def fill_standard_streams() -> None:
    """In a daemon with 0, 1 or 2 closed, our descriptors would take those numbers, which a worker uses as streams."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def describe_exit(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code}"
    try:
        name = signal.Signals(-code).name
    except ValueError:
        name = "a signal"
    hint = ", as happens when memory runs out" if name == "SIGKILL" else ""
    return f"was killed by {name} (signal {-code}){hint}"


@contextlib.contextmanager
def explaining_descriptors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
        advice = "Each worker needs up to four descriptors. Use fewer workers, or raise the limit with `ulimit -n`"
        raise OSError(error.errno, f"{error.strerror} while starting workers. {advice}") from None
