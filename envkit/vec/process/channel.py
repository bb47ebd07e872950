"""Pickled messages over a socket. Once a worker has started, neither end ever blocks.

The socket also orders the shared memory: rows written before a message is sent are seen by whoever receives it.
"""

import pickle
import select
import socket
import struct
from collections.abc import Callable, Sequence
from typing import Any

from envkit.vec.process.polling import Spinner

_HEADER = struct.Struct("<Q")
_CHUNK = (1 << 16,)
_spinner = Spinner()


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
    if not (spin and _spinner.spin(lambda: poll(0), spin)):
        poll(None if seconds is None else seconds * 1000)


def _make_poller(readers: list[Any], writers: list[socket.socket]) -> Callable[[float | None], Any]:
    """A function that waits some milliseconds for one of the sockets, and returns whether one is ready."""
    if not hasattr(select, "poll"):
        return lambda ms: any(select.select(readers, writers, [], None if ms is None else ms / 1000))
    poller = select.poll()
    for reader in readers:
        poller.register(reader, select.POLLIN | select.POLLOUT if reader in writers else select.POLLIN)
    return poller.poll
