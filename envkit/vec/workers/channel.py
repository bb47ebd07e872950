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
from collections.abc import Callable, Sequence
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
        self._readable = _poller([connection], [])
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

    def stirred(self) -> bool:
        """A quick look at whether a message is coming."""
        return bool(self._readable(0))

    def doze(self) -> bool:
        """Prepare to sleep on the socket. False if there is already something to receive."""
        return True

    def wake(self) -> None:
        """Undo `doze`."""

    def close(self) -> None:
        self.ended = True
        self.socket.close()

    def _flush(self) -> None:
        try:
            any(map(self.outbox.__delitem__, map(slice, map(self.socket.send, (self.outbox,)))))
        except BlockingIOError:
            pass
        except OSError:  # The other end is gone, which `receive` will find.
            self.outbox.clear()


def wait(channels: Sequence[Channel], seconds: float | None, spin: float = 0.0) -> None:
    """Return when a channel can make progress, or after `seconds`. The first `spin` seconds may be spent polling."""
    writers = [channel.socket for channel in channels if channel.outbox]
    if spin and not writers:
        _spinner.spin(channels[0].stirred if len(channels) == 1 else lambda: any(c.stirred() for c in channels), spin)
    if all([channel.doze() for channel in channels]):  # noqa: C419
        _poller([channel.socket for channel in channels], writers)(None if seconds is None else seconds * 1000)
    for channel in channels:
        channel.wake()


def _poller(readers: list[socket.socket], writers: list[socket.socket]) -> Callable[[float | None], Any]:
    """A function that waits some milliseconds for one of the sockets, and returns whether one is ready."""
    if not hasattr(select, "poll"):
        return lambda ms: any(select.select(readers, writers, [], None if ms is None else ms / 1000))
    poller = select.poll()
    for reader in readers:
        poller.register(reader, select.POLLIN | select.POLLOUT if reader in writers else select.POLLIN)
    return poller.poll


class _Spinner:
    """Polls instead of sleeping, because waking a process takes longer than many envs take to step.

    That pays only on a CPU that nobody else wants. So it offers the CPU between polls, and when someone takes it for
    long, it stops spinning for a while: a sleeper is woken at once, whereas a spinner waits for a whole time slice.
    """

    _TAKEN_SECONDS, _SHORTEST_REST, _LONGEST_REST = 0.0005, 0.005, 1.0

    def __init__(self) -> None:
        self._rest, self._rest_until = self._SHORTEST_REST, 0.0

    def spin(self, ready: Callable[[], bool], seconds: float) -> None:
        now = time.perf_counter()
        until = now + seconds
        while self._rest_until < now < until and not ready():
            _yield_cpu()
            before, now = now, time.perf_counter()
            if now - before > self._TAKEN_SECONDS:
                crowded = before - self._rest_until < 0.02  # It happened again soon after the last rest.
                self._rest = min(self._rest * 4, self._LONGEST_REST) if crowded else self._SHORTEST_REST
                self._rest_until = now + self._rest


_spinner = _Spinner()
