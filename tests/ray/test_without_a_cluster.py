"""The parts of the Ray back end that start no Ray."""

import socket
import sys
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import pytest

import envkit
from envkit.vec import VecEnv
from envkit.vec.backends import ray_link
from envkit.vec.backends.channel import Channel, wait
from tests.ray import namespace


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)


def test_missing_ray_names_the_extra():
    with pytest.raises(ModuleNotFoundError, match=r"\.\[ray\]"):
        VecEnv([lambda: None], backend="ray")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([1], "must be a dict"),
        ({"cpus": 1}, "'num_cpus'.* not 'cpus'"),
        ({"max_restarts": 3}, "not 'max_restarts'"),
        ({"num_cpus": -1}, "num_cpus"),
        ({"memory": "1G"}, "memory"),
        ({"resources": "sim"}, "from name to amount"),
        ({"resources": {"sim": float("nan")}}, "sim"),
        ({"start_timeout": 0}, "start_timeout"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        envkit.make_vec("CartPole-v1", backend="ray", ray_options=options)


def test_options_need_the_back_end():
    with pytest.raises(ValueError, match="ray_options needs backend='ray'"):
        envkit.make_pool("CartPole-v1", 2, 1, ray_options={})


def wait_until_closed(address):
    while not isinstance(ray_link.connect(address, b"wrong").exception(), ConnectionRefusedError):
        time.sleep(0.02)


def test_only_the_key_gets_in_and_a_silent_peer_delays_nobody(monkeypatch):
    monkeypatch.setattr(ray_link, "CONNECT_SECONDS", 600)
    address, caller = ray_link.listen("127.0.0.1", b"the key")
    with socket.create_connection(address) as silent:
        assert isinstance(ray_link.connect(address, b"wrong").exception(60), AuthenticationError)
        assert not caller.done()
        ours, theirs = ray_link.connect(address, b"the key").result(60), caller.result(60)
        assert b"the key" not in silent.recv(1000)
    with ours.socket, theirs.socket:
        ours.send("hello")
        wait([theirs], 30)
        assert theirs.receive() == "hello"
    wait_until_closed(address)


def test_a_silent_peer_is_dropped_and_an_unused_port_closes(monkeypatch):
    monkeypatch.setattr(ray_link, "CONNECT_SECONDS", 0.2)
    address, caller = ray_link.listen("127.0.0.1", b"the key")
    with socket.create_connection(address, 60) as silent:
        while silent.recv(1000):
            pass
    assert caller.cancel()
    wait_until_closed(address)


@pytest.mark.parametrize("silent", [True, False])
def test_the_caller_refuses_a_port_that_does_not_prove_the_key(monkeypatch, silent):
    monkeypatch.setattr(ray_link, "CONNECT_SECONDS", 0.2 if silent else 60)
    with socket.create_server(("127.0.0.1", 0)) as server:
        attempt = ray_link.connect(server.getsockname(), b"the key")
        with Connection(server.accept()[0].detach()) as peer:
            if not silent:
                deliver_challenge(peer, b"the key")
                with pytest.raises(AuthenticationError):
                    answer_challenge(peer, b"wrong")
            assert isinstance(attempt.exception(60), EOFError if silent else AuthenticationError)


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


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_without_a_namespace_ci_fails_and_others_skip(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(namespace, "_launcher", lambda: "Operation not permitted")
    with pytest.raises(BaseException, match=r"network namespace.*not permitted") as caught:
        namespace.run_pytest()
    assert caught.type is outcome
