"""What must hold for every public wrapper, alone and in stacks."""

import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings
from hypothesis import strategies as st

import envkit
from envkit import wrappers as w
from envkit.testing import Wander, check_wrapper
from envkit.testing._values import difference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IMAGE = spaces.Box(0, 255, (6, 5, 3), np.uint8)


class Lives(Wander):
    """Shows pictures, and loses a life on each step that pays less than -1."""

    def __init__(self):
        super().__init__(IMAGE, spaces.Discrete(4), length=24)

    def reset(self, *, seed=None, options=None):
        self.lives = 3
        observation, info = super().reset(seed=seed, options=options)
        return observation, {**info, "lives": self.lives}

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.lives -= reward < -1
        return observation, reward, terminated or self.lives == 0, truncated, {**info, "lives": self.lives}


def continuous():
    return Wander(spaces.Box(1, 3, (3,), np.float64), spaces.Box(0.1, 0.9, (2,), np.float64))


def mixed():
    return Wander(spaces.Dict([("room", spaces.Discrete(4, start=2)), ("eye", IMAGE)]))


def snapshot_start(env):
    observation, _ = env.reset(seed=5)
    env.action_space.seed(5)
    env.observation_space.seed(5)
    return w.SnapshotStart(env, [(envkit.snapshot(env), observation)], probability=0.7)


# Each wrapper with its arguments, and an env that suits it.
CASES = {
    "ActionChunk": (partial(w.ActionChunk, k=2), continuous),
    "ChannelsFirst": (w.ChannelsFirst, mixed),
    "ClipAction": (w.ClipAction, continuous),
    "ClipReward": (w.ClipReward, Wander),
    "DelayedReward": (partial(w.DelayedReward, delay=3), Wander),
    "EpisodicLife": (w.EpisodicLife, Lives),
    "FireOnLifeLoss": (w.FireOnLifeLoss, Lives),
    "FireReset": (w.FireReset, Lives),
    "FlattenObservation": (w.FlattenObservation, mixed),
    "Float32": (w.Float32, continuous),
    "FrameStack": (partial(w.FrameStack, k=2, axis=-1, padding="zero"), continuous),
    "LifeLossPenalty": (partial(w.LifeLossPenalty, penalty=2), Lives),
    "MaskObservation": (partial(w.MaskObservation, indices=[0]), continuous),
    "MaxAndSkip": (partial(w.MaxAndSkip, skip=2), Lives),
    "Monitor": (w.Monitor, Wander),
    "NoopReset": (partial(w.NoopReset, noop_max=2), Lives),
    "Normalize": (partial(w.Normalize, clip=3), continuous),
    "OneHotObservation": (w.OneHotObservation, mixed),
    "PreviousAction": (w.PreviousAction, continuous),
    "RandomStart": (partial(w.RandomStart, max_steps=3), continuous),
    "RecordTrajectory": (w.RecordTrajectory, continuous),
    "RemoveTimeLimit": (w.RemoveTimeLimit, lambda: gymnasium.make("CartPole-v1", max_episode_steps=2)),
    "RescaleAction": (partial(w.RescaleAction, min_action=0), continuous),
    "RescaleObservation": (partial(w.RescaleObservation, max_obs=2), mixed),
    "ScaleFrame": (w.ScaleFrame, mixed),
    "ScaleReward": (partial(w.ScaleReward, scale=2), Wander),
    "SnapshotStart": (snapshot_start, Wander),
    "StepPenalty": (partial(w.StepPenalty, penalty=0.5), Wander),
    "StickyActions": (partial(w.StickyActions, probability=0.5), continuous),
    "TimeLimit": (partial(w.TimeLimit, max_episode_steps=4), Wander),
    "TimeLimitPenalty": (partial(w.TimeLimitPenalty, penalty=3), Wander),
    "TimeObservation": (partial(w.TimeObservation, horizon=5), continuous),
    "WarpFrame": (partial(w.WarpFrame, width=4, height=3), Lives),
}
every_wrapper = pytest.mark.parametrize("name", CASES)


def skipped(names):
    return ["reset"] if "Normalize" in names else []  # Its statistics are meant to outlast a reset.


def play(env, steps):
    results = []
    for _ in range(steps):
        results.append(env.step(env.action_space.sample()))
        if results[-1][2] or results[-1][3]:
            results.append(env.reset())
    return results


def test_no_public_wrapper_is_left_out():
    assert set(CASES) == {name for name in w.__all__ if issubclass(getattr(w, name), gymnasium.Wrapper)}


@every_wrapper
def test_alone(name):
    wrapper, make = CASES[name]
    if name == "SnapshotStart":  # Snapshots fit only the stack that they came from, and the check adds a layer.
        wrapper, make = (lambda env: env), lambda: snapshot_start(gymnasium.make("CartPole-v1"))
    check_wrapper(wrapper, make, examples=3, skip=skipped([name]))


@settings(max_examples=30)
@given(
    st.sampled_from([Wander, continuous, mixed, Lives]),
    st.lists(st.sampled_from(sorted(CASES.keys() - {"SnapshotStart"})), min_size=4, max_size=8, unique=True),
)
def test_in_random_stacks(make, names):
    def wrap(env, names):
        for name in names:
            env = CASES[name][0](env)
        return env

    suited = []
    for name in names:
        # Resets that play several steps cannot all survive an episode of a few steps, and say so.
        plays_in_reset = name in ("FireReset", "NoopReset")
        if plays_in_reset and (make is not Lives or "TimeLimit" in suited):
            continue
        try:
            wrap(make(), [*suited, name])
        except (TypeError, ValueError, AssertionError):  # Older Gymnasium wrappers assert what they need.
            continue
        suited.append(name)
    check_wrapper(partial(wrap, names=suited), make, examples=2, skip=skipped(suited))


@every_wrapper
def test_a_snapshot_replays_in_a_new_env(name):
    wrapper, make = CASES[name]
    env, other = wrapper(make()), wrapper(make())
    env.reset(seed=1)
    env.action_space.seed(1)
    play(env, 5)
    envkit.restore(other, pickle.loads(pickle.dumps(envkit.snapshot(env))))
    assert difference(play(env, 20), play(other, 20)) is None


@every_wrapper
def test_an_env_without_spec_or_metadata(name):
    wrapper, make = CASES[name]
    inner = make().unwrapped
    inner.spec = inner.metadata = None
    env = wrapper(inner)
    assert env.spec is None
    assert env.reset(seed=0)[0] in env.observation_space
    assert play(env, 10)[0][0] in env.observation_space


@pytest.mark.parametrize("name", sorted(CASES.keys() - {"Normalize"}))
def test_gymnasiums_own_checker(name):
    wrapper, make = CASES[name]
    check_env(wrapper(make()), skip_render_check=True)


@pytest.mark.parametrize("name", [name for name in CASES if getattr(w, name).__module__.startswith("envkit")])
def test_training_reaches_a_normaliser_inside(name):
    wrapper, make = CASES[name]
    env = wrapper(make())
    env.env = inner = w.Normalize(env.env, obs=False)
    env.training = False
    assert inner.training is False
