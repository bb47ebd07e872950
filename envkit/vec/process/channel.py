"""Pickled messages over a socket. Once a worker has started, neither end ever blocks.

The socket also orders the shared memory: rows written before a message is sent are seen by whoever receives it.
"""

import os
import pickle
import select
import socket
import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

if sys.platform == "linux":
    import resource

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

    def __init__(self, connection: socket.socket, blocking: bool = False) -> None:
        connection.setblocking(blocking)
        if connection.family in (socket.AF_INET, socket.AF_INET6):  # Also Windows' socket pairs.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.ended = False
        self.outbox = bytearray()
        self._inbox = bytearray()

    def send(self, message: Any) -> None:
        """Send what fits now. `receive` sends the rest."""
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.outbox += _HEADER.pack(len(payload)) + payload
        self.flush()

    def receive(self) -> Any:
        """The next message, or None if none is whole yet."""
        if self.outbox:
            self.flush()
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
            except OSError as error:
                if error.errno is None:  # Not the socket's error: a signal handler raised it, as with a TimeoutError.
                    raise
            if len(inbox) == held:
                self.ended = True
                return None

    def has_more(self) -> bool:
        """Whether it holds bytes that are yet to be sent, or to be taken by `receive`."""
        return bool(self.outbox or self._inbox)

    def is_readable(self, seconds: float = 0.0) -> bool:
        return bool(_make_poller([self.socket], [])(seconds * 1000))

    def flush(self) -> None:
        try:
            while self.outbox:
                any(map(self.outbox.__delitem__, map(slice, map(self.socket.send, (self.outbox,)))))
        except BlockingIOError:
            pass
        except OSError as error:
            if error.errno is None:
                raise
            self.outbox.clear()  # The other end is gone, which `receive` will find.


def wait(channels: Sequence[Channel], seconds: float | None, spin: float = 0.0, also: Sequence[int] = ()) -> None:
    """Return when a channel can make progress or a descriptor in `also` is readable, or after `seconds`.

    The first `spin` seconds may be spent polling.
    """
    writers = [channel.socket for channel in channels if channel.outbox]
    poll = _make_poller([*(channel.socket for channel in channels), *also], writers)
    if not (spin and spinner.spin(lambda: poll(0), spin)):
        poll(None if seconds is None else seconds * 1000)


def _make_poller(readers: list[Any], writers: list[socket.socket]) -> Callable[[float | None], Any]:
    """A function that waits some milliseconds for one of the sockets, and returns whether one is ready."""
    if not hasattr(select, "poll"):
        return lambda ms: any(select.select(readers, writers, [], None if ms is None else ms / 1000))
    poller = select.poll()
    for reader in readers:
        poller.register(reader, select.POLLIN | select.POLLOUT if reader in writers else select.POLLIN)
    return poller.poll


def _switches() -> float:
    """How often this thread has lost its CPU to another. Where that is not known, it seems to have just done so."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
    return time.perf_counter()


class _Spinner:
    """Polls instead of sleeping, because waking a process takes longer than many envs take to step.

    That pays only on a CPU that nobody else wants. So it offers the CPU between polls, and when someone takes it for
    long, it stops spinning for a while: a sleeper is woken at once, whereas a spinner waits for a whole time slice.
    A pause in which no other thread ran is a virtual machine's host at work, and sleeping would only make that worse.
    """

    _TAKEN_SECONDS, _SHORTEST_REST, _LONGEST_REST = 0.0005, 0.005, 1.0

    def __init__(self) -> None:
        self._rest, self._rest_until = self._SHORTEST_REST, 0.0
        self._successes = 0  # Since the last rest.

    def spin(self, ready: Callable[[], Any], seconds: float) -> bool:
        """Poll until `ready()`, and return True. False means that it is time to sleep."""
        now = time.perf_counter()
        until, switches = now + seconds, None
        while self._rest_until < now < until:
            if ready():
                self._successes += 1
                return True
            switches = _switches() if switches is None else switches
            _yield_cpu()
            before, now = now, time.perf_counter()
            if now - before > self._TAKEN_SECONDS and _switches() != switches:
                crowded, self._successes = self._rest_until and self._successes < 10, 0
                self._rest = min(self._rest * 4, self._LONGEST_REST) if crowded else self._SHORTEST_REST
                self._rest_until = now + self._rest
        return False


spinner = _Spinner()
