"""Pickled messages over a socket, without ever blocking.

The socket also orders the shared memory: rows written before a message is sent are seen by whoever receives it.
"""

from __future__ import annotations

import os
import pickle
import select
import socket
import struct
import time
from collections.abc import Sequence
from typing import Any

_HEADER = struct.Struct("<Q")
_CHUNK = (1 << 16,)
_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))


class Channel:
    """One end of a connection.

    Bytes move between the socket and the two boxes inside single C calls (the `map` chains below). Python handles
    signals only between bytecodes, so Ctrl-C cannot lose or repeat a part of a message.

    Attributes:
        ended: Whether the other end is gone. Messages that it sent before can still be received.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.ended = False
        self.outbox = bytearray()
        self._inbox = bytearray()

    def send(self, message: Any) -> None:
        """Send what fits now. `receive` sends the rest."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.outbox += _HEADER.pack(len(payload)) + payload
        self._flush()

    def receive(self) -> Any:
        """The next message, or None if none is whole yet."""
        if self.outbox:
            self._flush()
        inbox = self._inbox
        while True:
            held = len(inbox)
            if held >= _HEADER.size and held >= (end := _HEADER.size + _HEADER.unpack_from(inbox)[0]):
                payload = inbox[_HEADER.size : end]
                del inbox[:end]
                return pickle.loads(payload)
            try:
                any(map(inbox.extend, map(self.socket.recv, _CHUNK)))
            except BlockingIOError:
                return None
            except OSError:
                pass
            if len(inbox) == held:
                self.ended = True
                return None

    def _flush(self) -> None:
        try:
            any(map(self.outbox.__delitem__, map(slice, map(self.socket.send, (self.outbox,)))))
        except BlockingIOError:
            pass
        except OSError:  # The other end is gone, which `receive` will find.
            self.outbox.clear()


def wait(channels: Sequence[Channel], seconds: float | None, spin: float = 0.0) -> None:
    """Return when a channel can make progress, or after `seconds`.

    For the first `spin` seconds this polls instead of sleeping, because waking a process takes longer than many
    envs take to step. It offers the CPU to any other runnable thread between polls.
    """
    if hasattr(select, "poll"):
        poller = select.poll()
        for channel in channels:
            poller.register(channel.socket, select.POLLIN | select.POLLOUT if channel.outbox else select.POLLIN)
        ready: Any = poller.poll
    else:
        readers = [channel.socket for channel in channels]
        writers = [channel.socket for channel in channels if channel.outbox]

        def ready(milliseconds: float | None) -> bool:
            return any(select.select(readers, writers, [], None if milliseconds is None else milliseconds / 1000))

    if spin:
        until = time.perf_counter() + spin
        while time.perf_counter() < until:
            if ready(0):
                return
            _yield_cpu()
    ready(None if seconds is None else seconds * 1000)
