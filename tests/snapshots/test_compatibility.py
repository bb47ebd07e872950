import gc
import io
import pickle
import pickletools
import weakref
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

import envkit
from envkit import make_env, make_vec, wrappers
from envkit.snapshots import check_fit
from envkit.testing.envs import Count
from envkit.vec import VecFrameStack
from tests.snapshots.replaying import play, started

cartpole = partial(make_env, "CartPole-v1")
cartpoles = partial(make_vec, "CartPole-v1", n=2, backend="dummy")
lake = partial(make_env, "FrozenLake-v1")


def scaled(scale):
    return TransformReward(Count(), lambda reward: reward * scale)


def lakes(slippery):
    return make_vec("FrozenLake-v1", 2, backend="dummy", env_kwargs=lambda rank: {"is_slippery": slippery[rank]})


@pytest.mark.parametrize(
    ("saved", "other", "problem"),
    [
        (cartpole, partial(make_env, "Acrobot-v1"), "CartPoleEnv.*AcrobotEnv"),
        (lake, partial(make_env, "FrozenLake8x8-v1"), "id"),
        (lake, partial(lake, env_kwargs={"is_slippery": False}), "is_slippery is the default.*False"),
        (cartpole, partial(cartpole, max_episode_steps=9), "TimeLimit"),
        (cartpole, partial(cartpole, monitor=False), "Monitor"),
        (lambda: wrappers.DelayedReward(Count(), 2), lambda: wrappers.DelayedReward(Count(), 3), "delay is 2.*3"),
        (partial(scaled, 2), partial(scaled, 3), "func"),
        (partial(scaled, 2), lambda: TransformReward(Count(), lambda reward: -reward), "func"),
        (partial(Count, 3), partial(Count, 4), "observation space"),
        (partial(make_env, "Pong", atari="raw"), partial(make_env, "Boxing", atari="raw"), "Pong.*Boxing"),
        (cartpoles, cartpole, "VectorEnv"),
        (cartpoles, partial(cartpoles, n=3), "number of envs is 2.*3"),
        (cartpoles, partial(cartpoles, autoreset="next_step"), "autoreset mode"),
        (cartpoles, partial(cartpoles, normalize=True), "VecNormalize"),
        (lambda: VecFrameStack(cartpoles(), 2), lambda: VecFrameStack(cartpoles(), 2, padding="zero"), "padding"),
        (partial(lakes, [True, True]), partial(lakes, [True, False]), "is_slippery"),
    ],
)
def test_an_env_that_does_not_fit_is_refused_and_unchanged(saved, other, problem):
    state = envkit.snapshot(started(saved(), 2))
    env, twin = started(other(), 4), started(other(), 4)
    for attempt in (check_fit, envkit.restore):
        with pytest.raises(envkit.SnapshotError, match=problem):
            attempt(env, state)
    np.testing.assert_equal(play(env, 5), play(twin, 5))


def test_what_does_not_matter_may_differ(tmp_path):
    pytest.importorskip("pygame")
    env = started(cartpole(seed=1, log_dir=tmp_path / "first"))
    options = {"render_mode": "rgb_array_list", "env_kwargs": {"sutton_barto_reward": False}}
    new = cartpole(seed=2, rank=3, log_dir=tmp_path / "second", **options)
    assert envkit.restore(new, envkit.snapshot(env)) is None
    np.testing.assert_equal(play(new, 120), play(env, 120))
    env.close(), new.close()
    first, second = (envkit.load_results(tmp_path / name)[["r", "l"]] for name in ("first", "second"))
    assert len(first) > 1 and first.equals(second)


@pytest.mark.parametrize(
    "change",
    [
        lambda env: env.unwrapped.observation_space.high.fill(9),
        lambda env: setattr(env.unwrapped.action_space, "n", 5),
        lambda env: setattr(env.unwrapped, "action_space", gymnasium.spaces.Discrete(5)),
        lambda env: setattr(env, "env", wrappers.DelayedReward(env.unwrapped, 3)),
    ],
)
def test_a_change_since_the_snapshot_is_noticed(change):
    env = wrappers.ClipReward(wrappers.DelayedReward(Count(), 2))
    state = envkit.snapshot(env)
    envkit.restore(env, state)
    change(env)
    with pytest.raises(envkit.SnapshotError, match="does not fit"):
        envkit.restore(env, state)


@pytest.mark.parametrize("id", ["CartPole-v1", "Breakout", "Hopper-v5"])
def test_a_restored_env_is_freed_as_soon_as_it_is_dropped(id):
    pytest.importorskip("mujoco" if id == "Hopper-v5" else "gymnasium")
    env = started(gymnasium.make(id) if "-" in id else make_env(id))
    gc.collect()
    envkit.restore(env, envkit.snapshot(env))
    outermost = weakref.ref(env)
    del env
    assert outermost() is None


def test_check_fit_changes_nothing():
    env, twin = started(cartpole()), started(cartpole())
    check_fit(env, envkit.snapshot(started(cartpole(), 3)))
    np.testing.assert_equal(play(env, 5), play(twin, 5))


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda state: (state, None), "tuple is no snapshot"),
        (lambda state: state | {"version": 4}, "version 4"),
        (lambda state: state | {"layers": None}, "damaged"),
        (lambda state: state | {"states": state["states"][:-40]}, "damaged"),
    ],
)
def test_what_is_no_readable_snapshot_is_refused(spoil, problem):
    with pytest.raises(envkit.SnapshotError, match=problem):
        envkit.restore(Count(), spoil(envkit.snapshot(Count())))


def sample_envs():
    def make():
        return wrappers.DelayedReward(gymnasium.wrappers.TimeLimit(Count(9), 5), 2)

    return VecFrameStack(make_vec(make, 2, backend="dummy", normalize=True), 2)


@pytest.mark.skipif(np.__version__.startswith("1."), reason="The sample holds pickles of NumPy 2.")
def test_the_stored_sample_opens():
    envs = sample_envs()
    envkit.restore(envs, pickle.loads((Path(__file__).parents[1] / "samples" / "snapshot-v1.pickle").read_bytes()))
    assert envs.env.statistics["return.count"] == pytest.approx(6, rel=1e-3)  # Two envs took three steps.
    stack = envs.step([0, 0])[0][0].ravel()
    assert stack == pytest.approx([1.5 / 1.25**0.5, 2 / 2**0.5], rel=1e-3)  # 3 among 0 to 3, then 4 among 0 to 4.
    assert envs.env.raw_rewards.tolist() == [2, 2]
    assert [(episode.r, episode.l) for episode in envkit.finished_episodes(envs.step([0, 0])[4])] == [(5, 5)] * 2


@pytest.mark.parametrize(
    "make", [sample_envs, partial(make_env, "Breakout"), partial(cartpole, wrappers=[wrappers.FrameStack])]
)
def test_the_format_names_no_code_of_envkit(make):
    def texts(data):
        file = io.BytesIO(data)
        while file.tell() < len(data):  # One pickle may follow another.
            for _, value, _ in pickletools.genops(file):
                if isinstance(value, bytes) and value.startswith(b"\x80\x04") and value.endswith(b"."):
                    yield from texts(value)
                elif isinstance(value, str):
                    yield value

    found = {text for text in texts(pickle.dumps(envkit.snapshot(started(make())), 4)) if text.startswith("envkit.")}
    assert found == {"envkit.snapshot"}
