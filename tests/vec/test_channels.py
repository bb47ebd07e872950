"""Both kinds of channel deliver every message once and in order, whoever sleeps when."""

import socket
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envkit.vec.workers.channel import Channel, wait
from envkit.vec.workers.express import BLOCK_SIZE, ExpressChannel

SIZES = st.sampled_from([0, 10, 16_290, 16_330, 300_000])
KINDS = pytest.mark.parametrize("express", [False, True])


def pair(express):
    block = bytearray(BLOCK_SIZE)
    return [
        ExpressChannel(end, block, side) if express else Channel(end) for side, end in enumerate(socket.socketpair())
    ]


def take(channel, spin=0.0):
    while (message := channel.receive()) is None and not channel.ended:
        wait([channel], None, spin)
    return message


@KINDS
@given(st.lists(st.lists(SIZES, min_size=1, max_size=5), max_size=6), st.sampled_from([0.0, 1e-4]))
def test_bursts_come_back_in_order(express, bursts, spin):
    near, far = pair(express)

    def echo():
        while message := take(far, spin):
            far.send(message)
        far.close()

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
    near.close()


@KINDS
def test_last_words_arrive(express):
    near, far = pair(express)
    far.send("first")
    far.send("last")
    far.close()
    assert [take(near) for _ in range(3)] == ["first", "last", None]
    near.send("to nobody")
    near.close()
