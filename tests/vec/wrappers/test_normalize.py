from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import envkit
from envkit.vec import DummyVecEnv, VecFrameStack, VecNormalize
from tests.vec.wrappers.insides import DISABLED, MODES, NEXT, Noise, counts, noise, play, step

PIXELS = spaces.Box(0, 255, (2, 2), np.uint8)
MIXED = spaces.Dict(image=PIXELS, level=spaces.Discrete(4), speed=spaces.Box(-1e3, 1e3, (2,), np.float64))


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (partial(gymnasium.make, "Pendulum-v1", max_episode_steps=20), None),
        (Noise, None),
        (partial(Noise, PIXELS), None),
        (partial(Noise, MIXED), ["image", "speed"]),
        (partial(Noise, MIXED), ["speed"]),
    ],
)
def test_equals_stable_baselines3_bit_for_bit(make, keys):
    sb3 = pytest.importorskip("stable_baselines3.common.vec_env")
    envs = VecNormalize(DummyVecEnv([make] * 4), obs=keys or True, gamma=0.9, clip=2.0)
    peer = sb3.VecNormalize(sb3.DummyVecEnv([make] * 4), gamma=0.9, clip_obs=2.0, clip_reward=2.0, norm_obs_keys=keys)
    peer.seed(5), envs.action_space.seed(0)
    np.testing.assert_equal(envs.reset(seed=5)[0], peer.reset())
    endings = 0
    for t in range(120):
        envs.training = peer.training = not 60 <= t < 90
        actions = envs.action_space.sample()
        observations, rewards, _, _, infos = envs.step(actions)
        *expected, dones, peer_infos = peer.step(actions)
        np.testing.assert_equal([observations, rewards], expected)
        assert rewards.dtype == np.float32
        for index in np.flatnonzero(dones):
            np.testing.assert_equal(infos["final_obs"][index], peer_infos[index]["terminal_observation"])
            endings += 1
    assert endings > 10
    np.testing.assert_equal(envs.raw_observations, peer.get_original_obs())
    np.testing.assert_allclose(envs.raw_rewards, peer.get_original_reward(), rtol=1e-6)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_counts_the_same_samples(mode):
    envs = VecNormalize(counts(2, mode=mode), gamma=0.5)
    play(envs, 6 if mode is NEXT else 4)  # Two episodes, and the reset after them.
    statistics = envs.statistics
    assert statistics["observation.mean"] == pytest.approx([np.mean([0, 1, 0, 1, 0])], rel=1e-3)
    assert statistics["return.count"] == pytest.approx(4, rel=1e-3)
    assert statistics["return.var"] == pytest.approx(np.var([1, 1.5, 1, 1.5]), rel=1e-2)


def test_only_envs_that_moved_are_counted():
    envs = VecNormalize(counts(9, 9, mode=DISABLED), gamma=1.0)
    envs.reset(), step(envs)
    assert envs.step_masked([0, 0], np.array([False, True]))[1][0] == 0
    envs.reset(options={"reset_mask": np.array([True, False])})
    step(envs)
    assert envs.statistics["observation.mean"] == pytest.approx([np.mean([0, 0, 1, 1, 2, 0, 1, 3])], rel=1e-3)
    assert envs.statistics["return.mean"] == pytest.approx(np.mean([1, 1, 2, 1, 3]), rel=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_a_restart_pays_nothing_into_the_statistics():
    envs = VecNormalize(DummyVecEnv([Noise] * 2, on_error="restart"))
    envs.reset(seed=0)
    envs.apply(lambda env: env.poison.update(error=True), [1])
    assert step(envs)[4]["restarted"][1]
    assert envs.statistics["return.count"] == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "poison",
    [
        {"observation": np.float32([0, np.nan, 0]), "terminated": False, "truncated": False},
        {"observation": np.float32([np.inf, 0, 0]), "terminated": True},
        {"reward": np.nan},
        {"reward": -np.inf},
    ],
)
def test_a_value_that_is_not_finite_names_its_env_and_harms_nothing(poison, training):
    envs = VecNormalize(noise())
    play(envs, 5)
    envs.training, before = training, envs.statistics
    envs.set_attr("poison", poison, [1])
    with pytest.raises(envkit.EnvError, match=r"env 1.*(nan|inf)") as caught:
        step(envs)
    assert caught.value.index == 1
    np.testing.assert_equal(envs.statistics, before)
    with pytest.raises(RuntimeError, match="Reset"):
        step(envs)
    envs.reset()
    assert all(np.isfinite(part).all() for part in step(envs)[:2])


@pytest.mark.parametrize(("dtype", "value"), [(np.float16, 6e4), (np.float32, 1e30), (np.float64, 1e200)])
def test_huge_values_never_overflow_the_statistics(dtype, value):
    envs = VecNormalize(noise(space=spaces.Box(-1, 1, (1,), dtype)))
    envs.reset(seed=0)
    envs.set_attr("poison", {"observation": np.array([value], dtype), "terminated": False, "truncated": False}, [2])
    if dtype is np.float64:
        with pytest.raises(envkit.EnvError, match=r"env 2.*overflows"):
            step(envs)
    else:
        assert step(envs)[0][2] == pytest.approx(5**0.5, rel=1e-2)
    assert np.isfinite(envs.statistics["observation.var"]).all()


@pytest.mark.parametrize("space", [PIXELS, MIXED, spaces.Box(0, 1, (4,), bool)])
def test_results_lie_in_the_declared_space(space):
    envs = VecNormalize(noise(space=space), clip=1.1)
    results = play(envs)[1:]
    finals = [final for result in results for final in result[4] if final is not None]
    assert all(result[0] in envs.observation_space for result in results)
    assert finals and all(final in envs.single_observation_space for final in finals)
    assert (finals[0]["image"] if space is MIXED else finals[0]).dtype == np.float32


def test_either_half_can_be_turned_off():
    raw = play(noise())[-1]
    np.testing.assert_equal(play(VecNormalize(noise(), obs=False))[-1][0], raw[0])
    np.testing.assert_equal(play(VecNormalize(noise(), reward=False))[-1][1], raw[1])


def test_loaded_statistics_are_frozen_and_fit_any_n(tmp_path):
    envs = VecNormalize(noise(space=MIXED), obs=["speed"], gamma=0.5, clip=1.0)
    play(envs)
    envs.save(tmp_path / "new" / "statistics")
    loaded = VecNormalize.load(tmp_path / "new" / "statistics", noise(1, space=MIXED))
    assert not loaded.training
    observations, rewards, *_ = play(loaded)[-1]
    np.testing.assert_equal(loaded.statistics, envs.statistics)
    np.testing.assert_equal(observations, envs.normalize_observation(loaded.raw_observations))
    np.testing.assert_equal(rewards, envs.normalize_reward(loaded.raw_rewards))


def test_shared_statistics_stay_live_through_a_restore():
    train = VecFrameStack(VecNormalize(noise()), 2)
    evaluation = VecNormalize.shared(train, noise(1))
    play(train)
    early, states = train.env.statistics, [envkit.snapshot(train), envkit.snapshot(evaluation)]
    play(evaluation)
    np.testing.assert_equal(train.env.statistics, early)
    play(train, seed=9)
    assert evaluation.statistics["return.count"] > early["return.count"]
    with pytest.raises(envkit.SnapshotError, match="owns them"):
        envkit.restore(evaluation, states[1])
    envkit.restore(train, states[0])
    np.testing.assert_equal(evaluation.statistics, early)
    envkit.restore(evaluation, states[1])


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: VecNormalize(noise(), gamma=1.5), "gamma"),
        (lambda: VecNormalize(noise(), clip=0), "clip"),
        (lambda: VecNormalize(noise(), reward="no"), "reward"),
        (lambda: VecNormalize(noise(space=spaces.Discrete(3))), "obs=False"),
        (lambda: VecNormalize(noise(space=MIXED), obs=["level"]), "'image', 'speed'"),
        (lambda: VecNormalize.shared(noise(), noise()), "exactly one"),
        (lambda: VecNormalize.shared(VecNormalize(noise()), counts(3)), "shapes"),
        (lambda: VecNormalize.shared(VecNormalize(noise()), VecNormalize(noise())), "twice"),
    ],
)
def test_mistakes_are_named(make, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        make()
