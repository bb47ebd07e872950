"""Shards in child processes: the worker's side."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
import traceback
from typing import Any, NamedTuple

from envkit.vec import module_settings
from envkit.vec.backends import shared_channel as shared
from envkit.vec.backends.channel import Channel, wait
from envkit.vec.backends.memory import Handle, open_block
from envkit.vec.backends.placement import NOWHERE, Placement
from envkit.vec.commands import Close, Request, Result, Step
from envkit.vec.registry import import_registry
from envkit.vec.shard import Shard, ShardSpec

STACK_SIGNAL = getattr(signal, "SIGWINCH", 0)  # Harmless until it has a handler, and no terminal sends it here.


class WorkerHandles(NamedTuple):
    """What a worker inherits.

    Attributes:
        number: The shard's, out of `shards`.
        events: Those of the `SharedMemoryChannel`, if there is one.
        cpus: Those that the job may use, if the caller's own thread is bound to fewer.
    """

    number: int
    shards: int
    block: Handle
    control: Handle
    events: list[int]
    cpus: set[int] | None


class StartMessage(NamedTuple):
    """A new interpreter's first message: its envs, and what it needs of the caller's program to build them."""

    shard: ShardSpec
    registry: bytes
    settings: bytes


def run_spawned(link: Any, authkey: bytes | None, links: WorkerHandles) -> None:
    """The main function of a new interpreter."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if authkey is not None:  # A Manager's proxies need it.
        import multiprocessing

        multiprocessing.current_process().authkey = authkey
    if sys.platform == "win32":
        connection = socket.fromshare(link)
    else:
        connection = socket.socket(fileno=link)
    channel, control = _set_up(connection, lifeline, links)
    while (greeting := channel.receive()) is None and not channel.ended:
        wait([channel], None)
    if greeting is not None:
        module_settings.install(greeting.settings)
        import_registry(greeting.registry)
        _serve(channel, control, links, greeting.shard)


def run_forked(connection: socket.socket, lifeline: int, links: WorkerHandles, spec: ShardSpec) -> None:
    """The main function of a forked child."""
    os.setpgid(0, 0)
    module_settings.reseed_after_fork()
    _serve(*_set_up(connection, lifeline, links), links, spec)


def _serve(channel: Channel, control: shared.ControlBlock, links: WorkerHandles, spec: ShardSpec) -> None:
    """Step when the shared flag says so and answer requests, until the envs are closed or the caller is gone."""
    number, flags, words = links.number, control.flags, control.words
    shard = Shard(spec, control.activities[number], functools.partial(open_block, links.block), in_caller=False)
    end = shared.WorkerEnd(control, number, links.events, channel) if links.events else None
    placement, notes = Placement(), module_settings.notes
    while True:
        request: Request | None = None
        spin = words[shared.SPIN_MICROSECONDS] / 1e6
        if end is None or channel.has_more() or end.wait(spin):
            request = channel.receive()
            if request is None and channel.ended:
                shard.run(Request(0, Close(spec.indices)))
                return
            if request is None and (end is None or channel.has_more()):  # No step is broadcast in mid-message.
                wait([channel], None, spin)
        if end is not None and flags[number] == shared.GO:  # Before the request, which was sent after it.
            if words[shared.CALLER_CPU] != placement.avoided:
                placement.avoid(words[shared.CALLER_CPU])
            ticket, dtypes = words[shared.TICKET], str(control.dtypes[: words[shared.DTYPES]], "ascii")
            result = shard.step_all(ticket, dtypes, words[shared.SLAB])
            if result is None and not notes:
                end.finish(shared.DONE)
            else:
                end.finish(shared.SENT)  # First: once the caller has the result, it may flag the next step.
                _answer(channel, result or Result(ticket))
        if request is not None:
            # Threads that envs start when they are built get every CPU.
            if (cpu := words[shared.CALLER_CPU] if type(request.command) is Step else NOWHERE) != placement.avoided:
                placement.avoid(cpu)
            _answer(channel, shard.run(request))
            if type(request.command) is Close:
                while channel.outbox and channel.receive() is None and not channel.ended:
                    wait([channel], 0.1)
                return


def _answer(channel: Channel, result: Result) -> None:
    while module_settings.notes:
        result.warnings.append(module_settings.notes.pop())
    channel.send(result)


def _set_up(connection: socket.socket, lifeline: int, links: WorkerHandles) -> tuple[Channel, shared.ControlBlock]:
    # A terminal's Ctrl-C and a scheduler's SIGTERM are the caller's to act on. It may need its envs to save its work.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)
    if sys.stderr is not None:
        with contextlib.suppress(OSError, ValueError, AttributeError):  # A forked notebook's stream is no file.
            faulthandler.enable()
    control = shared.ControlBlock(open_block(links.control, shared.ControlBlock.size(links.shards)), links.shards)
    connection.set_inheritable(False)
    if sys.platform == "win32":
        threading.Thread(target=_watch_on_windows, args=(lifeline, control), daemon=True).start()
        return Channel(connection), control
    for handle in (links.block, links.control, *links.events):
        os.set_inheritable(int(handle), False)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # Touching the terminal would stop this process group.
        signal.signal(number, signal.SIG_IGN)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    faulthandler.register(STACK_SIGNAL, int(links.control), all_threads=False)  # This works without the GIL.
    if links.cpus is not None and sys.platform == "linux":
        os.sched_setaffinity(0, links.cpus)
    _end_with_caller(lifeline)
    return Channel(connection), control


def _end_with_caller(lifeline: int) -> None:
    """End this process when the caller's end of the pipe closes, even if an env is stuck."""
    if sys.platform == "linux":
        import fcntl

        # Have the kernel kill this process group, which works even while an env is stuck holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="envkit-lifeline", daemon=True).start()


def _watch_on_windows(lifeline: int, control: shared.ControlBlock) -> None:
    """Write the main thread's stack for each byte from the caller, and end with the caller."""
    while os.read(lifeline, 1):
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        text = "".join(reversed(traceback.format_stack(frame))).encode()[: shared.STACK_BYTES]
        control.stack[: len(text)] = text
    os._exit(1)
