"""The parts of the Ray back end that start no Ray."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from envkit.vec.workers.channel import wait
from envkit.vec.workers.ray_link import Door

import envkit
from envkit.logs.relay import HomeLogs, RelayWriter, Spool
from envkit.vec import VecEnv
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


def test_only_the_invited_come_in():
    door = Door("127.0.0.1")
    invitation = door.invitation
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(door.admit)
        try:
            with pytest.raises(ConnectionError):
                invitation._replace(password=bytes(32)).dial()
        finally:
            ours, theirs = invitation.dial(), admitted.result()
    with ours.socket, theirs.socket:
        ours.send("hello")
        wait([theirs], 30)
        assert theirs.receive() == "hello"
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(invitation[:2])


def test_the_caller_refuses_a_wrong_answer():
    door = Door("127.0.0.1")
    with ThreadPoolExecutor() as threads:
        admitted = threads.submit(door.admit)
        with pytest.raises(ConnectionError, match="did not answer as the actor would"):
            door.invitation._replace(answer=bytes(32)).dial()
        admitted.result().socket.close()


def test_a_spool_hands_over_each_whole_line_once_and_does_not_grow(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(RelayWriter, "_descriptor", None)
    spool, home = Spool(), HomeLogs()
    home.paths = {0: str(tmp_path), 1: str(tmp_path / "file" / "1.monitor.csv")}
    (tmp_path / "file").touch()
    unwritable, writer = RelayWriter(1, None), RelayWriter(0, "Some-v0")
    unwritable.write(1, 1)
    assert writer.write(0.1, 3)["r"] == 0.1
    os.write(RelayWriter._descriptor, b"[0, 2.5")
    errors = home.write(spool.take(idle=False))
    assert list(errors) == [1] and "1.monitor.csv" in str(errors[1])
    os.write(RelayWriter._descriptor, b", 4]\n")
    for _ in range(2):
        assert not home.write(spool.take(idle=True))
        assert os.fstat(RelayWriter._descriptor).st_size == 0
        writer.write(-7, 5)
    os.close(RelayWriter._descriptor)
    spool.close()
    assert envkit.load_results(tmp_path)[["r", "l"]].values.tolist() == [[0.1, 3], [2.5, 4], [-7, 5]]


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_without_a_namespace_ci_fails_and_others_skip(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(namespace, "_launcher", lambda: "Operation not permitted")
    with pytest.raises(BaseException, match=r"network namespace.*not permitted") as caught:
        namespace.run_pytest()
    assert caught.type is outcome
