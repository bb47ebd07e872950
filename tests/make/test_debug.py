import copy
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.wrappers import TransformObservation

import envkit
from envkit.introspection.layers import layers
from envkit.wrappers.isolate_rng import IsolateRNG
from envkit.wrappers.monitor import OuterEnds


class Arm(gymnasium.Env):
    """Gives `observation` or `reward` in place of a good one at step `at`."""

    def __init__(self, at=None, reward=1.0, **observation):
        self.observation_space = spaces.Dict(joints=spaces.Box(-1, np.inf, (2,)), grip=spaces.Discrete(2))
        self.action_space = spaces.Discrete(2)
        self.at, self.reward, self.observation = at, reward, observation

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.seen(), {}

    def step(self, action):
        self.t += 1
        return self.seen(), self.reward if self.t == self.at else 1.0, self.t == 5, False, {}

    def seen(self):
        return {"joints": np.float32([0, self.t]), "grip": 0} | (self.observation if self.t == self.at else {})


class PerSecond(gymnasium.RewardWrapper):
    def reward(self, reward):
        return reward * (np.inf if self.unwrapped.t == 4 else 1)


def play(env, steps):
    env.reset()
    for _ in range(steps):
        env.step(0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"joints": np.float32([0, np.nan])}, r"observation\['joints'\]\[1\] is NaN"),
        ({"joints": np.float32([np.inf, 0])}, r"observation\['joints'\]\[0\] is inf"),
        ({"joints": np.float32([0, -2])}, r"\[1\] is -2.0, outside its space's bounds, -1.0 to inf"),
        ({"joints": np.float32([0])}, r"must have the shape \(2,\)"),
        ({"joints": np.float64([0, 0])}, "dtype float64, but its space says float32"),
        ({"grip": 2}, "not in its space"),
        ({"extra": 0}, "not in its space"),
        ({"reward": np.nan}, "reward is NaN"),
        ({"reward": -np.inf}, "reward is -inf"),
        ({"reward": None}, "reward must be a number"),
    ],
)
def test_the_env_is_named_though_wrappers_pass_the_fault_on_or_hide_it(fault, message):
    env = envkit.make_env(Arm, rank=6, env_kwargs={"at": 3, **fault}, wrappers=["ClipReward", "FrameStack"], debug=True)
    play(env, 2)
    with pytest.raises(envkit.EnvError, match=rf"Arm \(rank 6\), at step 3 of episode 2.* Arm.step\(\).*{message}"):
        play(env, 3)


def test_a_bad_reset():
    def halving(env):
        return TransformObservation(env, lambda seen: {**seen, "grip": 0.5}, env.observation_space)

    with pytest.raises(
        envkit.EnvError, match=r"the reset of episode 1.*TransformObservation.reset\(\) \(wrapper 2 of 2"
    ):
        envkit.make_env(Arm, wrappers=[halving], debug=True).reset()


def test_a_wrapper_of_one_env_in_a_batch_is_named(backend):
    wrappers = [{"type": PerSecond, "ranks": [1]}, "ClipReward"]
    with envkit.make_vec(Arm, 2, backend=backend, workers=2, wrappers=wrappers, debug=True) as envs:
        envs.reset()
        with pytest.raises(envkit.EnvError, match=r"rank 1\), at step 4 .* PerSecond.step.*reward is inf") as caught:
            for _ in range(4):
                envs.step([0, 0])
        assert caught.value.index == 1


@pytest.mark.filterwarnings("error:This Atari env was changed")
@pytest.mark.parametrize("id", ["CartPole-v1", "Breakout", "Hopper-v5", Arm])
def test_results_and_snapshots_are_unchanged(id):
    def results(env):
        found = []
        for _ in range(30):
            found.append(env.step(env.action_space.sample())[:4])
            if any(found[-1][2:]):
                found.append(env.reset()[0])
        return found

    plain, checked = (envkit.make_env(id, 0, wrappers=["StickyActions"], debug=debug) for debug in (False, True))
    assert data_equivalence(plain.reset()[0], checked.reset()[0], exact=True)
    assert data_equivalence(results(plain), results(checked), exact=True)
    for source, target in ((plain, checked), (checked, plain)):
        state, expected = pickle.dumps(envkit.snapshot(source)), results(source)
        envkit.restore(target, pickle.loads(state))
        assert data_equivalence(results(target), expected, exact=True)
    assert not any("step" in vars(layer) for layer in layers(plain))
    assert all(
        "step" in vars(layer) for layer in layers(checked)[1:-1] if not isinstance(layer, IsolateRNG | OuterEnds)
    )


def test_a_copy_is_checked_on_its_own():
    env = envkit.make_env(Arm, env_kwargs={"at": 2, "reward": np.nan}, debug=True)
    play(env, 1)
    with pytest.raises(envkit.EnvError, match="step 2"):
        copy.deepcopy(env).step(0)
    assert env.unwrapped.t == 1
