import itertools
from functools import partial

import numpy as np
import pytest

import envkit
from envkit.testing import ContractError, Count, Wander, check_snapshot


@pytest.mark.parametrize("autoreset", ["same_step", "next_step", "disabled"])
def test_exact_vector_envs_pass(autoreset):
    check_snapshot(partial(envkit.make_vec, Wander, 2, backend="dummy", normalize=True, autoreset=autoreset), 20)


def test_a_difference_is_named_with_its_step():
    class Ticking(Count):
        ticks = itertools.count()

        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "tick": next(self.ticks) if self.t == 2 else 0}

    with pytest.raises(ContractError, match=r"at step 2, info\['tick'\] is 0 in one and 3 in the other") as caught:
        check_snapshot(Ticking, 9)
    assert caught.value.check == "snapshot"
    check_snapshot(Ticking, 9, ignore_info=["tick"])


def test_state_that_only_a_reset_shows():
    class Fresh(Wander):
        def reset(self, *, seed=None, options=None):
            return np.random.default_rng(seed).random(3), super().reset(seed=seed)[1]

    with pytest.raises(ContractError, match="the next reset's observation"):
        check_snapshot(Fresh)


def test_a_hook_that_forgets_something():
    class Forgetful(Count):
        def envkit_snapshot(self):
            return None

        def envkit_restore(self, state):
            pass

    with pytest.raises(ContractError, match=r"after step 1, restored into a new env.*at step 2, observation"):
        check_snapshot(Forgetful)


def test_a_refusal_fails_the_check_with_its_cause():
    class Dice(Count):
        def __init__(self):
            super().__init__()
            self.dice = np.random

    with pytest.raises(ContractError, match="whole process") as caught:
        check_snapshot(Dice)
    assert isinstance(caught.value, envkit.SnapshotError)


def test_bad_arguments():
    env = Count()
    for make in (env, lambda: env, dict):
        with pytest.raises(TypeError, match="make must"):
            check_snapshot(make)
    with pytest.raises(ValueError, match="steps must be from 1 to 10000000"):
        check_snapshot(Count, 10**12)
