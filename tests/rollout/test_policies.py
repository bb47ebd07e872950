import sys
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.maskable.evaluation import evaluate_policy as evaluate_masked
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv

import envkit
from envkit.adapters import to_sb3
from envkit.vec import VecToTorch
from tests.rollout.envs import MODES, Ladder, constant, warmed_up

KINDS = [*MODES, "subproc", "torch", "sb3", "to_sb3"]


def build(kind, make, n=2, **options):
    if kind == "sb3":
        return DummyVecEnv([lambda: Monitor(make())] * n)
    options |= {"backend": "subproc", "workers": 1} if kind == "subproc" else {"backend": "dummy"}
    envs = envkit.make_vec(make, n, autoreset=kind if kind in MODES else "same_step", **options)
    return {"torch": VecToTorch, "to_sb3": to_sb3}.get(kind, lambda envs: envs)(envs)


class Recall(gymnasium.Env):
    """Shows a cue once, then nothing. Pays the action at each step, so the return tells all that a policy did."""

    observation_space = spaces.Box(-9, 9, (2,))
    action_space = spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(2, 7)
        return self.np_random.uniform(-9, 9, 2).astype(np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(2, np.float32), 1000 * float(action[0]), self.left == 0, False, {}


class Doors(gymnasium.Env):
    """One random door of five is open at each step. Any other is an error."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, 6)
        return self._observe()

    def step(self, action):
        assert action == self.door
        self.left -= 1
        observation, info = self._observe()
        return observation, float(action), self.left == 0, False, {**info, "is_success": action > 1}

    def action_masks(self):
        return np.arange(5) == self.door

    def _observe(self):
        self.door = self.np_random.integers(5)
        return np.zeros(1, np.float32), {"legal": {"doors": self.action_masks()}}


def reference(evaluator, model, make):
    envs = build("sb3", make)
    envs.seed(3)
    return sorted(evaluator(model, envs, 8, return_episode_rewards=True)[0])


def seeded(envs, seed):
    """Make env `i` go on from `seed + i` in the next evaluation, as Stable-Baselines3's `seed` does."""
    if hasattr(envs, "env_method"):
        envs.seed(seed)
    else:
        envs.set_attr("np_random", [np.random.default_rng(seed + i) for i in range(envs.num_envs)])
    return envs


@pytest.fixture(scope="module")
def recurrent():
    model = RecurrentPPO("MlpLstmPolicy", Recall(), seed=0, device="cpu", policy_kwargs={"lstm_hidden_size": 8})
    return model, reference(evaluate_policy, model, Recall)


@pytest.fixture(scope="module")
def masked():
    model = MaskablePPO("MlpPolicy", Doors(), seed=0, device="cpu")
    return model, reference(evaluate_masked, model, Doors)


@pytest.mark.parametrize("kind", KINDS)
def test_recurrent_and_masked_agents_score_as_in_stable_baselines3(kind, recurrent, masked):
    for make, (model, expected) in [(Recall, recurrent), (Doors, masked)]:
        envs = build(kind, make)
        returns = envkit.evaluate(model.policy if kind == "disabled" else model, seeded(envs, 3), 8).returns
        envs.close()
        assert sorted(returns) == pytest.approx(expected, abs=1e-6)  # Its Monitor rounds to six places.


def test_the_recurrent_state_matters_to_that_test(recurrent):
    model, expected = recurrent
    with build("same_step", Recall) as envs:
        forgetful = envkit.evaluate(lambda obs: model.predict(obs, deterministic=True)[0], seeded(envs, 3), 8)
    assert sorted(forgetful.returns) != pytest.approx(expected, abs=0.01)


def test_a_masked_agent_on_envs_without_masks_is_an_error():
    model = MaskablePPO("MlpPolicy", Ladder(), device="cpu")
    with build("same_step", Ladder) as envs, pytest.raises(ValueError, match="no action_masks"):
        envkit.evaluate(model, envs, 2)


def test_a_function_gets_the_masks_that_it_asks_for():
    with build("same_step", Doors, 3) as envs:
        assert envkit.evaluate(lambda _, action_masks: action_masks.argmax(axis=1), envs, seed=0).mean > 0


def test_a_policys_annotations_may_be_for_type_checkers_alone():
    names, future = {}, "" if sys.version_info >= (3, 14) else "from __future__ import annotations\n"
    exec(future + "def policy(seen: Tensor, episode_start: Tensor) -> Tensor: return episode_start * 1", names)
    with build("same_step", Ladder) as envs:
        assert envkit.collect(names["policy"], envs, 1)[0].actions.tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("run", [envkit.evaluate, envkit.collect])
def test_episode_start_marks_exactly_the_first_observations(kind, run):
    class Net(torch.nn.Module):
        def forward(self, observations, episode_start):
            assert type(episode_start) is type(observations)
            seen.append((episode_start.tolist(), (observations[:, 1] == 0).tolist()))
            return np.zeros(2, int)

    seen, envs = [], build(kind, Ladder)
    run(Net(), envs, 6)
    envs.close()
    starts, firsts = zip(*seen, strict=True)
    assert starts == firsts and starts.count([True, True]) == 3


@pytest.mark.parametrize("kind", KINDS)
def test_infos_belong_to_each_rows_observation_even_while_others_reset_or_wait(kind):
    def policy(observations, *, infos):
        doors = [info["legal"]["doors"] for info in infos] if isinstance(infos, list) else infos["legal"]["doors"]
        return [np.flatnonzero(row)[0] for row in doors]

    envs = build(kind, Doors, 3)
    result = envkit.evaluate(policy, seeded(envs, 1), 10)
    envs.close()
    env, expected = Doors(), {}
    for number in sorted(range(10), key=lambda number: number % 3):
        env.reset(seed=1 + number if number < 3 else None)
        while not (step := env.step(env.door))[2]:
            pass
        expected[number] = step[4]["is_success"]
    assert [info["is_success"] for info in result.infos] == [expected[number] for number in range(10)]


@pytest.mark.parametrize("mode", MODES)
def test_a_capped_episode_has_its_latest_info(mode):
    with build(mode, partial(Ladder, 2)) as envs:
        assert [info["t"] for info in envkit.evaluate(constant(envs), envs, 4, max_episode_steps=1).infos] == [1] * 4


def test_episodes_are_named_by_their_tasks_without_pickling_a_spec():
    def make(name):
        return gymnasium.wrappers.TransformReward(gymnasium.make(name, max_episode_steps=2), lambda reward: reward)

    makers = [partial(make, "CartPole-v1"), partial(make, "CartPole-v0")]
    for envs in (AsyncVectorEnv(makers), DummyVecEnv(makers), envkit.vec.DummyVecEnv(makers)):
        assert envkit.evaluate(constant(envs), envs, 3).env_ids == ("CartPole-v1", "CartPole-v0", "CartPole-v1")
        envs.close()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", [{}, {"monitor": False}, {"monitor": False, "normalize": True}])
def test_tensors_change_no_score_and_no_trajectory(mode, options):
    def run(wrap, tensor):
        with wrap(warmed_up(build(mode, Recall, seed=0, **options))) as envs:
            result = envkit.evaluate(lambda obs: tensor([[0.123], [0.456]]), envs, 3, seed=0)
            last = envkit.collect(lambda obs: obs[:, :1], envs, 3, seed=0)[2]
        return result.returns, last.observations, last.actions, np.float32(last.rewards), last.raw_return

    np.testing.assert_equal(run(VecToTorch, torch.tensor), run(lambda envs: envs, np.float32))
