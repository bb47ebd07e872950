import os

import pytest

from envkit.system.resources import usable_cpus
from envkit.testing.envs import Count
from envkit.vec import VecEnv
from envkit.vec.process import backend as process

pytestmark = pytest.mark.skipif(
    not hasattr(os, "sched_getaffinity") or usable_cpus() < 2, reason="this needs Linux and two CPUs"
)


class Located(Count):
    def step(self, action):
        return *super().step(action)[:4], {"cpus": os.sched_getaffinity(0)}


def cpus_in_a_step(envs, monkeypatch, caller, quick=True):
    monkeypatch.setattr(process, "_QUICK_SECONDS", float("inf") if quick else 0.0)
    monkeypatch.setattr(process, "_ADVICE_SECONDS", 0.0)
    monkeypatch.setattr(process, "current_cpu", lambda: caller)
    return list(envs.step([0, 0])[4]["cpus"])


@pytest.fixture
def envs():
    with VecEnv([lambda: Located(100)] * 2, 2, backend="mixed") as envs:
        envs.reset()
        yield envs


def test_a_worker_avoids_the_callers_cpu_only_in_quick_steps(envs, monkeypatch):
    allowed = os.sched_getaffinity(0)
    for caller in min(allowed), max(allowed):
        assert cpus_in_a_step(envs, monkeypatch, caller) == [allowed, allowed - {caller}]
    assert envs.apply(lambda _: os.sched_getaffinity(0)) == (allowed, allowed)
    assert cpus_in_a_step(envs, monkeypatch, caller)[1] == allowed - {caller}
    assert cpus_in_a_step(envs, monkeypatch, caller, quick=False) == [allowed, allowed]


def test_a_users_own_pinning_holds(envs, monkeypatch):
    first, second = sorted(os.sched_getaffinity(0))[:2]
    envs.apply(lambda _: os.sched_setaffinity(0, {first}), indices=1)
    for caller in second, first:
        assert cpus_in_a_step(envs, monkeypatch, caller)[1] == {first}
