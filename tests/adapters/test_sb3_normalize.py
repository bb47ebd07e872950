"""`normalize=True` under `to_sb3`, against Stable-Baselines3's own `VecNormalize`."""

import pickle
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize, sync_envs_normalization

import envkit
from envkit import vec
from envkit.adapters import to_sb3
from tests.adapters.test_equal_to_trainers import Echo
from tests.adapters.test_sb3 import ON_POLICY, check_buffer, off_policy, own, weights
from tests.rollout.envs import MODES, Ladder, constant

PARTS = spaces.Dict(x=spaces.Box(0, 9, (2,)), n=spaces.Discrete(3))


def make(id, n=2, normalize=True, **options):
    return envkit.make_vec(id, n, backend="dummy", normalize=normalize, **options)


@pytest.mark.parametrize(("algorithm", "options"), [(SAC, off_policy), (PPO, partial(dict, ON_POLICY, n_epochs=1))])
def test_training_evaluation_and_checkpoints_equal_those_with_its_own(tmp_path, algorithm, options):
    def run(build, folder):
        train, held_out = build(), build()
        held_out.training = held_out.norm_reward = False
        held_out.seed(1)
        evaluation = EvalCallback(held_out, n_eval_episodes=2, eval_freq=32, verbose=0)
        checkpoints = CheckpointCallback(32, folder, save_vecnormalize=True)
        model = algorithm("MlpPolicy", train, **options()).learn(64, [evaluation, checkpoints])
        path = folder / "rl_model_vecnormalize_64_steps.pkl"
        assert b"envkit" not in path.read_bytes()
        loaded = VecNormalize.load(path, to_sb3(make("Pendulum-v1", 3, normalize=False)))
        algorithm.load(folder / "rl_model_64_steps.zip", loaded, device="cpu")
        loaded.seed(2)
        later = [loaded.reset(), *loaded.step(np.zeros((3, 1), np.float32))[:2]]
        return weights(model).tolist(), round(evaluation.last_mean_reward, 3), [part.tolist() for part in later]

    ours = run(lambda: to_sb3(make("Pendulum-v1", max_episode_steps=9)), tmp_path / "ours")
    assert ours == run(lambda: VecNormalize(own("Pendulum-v1", max_episode_steps=9)), tmp_path / "theirs")


@pytest.mark.parametrize("mode", MODES)
def test_a_replay_buffer_holds_raw_values(mode):
    env = VecMonitor(to_sb3(vec.VecMonitor(make(Ladder, autoreset=mode, monitor=False))))
    buffer = DQN("MlpPolicy", env, **off_policy()).learn(64).replay_buffer
    buffer.next_observations = buffer.next_observations.round(3)  # It undoes the scaling of a last observation.
    check_buffer(buffer)


def test_some_keys_of_a_dict_are_copied_and_saved():
    echo = partial(Echo, PARTS, spaces.Discrete(2))
    train, held_out = make(echo, seed=0), make(echo, 1)
    model = DQN("MultiInputPolicy", to_sb3(train), **off_policy()).learn(64)
    assert 4 < model.replay_buffer.observations["x"][:32].mean() < 5
    theirs = VecNormalize(DummyVecEnv([echo]), norm_obs_keys=["x"])
    sync_envs_normalization(model.env, theirs)
    sync_envs_normalization(theirs, to_sb3(held_out))
    np.testing.assert_equal(held_out.statistics, train.statistics)
    raw = train.raw_observations
    np.testing.assert_equal(pickle.loads(pickle.dumps(model.env)).normalize_obs(raw), train.normalize_observation(raw))
    with pytest.raises(ValueError, match="same normalize="):
        sync_envs_normalization(model.env, to_sb3(make(Ladder)))


def test_under_a_frame_stack_the_statistics_are_copied_and_the_buffer_holds_what_the_agent_saw():
    train, held_out = make(Ladder), make(Ladder)
    held_out.training = False
    callback = EvalCallback(to_sb3(vec.VecFrameStack(held_out, 2)), n_eval_episodes=1, eval_freq=32, verbose=0)
    buffer = DQN("MlpPolicy", to_sb3(vec.VecFrameStack(train, 2)), **off_policy()).learn(64, callback).replay_buffer
    np.testing.assert_equal(held_out.statistics, train.statistics)
    np.testing.assert_array_equal(buffer.next_observations[:32, :, 0], buffer.observations[:32, :, 1])


def test_its_attributes_are_live():
    env = to_sb3(envs := make(Ladder))
    env.reset(), env.step(np.zeros(2, int))
    env.obs_rms.mean, env.training, env.norm_reward = np.array([5.0, 6.0]), False, False
    assert env.step(np.zeros(2, int))[1].tolist() == [2, 2] and env.reset_infos == [{"t": 0}] * 2
    assert envs.statistics["observation.mean"].tolist() == [5, 6] and not envs.training and env.vector_env is envs
    assert envkit.evaluate(constant(env), env, 2).returns.tolist() == [10, 10]


def test_statistics_that_are_assigned_stay_shared_as_with_its_own():
    train, held_out = to_sb3(make(Ladder)), to_sb3(envs := make(Ladder))
    held_out.obs_rms, held_out.training = train.obs_rms, False
    train.reset(), train.step(np.zeros(2, int))
    assert envs.statistics["observation.mean"] == pytest.approx([0, 0.5], abs=1e-3)
    with pytest.raises(AttributeError):
        held_out.clip_obs = 5  # It would hold for a replay buffer's samples, and not for the steps.


def test_frozen_reaches_through_the_adapter_and_its_wrappers():
    env = VecNormalize(to_sb3(envs := make(Ladder, normalize={"reward": False})), norm_obs=False)
    with envkit.frozen(env):
        env.reset(), env.step(np.zeros(2, int))
    assert env.ret_rms.count < 1 and envs.statistics["observation.count"] < 1 and env.training and envs.training


IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)


@pytest.mark.parametrize(
    ("space", "obs"),
    [(spaces.Discrete(3), False), (IMAGE, False), (spaces.Dict({"image": IMAGE, **PARTS}), ["x"])],
    ids=["discrete", "image", "dict"],
)
def test_off_policy_algorithms_store_and_save_with_observations_that_its_own_fails_on(tmp_path, space, obs):
    def run(normalize):
        env = to_sb3(make(partial(Echo, space, spaces.Discrete(2)), normalize=normalize))
        checkpoints = CheckpointCallback(16, tmp_path, save_vecnormalize=True)
        policy = "MultiInputPolicy" if obs else "MlpPolicy"
        buffer = DQN(policy, env, **off_policy(buffer_size=44)).learn(44, checkpoints).replay_buffer
        assert buffer.dones[:20].any()
        stored = (buffer.observations, buffer.next_observations)
        return [(part["image"] if obs else part)[:20] for part in stored], buffer.rewards[:20]

    np.testing.assert_equal(run({"obs": obs}), run(False))
    assert (tmp_path / "rl_model_vecnormalize_32_steps.pkl").exists()
