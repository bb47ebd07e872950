"""The parts of the Ray back end that start no Ray."""

import sys

import pytest

import envkit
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


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_without_a_namespace_ci_fails_and_others_skip(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(namespace, "_launcher", lambda: "Operation not permitted")
    with pytest.raises(BaseException, match=r"network namespace.*not permitted") as caught:
        namespace.run_pytest()
    assert caught.type is outcome
