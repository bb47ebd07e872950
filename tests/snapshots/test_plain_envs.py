"""Envs and wrappers as users write them."""

import ctypes
import enum
import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils import EzPickle
from gymnasium.wrappers import TransformReward

import envkit
from envkit.testing.envs import Wander
from envkit.wrappers import Monitor
from tests.snapshots.replaying import assert_replays, play, started

SHARED = np.random.default_rng(0)


class Holder(Wander):
    def __init__(self, held):
        super().__init__()
        self.held = held


class Fresh(EzPickle):
    pass


class Forgetful:
    def __init__(self):
        self.position = 0

    def __reduce__(self):
        return Forgetful, ()


class Careful(Forgetful):
    def __reduce__(self):
        return Careful, (), {"position": self.position}


def moved(thing):
    thing.position = 5
    return thing


def test_arrays_that_share_memory_go_on_sharing_it():
    class Body(Wander):
        def reset(self, **options):
            self.state = np.zeros((2, 300), order="F")
            self.speed = self.state[1, ::-2]
            return super().reset(**options)

        def step(self, action):
            self.speed += action
            return self.state.sum(1), *super().step(action)[1:]

    assert_replays(Body, before=2)


def test_local_classes_and_functions_are_those_of_the_restored_env():
    def make():
        Phase = enum.Enum("Phase", "UP DOWN")

        class Swing(Wander):
            __slots__ = ("phase",)

            def reset(self, **options):
                self.phase, gain = Phase.UP, self.t
                self.pay = lambda: gain + self.t
                return super().reset(**options)

            def step(self, action):
                self.phase = Phase.DOWN if self.phase is Phase.UP else Phase.UP
                observation, _, *rest = super().step(action)
                return observation, self.pay() * (1 if self.phase is Phase.UP else -1), *rest

        return Swing()

    for before in (8, 9):
        assert_replays(make, before=before)


def test_state_in_a_closure():
    def make():
        noise, calls = np.random.default_rng(0), 0

        def disturb(reward):
            nonlocal calls
            calls += 1
            return reward + calls + noise.random()

        return TransformReward(Wander(), disturb)

    assert_replays(make)


def test_what_layers_share_stays_shared():
    class Peek(gymnasium.RewardWrapper):
        def reset(self, **options):
            result = self.env.reset(**options)
            self.base, self.generator = self.unwrapped, self.np_random
            return result

        def reward(self, reward):
            return self.base.t + self.generator.random()

    assert_replays(lambda: Peek(Wander()), before=1)


def test_an_attribute_set_after_the_snapshot_goes():
    env = started(Holder(moved(Careful())))
    state = envkit.snapshot(env)
    env.bonus, env.held.position = 1, 9
    envkit.restore(env, state)
    assert (hasattr(env, "bonus"), env.held.position) == (False, 5)


def test_generators_that_were_never_seeded_or_used_replay():
    def make():
        return Wander(action_space=spaces.Dict(a=spaces.Tuple([spaces.Box(0, 1)]), b=spaces.Discrete(9)))

    env, new = make(), make()
    envkit.restore(new, envkit.snapshot(env))
    np.testing.assert_equal(*((each.reset()[0], play(each, 9)) for each in (env, new)))


@pytest.mark.parametrize(
    ("held", "problem"),
    [
        (threading.Lock(), "lock"),
        (ctypes.pointer(ctypes.c_int()), "pointer"),
        ((n for n in range(3)), "generator"),
        ([{"deep": Fresh()}], "come back fresh"),
        (moved(Forgetful()), "loses its 'position'"),
        (np.random, "whole process"),
        (random.choice, "whole process"),
    ],
)
def test_what_cannot_be_saved_is_named(held, problem):
    with pytest.raises(envkit.SnapshotError, match=rf"Holder\.held.*{problem}.*envkit_snapshot"):
        envkit.snapshot(Holder(held))


def roll():
    return random.randint(1, 6)


def sample(items):
    return random.sample(items, 1)


def decorated(method):
    return lambda self: method(self)


def dice(pay):
    def step(self, action):
        observation, _, *rest = Wander.step(self, action)
        return observation, self.pay(), *rest

    return type("Dice", (Wander,), {"pay": pay, "step": step})


@pytest.mark.parametrize(
    ("pay", "name"),
    [
        (lambda self: np.random.rand(), "np.random.rand"),
        (lambda self: sum(random.random() for _ in "ab"), "random.random"),
        (lambda self: SHARED.random(), "SHARED"),
        (lambda self: roll(), "roll draws from random.randint"),
        (staticmethod(lambda: random.random()), "random.random"),
        (property(lambda self: random.random), "random.random"),
        (decorated(lambda self: random.random()), "random.random"),
    ],
)
def test_an_env_that_shares_a_generator_is_refused_and_exact_from_a_factory(pay, name):
    for env in dice(pay)(), envkit.make_env(dice(pay), isolate_rng=False):
        with pytest.raises(envkit.SnapshotError, match=f"{name}, .*factory"):
            envkit.snapshot(env)
    kind = dice(pay)
    assert_replays(lambda: envkit.make_env(kind))


def test_torchs_draws_are_refused_unless_they_name_their_generator():
    names = {"torch": pytest.importorskip("torch")}
    with pytest.raises(envkit.SnapshotError, match=r"torch\.rand"):
        envkit.snapshot(dice(eval("lambda self: torch.rand(1).item()", names))())
    assert envkit.snapshot(dice(eval("lambda self: torch.rand(1, generator=self.own).item()", names))())["layers"]


def test_an_envs_own_generator_is_no_reason_to_refuse():
    assert_replays(dice(lambda self: np.float32(self.np_random.random()) + np.random.default_rng(0).random()))


def test_nor_is_a_function_that_has_the_name_of_an_attribute():
    assert_replays(dice(lambda self: float(self.action_space.sample())))


def test_a_method_that_renders_counts_only_if_another_one_names_it():
    class Noisy(Wander):
        def render_noise(self):
            return random.random()

    class Observing(Noisy):
        def observe(self):
            return self.render_noise()

    class Timid(Wander):
        def surrenders(self):
            return random.random() < 0.1

    assert_replays(Noisy)
    for kind in Observing, Timid:
        with pytest.raises(envkit.SnapshotError, match=r"random\.random"):
            envkit.snapshot(kind())


def test_hooks_may_save_a_global_generator_but_answer_for_no_subclass():
    class Rewinding(dice(lambda self: random.random())):
        def envkit_snapshot(self):
            return random.getstate()

        def envkit_restore(self, state):
            random.setstate(state)

    (env := Rewinding()).reset(seed=0)
    state, paid = envkit.snapshot(env), env.pay()
    envkit.restore(env, state)
    assert env.pay() == paid
    with pytest.raises(envkit.SnapshotError, match=r"np\.random\.rand"):
        envkit.snapshot(type("Heir", (Rewinding,), {"pay": lambda self: np.random.rand()})())


def test_an_ezpickle_env_of_plain_python_is_saved_whole():
    assert_replays(type("Easy", (Wander, EzPickle), {}))


def test_ignored_attributes_stay():
    env, new = Holder(threading.Lock()), Holder("mine")
    env.envkit_ignores = new.envkit_ignores = ("held",)
    envkit.restore(new, envkit.snapshot(started(env)))
    assert (new.held, new.t) == ("mine", env.t)


def test_hooks():
    class Native(Holder):
        def envkit_snapshot(self):
            return self.t

        def envkit_restore(self, state):
            self.t = state

    assert_replays(lambda: Native(threading.Lock()))
    del Native.envkit_restore
    with pytest.raises(envkit.SnapshotError, match="both"):
        envkit.snapshot(Native(None))


def test_a_subclass_that_inherits_hooks_keeps_its_own_state_too():
    class Rising(Monitor):
        bonus = 0

        def step(self, action):
            self.bonus += 1
            observation, reward, *rest = super().step(action)
            return observation, reward + self.bonus, *rest

    assert_replays(lambda: Rising(Wander()))


def test_an_attribute_named_closed_is_state():
    class Door(Wander):
        closed = 0

        def step(self, action):
            self.closed += 1
            observation, _, *rest = super().step(action)
            return observation, self.closed, *rest

    assert_replays(Door)


def test_a_wrapper_that_forwards_attributes_takes_no_settings_from_inside(tmp_path):
    class Trail(gymnasium.RewardWrapper):
        def __init__(self, env):
            super().__init__(env)
            self.path = []  # Monitor's attribute of this name is ignored.

        def __getattr__(self, name):
            return getattr(self.env, name)

        def reward(self, reward):
            self.path.append(reward)
            return len(self.path)

    names = iter("abc")
    assert_replays(lambda: Trail(Monitor(Wander(), tmp_path / next(names))))


def test_ignores_without_its_comma_is_refused():
    with pytest.raises(envkit.SnapshotError, match=r"write \('lock',\)"):
        envkit.snapshot(type("Slip", (Wander,), {"envkit_ignores": "lock"})())


def test_an_argument_changed_in_place_is_explained():
    env, changed = (
        gymnasium.make(gymnasium.envs.registration.EnvSpec("Holder-v0", Holder), held=[0]) for _ in range(2)
    )
    changed.unwrapped.held[0] = 1
    with pytest.raises(envkit.SnapshotError, match=r"argument held.*keep a copy"):
        envkit.restore(changed, envkit.snapshot(env))


@pytest.mark.parametrize("vector", [False, True])
def test_an_unseeded_env_that_draws_from_the_global_generators_replays(vector):
    class Dice(Wander):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, np.random.rand() + random.random(), *rest

    env, new = (envkit.make_vec(Dice, 2, backend="dummy") if vector else envkit.make_env(Dice) for _ in range(2))
    env.reset()
    state, expected = envkit.snapshot(env), play(env, 20)
    for target in (new, env):
        envkit.restore(target, state)
        np.testing.assert_equal(play(target, 20), expected)
