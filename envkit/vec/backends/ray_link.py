"""What passes between the caller and a Ray actor, and the two ways that it can go.

Ray's calls and its object store are slow next to most envs. So each actor takes one direct connection, authenticated
by `multiprocessing.connection` with a key that travels by Ray. Where the port is blocked, or the cluster is meant to
be encrypted, the same messages go through Ray's calls.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import numpy as np

from envkit.logs.relay import LogCall
from envkit.vec.backends.channel import Channel
from envkit.vec.commands import Phase, Request, Result

HEARTBEAT_SECONDS = 0.1  # How often a busy actor says what its shard is doing.
CONNECT_SECONDS = 5.0  # For the connection, and again for the handshake.


class Order(NamedTuple):
    """The caller's message: a request with its rows of actions, or with none a request for the shard's stack."""

    request: Request | None
    actions: Sequence[np.ndarray] = ()


class Update(NamedTuple):
    """An actor's message. It may say only that the shard is still at work.

    Attributes:
        stalled: How long the shard has been in this `activity`, by the actor's clock.
        episodes: For the caller's logs.
        rows: What a step or a reset wrote for the envs in `indices`.
        ended: How the shard's process ended. This is then the last message.
    """

    activity: tuple[int, Phase]
    stalled: float = 0.0
    episodes: Sequence[LogCall] = ()
    result: Result | None = None
    indices: Sequence[int] = ()
    rows: Sequence[np.ndarray] = ()
    stack: str | None = None
    ended: str = ""


def uses_tls() -> bool:
    """Whether Ray encrypts this process's traffic. The direct link would not be encrypted."""
    return os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")


def listen(host: str, authkey: bytes) -> tuple[tuple[str, int], Future[Channel]]:
    """Open a port. Returns its address, and the first connection that has the key.

    The port closes when that has come, or the future is cancelled. Each handshake has a thread of its own, so a peer
    that says nothing holds up nobody.
    """
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    server.settimeout(HEARTBEAT_SECONDS)
    caller: Future[Channel] = Future()

    def admit(peer: socket.socket) -> None:
        try:
            caller.set_result(_shake_hands(peer, authkey, deliver_challenge, answer_challenge))
        except Exception:  # It has no key, or it came too late.
            peer.close()

    def accept() -> None:
        with server:
            while not caller.done():
                with contextlib.suppress(TimeoutError, ConnectionError):
                    _start_thread(admit, server.accept()[0])

    address = server.getsockname()[:2]
    _start_thread(accept)
    return address, caller


def connect(address: tuple[str, int], authkey: bytes) -> Future[Channel]:
    """Connect in a thread, so that the waits for many blocked ports overlap."""
    actor: Future[Channel] = Future()

    def dial() -> None:
        try:
            peer = socket.create_connection(address, CONNECT_SECONDS)
            actor.set_result(_shake_hands(peer, authkey, answer_challenge, deliver_challenge))
        except Exception as error:
            actor.set_exception(error)

    _start_thread(dial)
    return actor


class CallChannel:
    """Stands in for a `Channel`, over calls of the actor's `exchange`, each of which waits for some updates.

    The messages go as bytes, because Ray would make the arrays in them read-only.

    Args:
        exchange: Makes such a call with a pickled list of orders.
        fetch: Returns a call's result, or None if it has none yet.

    Attributes:
        calls: Those under way, oldest first. There is one whenever `receive` has returned None.
    """

    ended = False

    def __init__(self, exchange: Callable[[bytes], Any], fetch: Callable[[Any], bytes | None]) -> None:
        self._exchange, self._fetch = exchange, fetch
        self.calls: deque[Any] = deque()
        self._updates: deque[Update] = deque()

    def send(self, *orders: Order) -> None:
        self.calls.append(self._exchange(pickle.dumps(orders, pickle.HIGHEST_PROTOCOL)))

    def receive(self) -> Update | None:
        while not self._updates:
            if not self.calls:
                self.send()
                return None
            if (payload := self._fetch(self.calls[0])) is None:
                return None
            self.calls.popleft()
            self._updates += pickle.loads(payload)
        return self._updates.popleft()

    def close(self) -> None:
        self.ended = True


def _shake_hands(peer: socket.socket, authkey: bytes, *steps: Callable[[Connection, bytes], None]) -> Channel:
    """Each side proves that it has the key, as in `Listener` and `Client`, but with a time limit.

    A `Connection` blocks, and Ctrl-C can tear its messages. So from then on the socket is used as a `Channel`.
    """

    def hang_up() -> None:
        with contextlib.suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)

    limit = threading.Timer(CONNECT_SECONDS, hang_up)
    limit.daemon = True
    limit.start()
    try:
        peer.setblocking(True)
        with Connection(peer.dup().detach()) as connection:
            for step in steps:
                step(connection, authkey)
        return Channel(peer)
    except BaseException:
        peer.close()
        raise
    finally:
        limit.cancel()


def _start_thread(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, name="envkit-link", daemon=True).start()
