"""What passes between the caller and a Ray actor, and the connection that it passes over.

Ray places the actors and tells when they are lost, but steps do not go through it: a call and its trip through the
object store cost about half as much as stepping sixteen Atari games. Each actor takes one TCP connection instead.
Nothing is unpickled from it until both ends have shown a secret, which travels by Ray.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from envkit.vec.reports import Report
from envkit.vec.workers.channel import Channel

_SECRET_BYTES = 32
_HANDSHAKE_SECONDS = 10.0


class Update(NamedTuple):
    """An actor's message. With neither `report` nor `ended`, it says only that the shard is still at work.

    Attributes:
        busy: The seconds that the shard has spent on jobs so far.
        running: The shard's activity code.
        episodes: Lines for the caller's logs.
        rows: The result rows of `report.done`, after a step or a reset.
        ended: How the shard's process ended. This is then the last message.
    """

    busy: float
    running: int
    episodes: bytes
    ticket: int = -1
    report: Report | None = None
    rows: Sequence[bytes] = ()
    ended: str = ""


class Invitation(NamedTuple):
    """Where an actor listens, what the caller must say, what the actor answers, and its process."""

    host: str
    port: int
    password: bytes
    answer: bytes
    pid: int

    def dial(self) -> Channel:
        """Connect to the actor, or raise OSError."""
        connection = socket.create_connection((self.host, self.port), _HANDSHAKE_SECONDS)
        try:
            connection.sendall(self.password)
            if not _says(connection, self.answer):
                raise ConnectionError("it did not answer as the actor would")
        except BaseException:
            connection.close()
            raise
        return _channel(connection)


class Door:
    """A port that stays open until the holder of the invitation has come in."""

    def __init__(self, host: str) -> None:
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        port = self._listener.getsockname()[1]
        password, answer = (secrets.token_bytes(_SECRET_BYTES) for _ in range(2))
        self.invitation = Invitation(host, port, password, answer, os.getpid())

    def admit(self) -> Channel:
        """Wait for the caller. Anyone else is turned away."""
        with self._listener:
            while True:
                connection = self._listener.accept()[0]
                connection.settimeout(_HANDSHAKE_SECONDS / 4)  # The caller may be waiting behind a silent stranger.
                with contextlib.suppress(OSError):
                    if _says(connection, self.invitation.password):
                        connection.sendall(self.invitation.answer)
                        return _channel(connection)
                connection.close()


def take_rows(arrays: Sequence[np.ndarray], indices: Sequence[int]) -> list[bytes]:
    """These envs' rows of each array."""
    rows = _rows(indices)
    return [array[rows].tobytes() for array in arrays]


def put_rows(arrays: Sequence[np.ndarray], indices: Sequence[int], parts: Sequence[bytes]) -> None:
    """The inverse of `take_rows`."""
    rows = _rows(indices)
    for array, part in zip(arrays, parts, strict=True):
        array[rows] = np.frombuffer(part, array.dtype).reshape(len(indices), *array.shape[1:])


def _rows(indices: Sequence[int]) -> Any:
    return slice(indices.start, indices.stop) if type(indices) is range else list(indices)


def _says(connection: socket.socket, secret: bytes) -> bool:
    heard = b""
    while len(heard) < len(secret) and (more := connection.recv(len(secret) - len(heard))):
        heard += more
    return secrets.compare_digest(heard, secret)


def _channel(connection: socket.socket) -> Channel:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Channel(connection)
