"""Envs that draw from `np.random` and `random`, with a state of their own."""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import pytest

import envkit
from envkit import wrappers
from envkit.testing import Count, check_snapshot
from tests.snapshots.replaying import play


class Dice(Count):
    def __init__(self, render_mode=None):
        super().__init__(5)
        self.bias, self.generator, self.choose = np.random.rand() + random.random(), np.random, random.choice

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.bias + self.roll() + self.generator.rand() + self.choose([0, 9]), *rest

    def roll(self):
        return np.random.randn() + random.gauss(0, 1)  # Both make two numbers at a time, and keep one.

    @property
    def luck(self):
        return np.random.rand()

    def render(self):
        return self.roll()

    def close(self):
        self.roll()


class Noisy(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward + np.random.rand()


def dice(seed=0, rank=0, **options):
    return envkit.make_env(Dice, seed, rank, **options)


def rewards(env, steps=7, between=lambda: None):
    env.reset()
    return [(between(), env.step(0)[1])[1] for _ in range(steps)]


def test_results_follow_from_the_seed_and_rank_alone():
    env = dice(wrappers=[Noisy])
    expected = rewards(dice(wrappers=[Noisy]))
    assert rewards(env, between=lambda: (np.random.randn(), random.random(), env.render())) == expected
    assert len({*expected, *rewards(dice(1, wrappers=[Noisy])), *rewards(dice(0, 1, wrappers=[Noisy]))}) == 21
    assert dice(None).unwrapped.bias != dice(None).unwrapped.bias


def test_a_reset_with_a_seed_starts_again():
    env = dice()
    first, other, again = ((env.reset(seed=seed), env.step(0)[1])[1] for seed in (3, 4, 3))
    assert first == again != other


def test_an_env_that_seeds_the_generators_itself_gives_what_it_gave_before():
    class Seeding(Dice):
        def reset(self, **options):
            np.random.seed(7), random.seed(7)
            self.bias = 0
            return super().reset(**options)

    assert rewards(envkit.make_env(Seeding, 0)) == rewards(Seeding())


def test_the_callers_generators_are_untouched():
    def draws(meanwhile):
        np.random.seed(1), random.seed(1)
        np.random.randn(), random.gauss(0, 1)
        meanwhile()
        return np.random.randn(3).tolist(), random.gauss(0, 1), random.random()

    def use():
        with dice(wrappers=[Noisy]) as env:
            rewards(env), env.render(), env.get_wrapper_attr("roll")(), env.get_wrapper_attr("luck")
            envkit.restore(env, envkit.snapshot(env))
        with pytest.raises(ZeroDivisionError):
            envkit.make_env(lambda: np.random.randn() + 1 // 0, 0)

    assert draws(use) == draws(lambda: None)


def test_threads_do_not_mix_their_envs():
    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(lambda seed: rewards(dice(seed), 2000), [0, 1]))
    assert found == [rewards(dice(seed), 2000) for seed in (0, 1)]


def test_every_back_end_gives_the_same_and_restores_the_others():
    build = partial(envkit.make_vec, Dice, 3, seed=0, wrappers=[Noisy])

    def run(envs):
        return envs.call("roll"), envs.get_attr("luck"), play(envs, 12)

    with build(backend="dummy") as here, build(backend="subproc", workers=2) as there:
        here.reset(), there.reset()
        np.testing.assert_equal(run(here), run(there))
        state, expected = envkit.snapshot(there), run(there)
        run(here), run(here)
        envkit.restore(here, state)
        np.testing.assert_equal(run(here), expected)


def test_snapshots_are_exact():
    check_snapshot(partial(dice, None, wrappers=[Noisy]), 30)


@pytest.mark.parametrize("inside", [False, True])
def test_one_start_has_many_futures(inside):
    source = dice()
    observation, _ = source.reset()
    start = partial(wrappers.SnapshotStart, starts=[(envkit.snapshot(source), observation)])
    env = dice(wrappers=[start]) if inside else start(dice())
    assert rewards(env, 1) != rewards(env, 1)
