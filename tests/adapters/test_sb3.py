from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from pettingzoo import ParallelEnv
from sb3_contrib import TRPO, MaskablePPO
from stable_baselines3 import DDPG, DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

import envkit
from envkit.adapters import to_sb3
from envkit.testing.envs import Count
from envkit.vec import VecMonitor
from envkit.wrappers import ClipReward
from tests.rollout.envs import MODES, Fragile, Ladder, check_ladder

TINY = {"seed": 0, "device": "cpu"}
ON_POLICY = {"n_steps": 32, "batch_size": 32, "policy_kwargs": {"net_arch": [8]}, **TINY}


def off_policy(**changes):
    """A new dict each time, because some algorithms add to their `policy_kwargs`."""
    settings = {"buffer_size": 200, "learning_starts": 40, "batch_size": 8, "train_freq": 4}
    return {**settings, "policy_kwargs": {"net_arch": [8]}, **TINY, **changes}


@pytest.fixture
def make():
    """`to_sb3(make_vec(...))`, closed after the test."""
    made = []

    def make(id, n=2, backend="dummy", **options):
        made.append(to_sb3(envkit.make_vec(id, n, backend=backend, **options)))
        return made[-1]

    yield make
    for env in made:
        env.close()


def own(id, n=2, **options):
    return DummyVecEnv([lambda: Monitor(gymnasium.make(id, **options))] * n)


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.policy.parameters()).detach()


def check_buffer(buffer):
    used = slice(buffer.pos)
    dones, timeouts = buffer.dones[used].astype(bool), buffer.timeouts[used].astype(bool)
    check_ladder(
        buffer.observations[used], buffer.rewards[used], buffer.next_observations[used], dones & ~timeouts, timeouts
    )


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("CartPole-v1", {"backend": "subproc", "copy": False}),
        ("CartPole-v1", {"autoreset": "next_step"}),
        ("CartPole-v1", {"autoreset": "disabled"}),
        ("Pendulum-v1", {}),
    ],
)
def test_ppo_learns_the_same_bits_as_on_dummy_vec_env(make, id, options):
    def train(env):
        model = PPO("MlpPolicy", env, n_epochs=2, **ON_POLICY)
        start = weights(model)
        model.learn(128)
        assert not torch.equal(weights(model), start)
        return model

    ours, theirs = train(make(id, max_episode_steps=15, **options)), train(own(id, max_episode_steps=15))
    assert torch.equal(weights(ours), weights(theirs))
    assert [info["l"] for info in ours.ep_info_buffer] == [info["l"] for info in theirs.ep_info_buffer] != []


def test_trpo_learns_the_same_bits(make):
    envs = make("CartPole-v1", max_episode_steps=15), own("CartPole-v1", max_episode_steps=15)
    ours, theirs = (TRPO("MlpPolicy", env, n_critic_updates=2, **ON_POLICY).learn(128) for env in envs)
    assert torch.equal(weights(ours), weights(theirs))


@pytest.mark.parametrize("mode", MODES)
def test_every_value_equals_dummy_vec_envs(make, mode):
    fns = [partial(Ladder, 2), partial(Ladder, 3)]
    ours = make(Ladder, env_kwargs=lambda i: {"length": 2 + i}, monitor=False, autoreset=mode, copy=False)
    assert isinstance(ours, VecEnv)

    def history(env):
        seen = [env.reset(), list(env.reset_infos)]
        for t in range(12):
            env.step_async(np.array([t % 3, 0]))
            seen += [env.step_wait(), list(env.reset_infos)]
        return seen

    assert data_equivalence(history(ours), history(DummyVecEnv(fns)), exact=True)


def test_a_termination_at_the_time_limit_is_a_termination(make):
    env = make(partial(Count, 1), max_episode_steps=1)
    env.reset()
    assert [info["TimeLimit.truncated"] for info in env.step(np.zeros(2, int))[3]] == [False, False]


@pytest.mark.parametrize("mode", MODES)
def test_ddpg_with_action_noise_stores_real_transitions(make, mode):
    env = make(partial(Ladder, continuous=True), autoreset=mode, copy=False)
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    check_buffer(DDPG("MlpPolicy", env, action_noise=noise, **off_policy()).learn(64).replay_buffer)


def test_its_vec_normalize_and_eval_callback(make):
    env, held_out = VecNormalize(make(Ladder)), VecNormalize(make(partial(Ladder, 5)), training=False)
    callback = EvalCallback(held_out, n_eval_episodes=4, eval_freq=32, verbose=0)
    buffer = DQN("MlpPolicy", env, **off_policy()).learn(64, callback).replay_buffer
    # It stores the last observation by undoing the normalisation, which rounds.
    buffer.next_observations = buffer.next_observations.round(3)
    check_buffer(buffer)
    assert callback.last_mean_reward == (15 + 21) / 2
    assert held_out.obs_rms.count == env.obs_rms.count > 60


def test_our_normalisation_reaches_the_terminal_observation(make):
    ours, theirs = make(Ladder, normalize=True), VecNormalize(DummyVecEnv([Ladder] * 2))
    ours.reset(), theirs.reset()
    for _ in range(3):
        (observations, rewards, _, infos), expected = ours.step(np.zeros(2, int)), theirs.step(np.zeros(2, int))
    np.testing.assert_allclose(observations, expected[0], atol=1e-6)
    np.testing.assert_allclose(rewards, expected[1], atol=1e-6)
    np.testing.assert_allclose(infos[0]["terminal_observation"], expected[3][0]["terminal_observation"], atol=1e-6)
    assert infos[0]["episode"]["r"] == 6


def test_sac_with_her_on_dict_observations(make):
    goal = partial(BitFlippingEnv, n_bits=4, continuous=True, max_steps=4)
    models = [
        SAC("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, **off_policy()).learn(64)
        for env in (make(goal), DummyVecEnv([goal] * 2))
    ]
    ours, theirs = (model.replay_buffer for model in models)
    assert data_equivalence(ours.next_observations, theirs.next_observations, exact=True)
    assert ours.dones.sum() >= 16 and torch.equal(*map(weights, models))


def test_dqn_on_atari(make):
    options = off_policy(learning_starts=112, policy_kwargs={"features_extractor_kwargs": {"features_dim": 8}})
    buffer = DQN("CnnPolicy", make("Breakout", seed=0), **options).learn(128).replay_buffer
    before, after = buffer.observations[: buffer.pos], buffer.next_observations[: buffer.pos]
    assert before.shape[2:] == (4, 84, 84) and buffer.dones.any()
    # A real step moves the stack on by one frame. The first observation after a reset would not fit.
    np.testing.assert_array_equal(after[:, :, :3], before[:, :, 1:])


def test_evaluate_policy_gets_whole_games_and_raw_scores(make, tmp_path):
    class Fire:
        def predict(self, observations, **_):
            return np.ones(len(observations), int), None

    returns, _ = evaluate_policy(Fire(), make("SpaceInvaders", 1, log_dir=tmp_path), 1, return_episode_rewards=True)
    assert returns == envkit.load_results(tmp_path)["r"].tolist() and returns[0] > 100


def test_maskable_ppo_finds_the_masks(make):
    class Masked(Ladder):
        def action_masks(self):
            return np.array([False, False, True])

    model = MaskablePPO("MlpPolicy", make(Masked), n_epochs=1, **ON_POLICY).learn(64)
    assert set(model.rollout_buffer.actions.ravel()) == {2}


class Team(ParallelEnv):
    """Agent "a" is truncated after one step, and "b" ends after three. Each has one legal action."""

    possible_agents, render_mode = ("a", "b"), None

    def __init__(self, masks=None):
        self.masks = masks

    def observation_space(self, agent):
        return spaces.Box(0, 999, (1,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def action_masks(self):
        return self.masks

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return dict.fromkeys(self.agents, np.float32([100])), {}

    def step(self, actions):
        self.t += 1
        self.agents = ["b"] * (self.t < 3)
        seen, paid = dict.fromkeys(actions, np.float32([100 + self.t])), dict.fromkeys(actions, 1)
        return seen, paid, {"b": self.t == 3}, {"a": True}, {}


@pytest.mark.parametrize(
    ("masks", "legal"),
    [
        (np.eye(3, dtype=bool)[1:], [{1}, {2}]),
        ({"b": [True, False, False]}, [{0, 1, 2}, {0}]),
        ([False, True, False], [{1}, {1}]),
    ],
    ids=["rows", "dict", "shared"],
)
def test_maskable_ppo_gives_each_agent_its_own_mask(make, masks, legal):
    model = MaskablePPO("MlpPolicy", make(partial(Team, masks)), n_epochs=1, **ON_POLICY).learn(64)
    assert [set(row) for row in model.rollout_buffer.actions.reshape(4, -1)] == legal * 2


def test_masks_of_another_shape_are_named(make):
    with pytest.raises(ValueError, match=r"3 flags for each of the 2 agents.*\(4,\)"):
        make(partial(Team, [True] * 4)).env_method("action_masks")


@pytest.mark.parametrize("mode", MODES)
def test_an_agent_that_is_truncated_early_is_bootstrapped_from_what_it_last_saw(make, mode):
    env = make(Team, 1, autoreset=mode)
    env.reset()
    *_, infos = [env.step(np.zeros(2, int)) for _ in range(3)][-1]
    assert [(info["terminal_observation"], info["TimeLimit.truncated"]) for info in infos] == [
        (101, True),
        (103, False),
    ]


def test_seeds_are_used_once_and_leave_the_factory_seed_alone(make):
    env, theirs = make("CartPole-v1", seed=1), own("CartPole-v1")
    with envkit.make_vec("CartPole-v1", 2, seed=1, backend="dummy") as plain:
        np.testing.assert_array_equal(env.reset(), plain.reset()[0])
    assert env.seed(7) == theirs.seed(7)
    for _ in range(2):
        np.testing.assert_array_equal(env.reset(), theirs.reset())


def test_options_are_per_env_and_used_once(make):
    env = make(Ladder, 3)
    env.set_options([{"level": 1}, {}, {"level": 3}])
    env.reset()
    assert [options or None for options in env.get_attr("options")] == [{"level": 1}, None, {"level": 3}]
    env.set_options({"level": 5})
    env.reset()
    assert env.get_attr("options") == [{"level": 5}] * 3
    env.reset()
    assert env.get_attr("options") == [None] * 3


@pytest.mark.parametrize("backend", ["dummy", "subproc"])
def test_attributes_and_wrappers(make, backend):
    env = make(Ladder, 3, backend, wrappers=[ClipReward], normalize=True)
    env.set_attr("length", [1, 2], indices=[0, -1])
    assert env.get_attr("length") == [[1, 2], 3, [1, 2]]
    assert env.env_method("get_wrapper_attr", "length", indices=1) == [3]
    assert env.has_attr("length") and not env.has_attr("width")
    with pytest.raises(AttributeError, match="width"):
        env.get_attr("width")
    with pytest.raises(IndexError, match="below 3"):
        env.get_attr("length", 3)
    assert env.env_is_wrapped(Monitor) == env.env_is_wrapped(ClipReward) == [True] * 3
    assert env.env_is_wrapped(gymnasium.wrappers.FlattenObservation, 0) == [False]


def test_only_monitored_envs_claim_a_monitor(make):
    assert make(Ladder, monitor=False).env_is_wrapped(Monitor) == [False, False]
    env = to_sb3(VecMonitor(SyncVectorEnv([Ladder] * 2), None))
    assert env.env_is_wrapped(Monitor) == [True, True]
    env.reset()
    assert [env.step(np.zeros(2, int))[3][1].get("episode", {}).get("r") for _ in range(4)] == [None, None, 6, None]


def test_images(make):
    env, theirs = make("CartPole-v1", render_mode="rgb_array"), own("CartPole-v1", render_mode="rgb_array")
    for each in (env, theirs):
        each.seed(0)
        each.reset()
    np.testing.assert_array_equal(env.render(), theirs.render())
    assert env.metadata["render_fps"] == 50
    with pytest.warns(UserWarning, match="render_mode"):
        assert make(Ladder).get_images() == [None, None]


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", MODES)
def test_a_restart_is_a_marked_truncation_that_never_bridges_two_episodes(make, tmp_path, mode):
    (fuse := tmp_path / "fuse").touch()
    env = make(partial(Fragile, fuse), 1, on_error="restart", autoreset=mode)
    env.reset()
    env.step(np.zeros(1, int))
    observations, rewards, dones, (info,) = env.step(np.zeros(1, int))
    assert (observations.item(), rewards.item(), dones.item(), info["terminal_observation"].item()) == (0, 0, True, 1)
    assert info["restarted"] and info["TimeLimit.truncated"] and "episode" not in info


def test_ale_vector_env_in_same_step_mode(monkeypatch):
    from ale_py.vector_env import AtariVectorEnv

    monkeypatch.setattr(AtariVectorEnv, "metadata", {})  # It writes its mode into a dict that every VectorEnv shares.
    env = to_sb3(AtariVectorEnv("pong", 1, autoreset_mode="SameStep", max_num_frames_per_episode=40, num_threads=1))
    assert env.observation_space == spaces.Box(0, 255, (4, 84, 84), np.uint8)
    observations, dones = env.reset(), [False]
    while not dones[0]:
        before = observations
        observations, _, dones, (info,) = env.step(np.zeros(1, int))
    np.testing.assert_array_equal(info["terminal_observation"][:3], before[0, 1:])
    assert info["TimeLimit.truncated"] and env.env_is_wrapped(Monitor) == [False]
