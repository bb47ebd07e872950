"""A new interpreter's side of `launcher`: load the user's code, then fork workers or become one."""

import atexit
import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import random
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from envkit.vec.process import output, shutdown
from envkit.vec.process.child import STACK_SIGNAL, receive, send
from envkit.vec.process.fingerprint import Name
from envkit.vec.process.program import Code, Factory
from envkit.vec.registry import WorkersDiffer

Main = Callable[[socket.socket, dict[int, Factory], list[Any], Any], object]


class Load(NamedTuple):
    """A new interpreter's first message. If it `forks`, it is to be a template. An `answer` is a `Report`."""

    code: Code
    sources: dict[str, bytes]
    forks: bool
    same_session: bool
    answer: bool


class Report(NamedTuple):
    """What came of a `Load`: the names that were carried, any difference that remains, and what the imports said."""

    carried: dict[str, set[Name]]
    problem: str
    can_fork: bool
    output: list[output.Record]


class Work(NamedTuple):
    """What a worker runs. `cpus` are those of the job, if the caller's own thread is bound to fewer."""

    main: Main
    factories: dict[int, Factory]
    handles: list[Any]
    argument: Any
    cpus: set[int] | None
    sources: dict[str, bytes]


def main(link: Any, notes: Any, authkey: bytes | None) -> None:
    """The main function of a new interpreter."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if authkey is not None:  # A Manager's proxies need it.
        multiprocessing.current_process().authkey = authkey
    if sys.platform == "win32":
        connection = socket.fromshare(link)
        notes = os.open(notes, os.O_RDWR | os.O_APPEND | os.O_TEMPORARY | os.O_BINARY)
    else:
        connection = socket.socket(fileno=link)
    _attach(connection, lifeline, notes)
    try:
        load: Load = receive(connection)[0]
        order = None if load.answer else receive(connection)  # The caller must not wait for the imports to send it.
        files = _open_files() if load.forks else set()
        carried, problem = load.code.load(load.sources, functools.partial(_ask, connection) if load.answer else None)
        can_fork = load.forks and not problem and _can_fork(files)
        gc.enable()
        if load.answer:
            send(connection, Report(carried, problem, can_fork, output.take()))
        output.take()  # A replacement's imports say nothing new.
        if can_fork:
            connection = _serve(connection, lifeline, notes, load.same_session)
        work, descriptors = order or receive(connection)
    except EOFError:
        os._exit(0)
    load.sources.update(work.sources)
    if problem:
        work.factories.update(dict.fromkeys(work.factories, functools.partial(_refuse, problem)))
    handles = [descriptors.pop(0) if isinstance(handle, int) else handle for handle in work.handles]
    _work(connection, load.code, work._replace(handles=handles))


def run_forked(
    code: Code, variables: dict[str, str], work: Work, connection: socket.socket, lifeline: int, notes: int
) -> None:
    """The main function of a fork of the caller."""
    os.setpgid(0, 0)
    os.environ.update(variables)
    gc.freeze()  # The caller's files and exit handlers are not ours to finish.
    atexit._clear()
    _attach(connection, lifeline, notes)
    code.settings.install()
    _work(connection, code, work)


def _serve(control: socket.socket, lifeline: int, notes: int, same_session: bool) -> socket.socket:
    """Fork a worker for each request, and report how each ends. This returns only in a worker, with its socket."""

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                send(control, (None, ended[0], os.waitstatus_to_exitcode(ended[1])))

    gc.freeze()  # Or each worker's collector would write to every shared page.
    before = signal.signal(signal.SIGCHLD, reap)
    while True:
        token, links = receive(control)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # A worker's end is reported after its start.
        if pid := _fork():
            send(control, (token, pid, None))
        else:
            signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for descriptor in links if pid else (control.detach(), lifeline, notes):
            os.close(descriptor)
        if not pid:
            os.setpgid(0, 0) if same_session else os.setsid()
            _attach(connection := socket.socket(fileno=links[0]), links[1], links[2])
            return connection


def _ask(connection: socket.socket, module: str) -> bytes:
    send(connection, module)
    return receive(connection)[0]


def _can_fork(files: set[str]) -> bool:
    """Whether the imports left no thread, open file, socket or GPU context (which is an open device)."""
    if _open_files() - files:
        gc.collect()
    if threading.active_count() > 1 or _open_files() - files:
        return False
    if _has_threads():  # OpenBLAS has threads, but is made for this: it ends them at a fork.
        if not (pid := _fork()):
            os._exit(0)
        with contextlib.suppress(ChildProcessError):  # The caller may ignore SIGCHLD, which is inherited.
            os.waitpid(pid, 0)
        time.sleep(0.02 * _has_threads())  # One that has been joined is listed for a moment longer.
    return not _has_threads()


def _has_threads() -> bool:
    """Other than jemalloc's, which pandas brings with pyarrow, and which jemalloc does without after a fork."""
    with contextlib.suppress(OSError):
        return sum(task.read_bytes() != b"jemalloc_bg_thd\n" for task in Path("/proc/self/task").glob("*/comm")) > 1
    return True


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()


def _open_files() -> set[str]:
    return {name for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")}


def _refuse(problem: str) -> NoReturn:
    raise WorkersDiffer(problem)


def _attach(connection: socket.socket, lifeline: int, notes: int) -> None:
    """Take up the links to the caller. From here on, this process ends with it."""
    # A terminal's Ctrl-C and a scheduler's SIGTERM are the caller's to act on. It may need its envs to save its work.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    output.use_notes(notes)
    with contextlib.suppress(OSError, ValueError):
        faulthandler.enable(2)
    connection.set_inheritable(False)
    if sys.platform == "win32":
        threading.Thread(target=_watch_on_windows, args=(lifeline, notes), daemon=True).start()
        return
    import fcntl

    for descriptor in (lifeline, notes):
        os.set_inheritable(descriptor, False)
    fcntl.fcntl(notes, fcntl.F_SETFL, os.O_APPEND)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # Touching the terminal would stop this process group.
        signal.signal(number, signal.SIG_IGN)
    faulthandler.register(STACK_SIGNAL, notes, all_threads=False)  # This works without the GIL.
    if sys.platform == "linux":  # The kernel kills this group, which needs no thread and works without the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
        with contextlib.suppress(BlockingIOError):
            _end_with_caller(lifeline)  # It may have gone already.
    else:
        threading.Thread(target=_end_with_caller, args=(lifeline,), name="envkit-lifeline", daemon=True).start()


def _work(connection: socket.socket, code: Code, work: Work) -> NoReturn:
    if sys.platform != "win32":
        for handle in work.handles:
            os.set_inheritable(handle, False)
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    if sys.platform == "linux" and work.cpus is not None:
        os.sched_setaffinity(0, work.cpus)
    code.settings.enter_worker()
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    status = 1
    try:
        work.main(connection, work.factories, work.handles, work.argument)
        shutdown.wind_down()
        status = 0
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(status)  # Tearing down the interpreter would take a worker with torch a quarter of a second.


def _end_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.killpg(0, signal.SIGKILL)


def _watch_on_windows(lifeline: int, notes: int) -> None:
    """Write the main thread's stack for each byte from the caller, and end with the caller."""
    while os.read(lifeline, 1):
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        os.write(notes, "".join(reversed(traceback.format_stack(frame))).encode())
    os._exit(1)
