"""Letting what a worker's envs left running finish, as the end of a Python program would."""

import atexit
import contextlib
import ctypes
import functools
import gc
import io
import os
import sys
import threading
import time
from typing import Any

from envkit.system.resources import is_running
from envkit.vec.process import output

CHILD_SECONDS = 3.0


@functools.cache  # Once.
def wind_down() -> None:
    """Wait for threads, run exit handlers, close files, and give child processes `CHILD_SECONDS` to end."""
    threading._shutdown()  # type: ignore[attr-defined]
    if util := sys.modules.get("multiprocessing.util"):
        atexit.unregister(util._exit_function)  # It would wait for a child without limit.
    atexit._run_exitfuncs()
    deadline = time.monotonic() + CHILD_SECONDS
    if util:
        (ending := threading.Thread(target=_end_multiprocessing, args=(util,), daemon=True)).start()
        ending.join(CHILD_SECONDS)
    _close_files()
    while _has_children():
        if time.monotonic() > deadline:
            return output.warn(
                f"A process that an env started was still running {CHILD_SECONDS:g} s after the env was closed, and "
                "was killed. Have the env's close() end it, or wait for it."
            )
        time.sleep(0.01)


def _end_multiprocessing(util: Any) -> None:
    util._exit_function()
    with contextlib.suppress(Exception):  # This helper would otherwise run until its parent has ended.
        sys.modules["multiprocessing.resource_tracker"]._resource_tracker._stop()


def _close_files() -> None:
    """Write out what is buffered in files that were left open. One that compresses has to be closed for that."""
    gc.collect()
    files: list[Any] = [each for each in gc.get_objects() if issubclass(type(each), io.IOBase.__mro__[1])]
    files.sort(key=lambda file: isinstance(file, io.BufferedWriter) - isinstance(file, io.TextIOBase))  # Outer first.
    files.append(sys.__stdout__)
    for file in files:
        with contextlib.suppress(Exception):
            file.close() if type(file).__module__ in ("gzip", "bz2", "lzma") else file.flush()
    if sys.platform != "win32":
        ctypes.CDLL(None).fflush(None)


def _has_children() -> bool:
    """Whether any other process would be killed with this one."""
    me = os.getpid()
    if sys.platform == "win32":
        counts = (ctypes.c_uint32 * 12)()  # JOBOBJECT_BASIC_ACCOUNTING_INFORMATION
        kernel = ctypes.WinDLL("kernel32")
        job = kernel.OpenJobObjectW(4, False, f"envkit-job-{me}")  # JOB_OBJECT_QUERY. A handle fits in an int.
        kernel.QueryInformationJobObject(job, 1, counts, ctypes.sizeof(counts), None)
        kernel.CloseHandle(job)
        return counts[10] > 1  # ActiveProcesses
    if sys.platform == "linux":
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                if pid != me == os.getpgid(pid) and is_running(pid):
                    return True
        return False
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(0, os.WNOHANG)[0]:
            pass
        return True
    return False
