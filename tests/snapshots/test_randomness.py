"""The ways in which an env can draw from a generator that is not its own, and their harmless look-alikes."""

import functools
import random
import tempfile

import numpy as np
import pytest
from gymnasium import spaces

import envkit
from envkit.testing.envs import Wander
from envkit.wrappers import Monitor
from tests.snapshots import test_plain_envs as elsewhere
from tests.snapshots.replaying import assert_replays


class Enemy:
    def __init__(self):
        self.speed = random.random()


def decorated(method):
    @functools.wraps(method)
    def inner(*args):
        return method(*args)

    return inner


def closing_over(generator):
    return lambda self: generator.random()


def importing(self):
    import numpy.random

    return numpy.random.rand()


def importing_from(self):
    from random import gauss

    return gauss(0, 1)


def falling_back(generator=None):
    if generator is None:
        generator = np.random
    return generator.random()


def paying(pay, base=Wander, **attributes):
    def step(self, action):
        observation, _, *rest = base.step(self, action)
        return observation, float(self.pay()), *rest

    return type("Paying", (base,), {"pay": pay, "step": step, **attributes})


@pytest.mark.parametrize(
    "make",
    [
        paying(lambda self: self.dice.random(), dice=np.random.default_rng(0)),
        paying(lambda self: self.goals.sample(), goals=spaces.Discrete(9)),
        paying(lambda self: Enemy().speed),
        paying(lambda self: elsewhere.SHARED.random()),
        paying(decorated(lambda self: random.random())),
        paying(closing_over(random.Random(0))),
        paying(importing),
        paying(importing_from),
        lambda: paying(lambda self: random.random(), Monitor)(Wander()),
    ],
)
def test_a_generator_outside_the_env_is_refused(make):
    with pytest.raises(envkit.SnapshotError, match="random generator outside the env"):
        envkit.snapshot(make())


def test_a_helper_in_another_module_of_the_user_is_searched():
    other = {"__name__": "other"}
    exec("import random\ndef noise(): return random.random()", other)
    noise = other["noise"]
    with pytest.raises(envkit.SnapshotError, match=r"draws from random\.random"):
        envkit.snapshot(paying(lambda self: noise())())


@pytest.mark.parametrize(
    "pay",
    [
        lambda self: falling_back(self.np_random),
        lambda self: isinstance(self, Enemy) + self.np_random.random(),
        lambda self: isinstance(self.np_random, np.random.Generator) + self.action_space.sample(),
        lambda self: np.random.default_rng(self.t).random(),
        lambda self: bool(tempfile.mktemp()),
    ],
)
def test_what_only_looks_like_it_replays(pay):
    assert_replays(paying(pay))


@pytest.mark.parametrize("name", ["opponent_surrenders", "render_verdict", "render"])
def test_a_methods_name_hides_no_draw(name):
    pay = eval(f"lambda self: self.{name}()")
    draw = lambda self: np.random.rand()  # noqa: E731
    draw.__name__ = name
    with pytest.raises(envkit.SnapshotError, match="isolate_rng=True"):
        envkit.snapshot(paying(pay, **{name: draw})())


def test_a_draw_that_only_rendering_makes_is_harmless():
    class Twinkling(Wander):
        def render(self):
            return self._render_stars()

        def _render_stars(self):
            return np.random.rand()

    assert_replays(Twinkling)
