"""Shards in child processes: the worker's side."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import socket
import sys
import threading
from typing import Any

from envkit.vec.reports import Job
from envkit.vec.shard import Shard
from envkit.vec.shipping import import_registry
from envkit.vec.workers import express
from envkit.vec.workers.channel import Channel, wait
from envkit.vec.workers.memory import open_block
from envkit.vec.workers.placement import Placement


def serve(link: Any, block: int | str, mailbox: int | str) -> None:
    """Do jobs until the caller says to stop, with an empty message, or goes away."""
    signal.signal(signal.SIGINT, lambda *_: None)
    if sys.stderr is not None:
        faulthandler.enable()
    _end_with_caller()
    if sys.platform == "win32":
        connection = socket.fromshare(link)
    else:
        connection = socket.socket(fileno=link)
        for handle in (block, mailbox):
            os.set_inheritable(int(handle), False)
    connection.set_inheritable(False)
    channel = express.connect(connection, open_block(mailbox, express.BLOCK_SIZE), 1)
    greeting = _next_message(channel, 0.0)
    if not greeting:
        return
    slots, mode, registry = greeting
    import_registry(registry)
    shard = Shard(slots, mode, functools.partial(open_block, block))
    spin, placement = 0.0, Placement()
    while message := _next_message(channel, spin):
        ticket, method, indices, each, common, spin, taken = message
        if taken != placement.avoided:
            placement.avoid(taken)
        report = shard.run(Job(ticket, method, slots if indices is None else indices, each, common))
        if report.failure is not None:
            report = report._replace(failure=report.failure.portable())
        channel.send((ticket, None if report.done is slots else report.done, *report[1:]))
    shard.close()
    connection.close()


def _next_message(channel: Channel, spin: float) -> Any:
    while (message := channel.receive()) is None and not channel.ended:
        wait([channel], None, spin)
    return message


def _end_with_caller() -> None:
    """End this process when its standard input closes, even if an env is stuck."""
    lifeline = os.dup(0)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    if sys.platform == "linux":
        import fcntl

        # Have the kernel kill this process group, which works even while an env is stuck holding the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, getattr(fcntl, "F_SETSIG", 10), signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, fcntl.fcntl(lifeline, fcntl.F_GETFL) | os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=watch, name="envkit-lifeline", daemon=True).start()
