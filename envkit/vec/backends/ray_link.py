"""What passes between the caller and a Ray actor, and the two ways that it can go.

A Ray call and its trip through the object store cost about half as much as stepping sixteen Atari games. So each actor
takes one direct connection, authenticated with a key that travels by Ray. Where that is not possible, or not private
enough because the cluster uses TLS, the same messages go through Ray's calls.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any, NamedTuple

import numpy as np

from envkit.logs.relay import LogRow
from envkit.vec.backends.channel import Channel
from envkit.vec.commands import Phase, Request, Result

HEARTBEAT_SECONDS = 0.1  # How often a busy actor says what its shard is doing.


class Order(NamedTuple):
    """The caller's message: a request with its rows of actions, or with none a request for the shard's stack."""

    request: Request | None
    actions: Sequence[np.ndarray] = ()


class Update(NamedTuple):
    """An actor's message. It may say only that the shard is still at work.

    Attributes:
        episodes: For the caller's logs.
        rows: What a step or a reset wrote for the envs in `indices`.
        ended: How the shard's process ended. This is then the last message.
    """

    activity: tuple[int, Phase]
    episodes: Sequence[LogRow] = ()
    result: Result | None = None
    indices: Sequence[int] = ()
    rows: Sequence[np.ndarray] = ()
    stack: str | None = None
    ended: str = ""


def listen(host: str, authkey: bytes) -> tuple[tuple[str, int], Future[Channel]]:
    """Open a port until somebody with the key has connected. Returns its address, and that connection to come."""
    listener = Listener((host, 0), "AF_INET", backlog=8, authkey=authkey)

    def accept() -> Channel:
        with listener:
            while True:
                with contextlib.suppress(AuthenticationError, EOFError, ConnectionError, AssertionError):
                    return _channel(listener.accept())

    return listener.address, _in_background(accept)  # type: ignore[return-value]


def connect(address: tuple[str, int], authkey: bytes) -> Future[Channel]:
    """In a thread, because a port that a firewall blocks silently takes minutes to fail."""
    return _in_background(lambda: _channel(Client(address, "AF_INET", authkey)))


class CallChannel:
    """Stands in for a `Channel`, over calls of the actor's `exchange`, each of which waits for some updates.

    Args:
        exchange: Makes such a call with a list of orders.
        fetch: Returns a call's result, or None if it has none yet.

    Attributes:
        calls: Those under way, oldest first.
    """

    ended = False

    def __init__(self, exchange: Callable[[list[Order]], Any], fetch: Callable[[Any], Any]) -> None:
        self._exchange, self._fetch = exchange, fetch
        self.calls: deque[Any] = deque()
        self._updates: deque[Update] = deque()

    def send(self, order: Order) -> None:
        self.calls.append(self._exchange([order]))

    def receive(self) -> Update | None:
        if not self._updates and not self.calls:
            self.calls.append(self._exchange([]))
        while self.calls and (updates := self._fetch(self.calls[0])) is not None:
            self.calls.popleft()
            self._updates += updates
        return self._updates.popleft() if self._updates else None

    def close(self) -> None:
        self.ended = True


def _channel(connection: Any) -> Channel:
    """A `Connection` blocks and can be torn by Ctrl-C, so after the handshake its socket is used directly."""
    with connection:
        return Channel(socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM))


def _in_background(function: Callable[[], Channel]) -> Future[Channel]:
    future: Future[Channel] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="envkit-link", daemon=True).start()
    return future
