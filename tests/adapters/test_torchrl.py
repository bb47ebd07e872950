import pytest
import torch
from gymnasium.spaces import Dict
from gymnasium.wrappers import TransformObservation
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

import envkit
from envkit.vec import VecFrameStack
from tests.rollout.envs import Ladder, check_ladder


def collect(envs, frames):
    env = GymWrapper(envs, categorical_action_encoding=True)
    collector = Collector(env, None, frames_per_batch=frames // 2, total_frames=frames)
    data = torch.cat([batch.clone() for batch in collector], dim=1)
    collector.shutdown()
    return data


@pytest.mark.parametrize("options", [{}, {"backend": "subproc"}, {"backend": "dummy", "autoreset": "disabled"}])
def test_its_collector_stores_real_transitions(options):
    data = collect(envkit.make_vec(Ladder, 2, env_kwargs=lambda i: {"length": 2 + i}, **options), 40)
    for i, steps in enumerate(data):
        after = (steps["next", key].numpy() for key in ("reward", "observation", "terminated", "truncated"))
        check_ladder(steps["observation"].numpy(), *after, length=2 + i)


def test_under_vector_wrappers():
    inner = envkit.make_vec(Ladder, 2, normalize=True, backend="dummy")
    data = collect(VecFrameStack(inner, 2), 40)
    assert data["next", "done"].sum() >= 8
    assert torch.equal(data["next", "observation"][:, :, 0], data["observation"][:, :, 1])


def test_atari():
    data = collect(envkit.make_vec("Breakout", 2, seed=0, backend="dummy"), 160)
    assert data["next", "done"].any()
    assert torch.equal(data["next", "observation"][:, :, :3], data["observation"][:, :, 1:])


def test_a_lone_atari_game_goes_on_in_disabled_mode():
    envs = envkit.make_vec("Breakout", seed=0, autoreset="disabled", backend="dummy")
    env = GymWrapper(envs, categorical_action_encoding=True)
    data = env.rollout(80, lambda observation: torch.zeros(1, dtype=int), break_when_any_done=False)
    assert envs.apply(lambda env: env.unwrapped.ale.lives())[0] == 5 - data["next", "done"].sum() < 5
    env.close()


def test_dict_observations_in_disabled_mode():
    def in_a_dict(env):
        return TransformObservation(env, lambda obs: {"count": obs}, Dict(count=env.observation_space))

    data = collect(envkit.make_vec(Ladder, 2, wrappers=[in_a_dict], autoreset="disabled", backend="dummy"), 20)
    after = (data["next", key].numpy() for key in ("reward", "count", "terminated", "truncated"))
    check_ladder(data["count"].numpy(), *after)


def test_it_refuses_next_step_mode():
    envs = envkit.make_vec(Ladder, 2, autoreset="next_step", backend="dummy")
    with envs, pytest.raises(RuntimeError, match="autoreset_mode"):
        GymWrapper(envs)
