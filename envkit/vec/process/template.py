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
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from envkit.vec.process import output, shutdown
from envkit.vec.process.channel import Channel
from envkit.vec.process.child import STACK_SIGNAL, fill_standard_streams
from envkit.vec.process.fingerprint import Name
from envkit.vec.process.importer import Importer
from envkit.vec.process.settings import Settings
from envkit.vec.registry import WorkersDiffer

Factories = Mapping[int, Callable[[], Any]]
Main = Callable[[Channel, Factories], object]


class Report(NamedTuple):
    """The names that were carried, any difference that remains, and what the imports said."""

    carried: dict[str, set[Name]]
    problem: str
    can_fork: bool
    output: list[output.Record]


def main(authkey: bytes, descriptors: list[int], link: Any, notes: Any) -> None:
    """The main function of a new interpreter. Unless its work comes with the program, the caller awaits a `Report`."""
    fill_standard_streams()  # The caller may have files of its own there, which are not inherited.
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    multiprocessing.current_process().authkey = authkey  # A Manager's proxies need it.
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    channel = _attach(link, lifeline, notes)
    program, forks, work = _receive(channel)
    files = _open_files() if forks else set()
    importer = Importer(program)
    problem = importer.load(None if work else functools.partial(_ask, channel))
    gc.enable()
    said = output.take()  # A replacement's imports say nothing new.
    if work is None:
        can_fork = forks and not problem and _can_fork(files)
        channel.send(Report(importer.carried, problem, can_fork, said))
        if can_fork:
            channel = _serve(channel.socket, lifeline, notes)
    serve, factories, sources = work or _receive(channel)
    program.sources.update(sources)
    if problem:
        factories = dict.fromkeys(factories, functools.partial(_refuse, problem))
    _work(channel, program.settings, serve, factories)


def run_forked(variables: dict[str, str], serve: Main, factories: Factories, *links: Any) -> None:
    """The main function of a fork of the caller."""
    os.setpgid(0, 0)
    os.environ.update(variables)
    gc.freeze()  # The caller's files and exit handlers are not ours to finish.
    atexit._clear()
    channel, settings = _attach(*links), Settings()
    settings.install()
    _work(channel, settings, serve, factories)


def _serve(control: socket.socket, *links: int) -> Channel:
    """Fork a worker for each request, and report how each ends. This returns only in a worker."""
    statuses: dict[int, int] = {}
    own_session = os.getsid(0) == os.getpid()

    def tell(status: int, number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(status, b"%d" % number)

    def reap(*_: object) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if status := statuses.pop(ended[0], None):
                    tell(status, os.waitstatus_to_exitcode(ended[1]))
                    os.close(status)

    gc.freeze()  # Or each worker's collector would write to every shared page.
    before = signal.signal(signal.SIGCHLD, reap)
    while request := socket.recv_fds(control, 1, 4)[1]:
        *far_ends, status = request
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])  # A worker's end is reported after its start.
        if pid := _fork():
            statuses[pid] = status
            tell(status, pid)
        else:
            signal.signal(signal.SIGCHLD, before or signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
        for descriptor in far_ends if pid else (control.detach(), *links, status, *statuses.values()):
            os.close(descriptor)
        if not pid:
            os.setsid() if own_session else os.setpgid(0, 0)
            return _attach(*far_ends)
    os._exit(0)


def _receive(channel: Channel) -> Any:
    return channel.receive() or os._exit(0)


def _ask(channel: Channel, module: str) -> bytes:
    channel.send(module)
    return _receive(channel)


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


def _attach(link: Any, lifeline: int, notes: Any) -> Channel:
    """Take up the links to the caller. From here on, this process ends with it."""
    # A terminal's Ctrl-C and a scheduler's SIGTERM are the caller's to act on. It may need its envs to save its work.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    with contextlib.suppress(OSError, ValueError):
        faulthandler.enable(2)
    if sys.platform == "win32":
        output.use_notes(notes := os.open(notes, os.O_RDWR | os.O_APPEND | os.O_TEMPORARY | os.O_BINARY))
        threading.Thread(target=_watch, args=(lifeline, notes), daemon=True).start()
        (connection := socket.fromshare(link)).set_inheritable(False)
        return Channel(connection, blocking=True)
    import fcntl

    output.use_notes(notes)
    for descriptor in (link, lifeline, notes):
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
            _watch(lifeline, notes)  # It may have gone already.
    else:
        threading.Thread(target=_watch, args=(lifeline, notes), daemon=True).start()
    return Channel(socket.socket(fileno=link), blocking=True)


def _work(channel: Channel, settings: Settings, serve: Main, factories: Factories) -> NoReturn:
    channel.socket.setblocking(False)
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    settings.enter_worker()
    random.seed()
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    try:
        serve(channel, factories)
        shutdown.wind_down()
    except BaseException:
        os.write(2, traceback.format_exc().encode())
        os._exit(1)
    os._exit(0)  # Tearing down the interpreter would take a worker with torch a quarter of a second.


def _watch(lifeline: int, notes: int) -> None:
    """End with the caller. On Windows it also sends a byte for the main thread's stack."""
    while os.read(lifeline, 1):
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        os.write(notes, "".join(reversed(traceback.format_stack(frame))).encode())
    os._exit(1) if sys.platform == "win32" else os.killpg(0, signal.SIGKILL)
