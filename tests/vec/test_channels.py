"""A channel delivers every message once and in order, whoever sleeps when."""

import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envkit.vec.process.channel import Channel, wait

SIZES = st.sampled_from([0, 10, 65_536, 300_000])


def pair():
    return [Channel(end) for end in socket.socketpair()]


def take(channel, spin=0.0):
    while (message := channel.receive()) is None and not channel.ended:
        wait([channel], None, spin)
    return message


@given(st.lists(st.lists(SIZES, min_size=1, max_size=5), max_size=6), st.sampled_from([0.0, 1e-4]))
def test_bursts_come_back_in_order(bursts, spin):
    near, far = pair()

    def echo():
        while message := take(far, spin):
            far.send(message)
        far.socket.close()

    thread = threading.Thread(target=echo)
    thread.start()
    for burst in bursts:
        messages = [(number, bytes([number]) * size) for number, size in enumerate(burst)]
        for message in messages:
            near.send(message)
        assert [take(near, spin) for _ in messages] == messages
    near.send(())
    assert take(near) is None and near.ended
    thread.join()
    near.socket.close()


def test_last_words_arrive():
    near, far = pair()
    far.send("first")
    far.send("last")
    far.socket.close()
    assert [take(near) for _ in range(3)] == ["first", "last", None]
    near.send("to nobody")
    near.socket.close()


def test_a_signal_handlers_timeout_is_not_taken_for_a_broken_link():
    class Interrupted(socket.socket):
        def send(self, _):
            raise TimeoutError("from a handler")

        recv = send

    with Interrupted() as connection:
        channel = Channel(connection)
        for use in (channel.receive, lambda: channel.send("hello")):
            with pytest.raises(TimeoutError, match="from a handler"):
                use()
        assert channel.outbox and not channel.ended
