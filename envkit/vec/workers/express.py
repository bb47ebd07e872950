"""A channel that passes small messages through shared memory, with no system call while the other end is awake.

A round trip over a socket costs about as much as four CartPole steps. This relies on x86's memory order, in which
stores become visible in the order they were made. Other processors use the plain `Channel`.
"""

from __future__ import annotations

import pickle
import platform
import socket
import threading
from typing import Any

from envkit.vec.workers.channel import Channel

# Each end writes only its own half of the block: five counters, then its latest small message.
_SENT, _SLOT, _LENGTH, _TAKEN, _ASLEEP = range(5)
_COUNTERS, _HALF = 64, 16384
BLOCK_SIZE = 2 * _HALF
_DOORBELL = (0, b"")


def connect(connection: socket.socket, block: Any, side: int) -> Channel:
    """The fastest channel that is safe on this processor."""
    if platform.machine().lower() in ("x86_64", "amd64"):
        return ExpressChannel(connection, block, side)
    return Channel(connection)


class ExpressChannel(Channel):
    """Messages are numbered. One goes into the slot if it fits and all earlier ones were taken; else over the socket.

    So a message in the slot is always older than those in the socket. Each state change is a single store, so an
    interrupt can drop a whole message but never damage one.

    Args:
        connection: A socket to the other end.
        block: `BLOCK_SIZE` shared bytes.
        side: 0 at one end and 1 at the other.
    """

    def __init__(self, connection: socket.socket, block: Any, side: int) -> None:
        super().__init__(connection)
        self._view(block, side)
        self._polled = False  # Whether the socket may hold something unannounced: a doorbell, or its own end.
        self._held: tuple[int, bytes] | None = None  # A frame from the socket that waits for the slot's message.
        self._lock = threading.Lock()

    def send(self, message: Any) -> None:
        mine, theirs = self._mine, self._theirs
        payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        number = mine[_SENT] + 1
        if theirs[_TAKEN] == number - 1 and len(payload) <= _HALF - _COUNTERS:
            self._my_slot[: len(payload)] = payload
            mine[_LENGTH] = len(payload)
            mine[_SENT] = number
            mine[_SLOT] = number
            with self._lock:  # A full fence: either we see that they sleep, or they see the message.
                pass
            if theirs[_ASLEEP]:
                super().send(_DOORBELL)
        else:
            mine[_SENT] = number
            super().send((number, payload))

    def receive(self) -> Any:
        mine, theirs = self._mine, self._theirs
        if theirs[_SLOT] <= mine[_TAKEN]:
            if not (self._polled or self.outbox or theirs[_SENT] != mine[_TAKEN]):
                return None
            if self._held is None:
                while (frame := super().receive()) == _DOORBELL:
                    pass
                self._held, self._polled = frame, frame is not None
            if theirs[_SLOT] <= mine[_TAKEN]:  # Still: it may have been filled just before that frame was sent.
                if self._held is None:
                    return None
                (mine[_TAKEN], payload), self._held = self._held, None
                return pickle.loads(payload)
        number, payload = theirs[_SLOT], self._their_slot[: theirs[_LENGTH]].tobytes()
        mine[_TAKEN] = number
        return pickle.loads(payload)

    def stirred(self) -> bool:
        return self._theirs[_SENT] != self._mine[_TAKEN]

    def doze(self) -> bool:
        if self._held is not None or self._theirs[_SLOT] > self._mine[_TAKEN]:
            return False
        self._mine[_ASLEEP] = self._polled = True
        with self._lock:
            pass
        return self._theirs[_SLOT] <= self._mine[_TAKEN]

    def wake(self) -> None:
        self._mine[_ASLEEP] = False

    def close(self) -> None:
        super().close()
        self._view(bytearray(BLOCK_SIZE), 0)  # Lets go of the shared block.

    def _view(self, block: Any, side: int) -> None:
        mine, theirs = (memoryview(block)[start : start + _HALF] for start in (side * _HALF, (1 - side) * _HALF))
        self._mine, self._my_slot = mine[:_COUNTERS].cast("q"), mine[_COUNTERS:]
        self._theirs, self._their_slot = theirs[:_COUNTERS].cast("q"), theirs[_COUNTERS:]
