from contextlib import closing
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, RewardSum, SerialEnv, StepCounter, TransformedEnv
from torchrl.envs.utils import check_env_specs

import envkit
from envkit.adapters import to_torchrl
from envkit.vec import DummyVecEnv, VecFrameStack
from tests.adapters.test_equal_to_trainers import Echo, plain
from tests.rollout.envs import MODES, Ladder, check_ladder

BOX, THREE = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)
SPACES = {
    "arrays": (spaces.Box(0, 9, (2, 2), np.float64), BOX),
    "discrete": (THREE, THREE),
    "scalar": (spaces.Box(0, 1, ()), spaces.MultiDiscrete([3, 4])),
    "pixels": (spaces.Box(0, 255, (4, 4, 3), np.uint8), spaces.MultiBinary(2)),
    "dicts": (spaces.Dict(state=BOX, deep=spaces.Dict(n=THREE)), spaces.Dict(move=THREE, push=BOX)),
    "tuple": (spaces.Tuple([BOX, BOX]), THREE),
}


def collect(envs, frames):
    collector = Collector(to_torchrl(envs), None, frames_per_batch=frames // 2, total_frames=frames)
    data = torch.cat([batch.clone() for batch in collector], dim=1)
    collector.shutdown()
    assert envs.closed
    return data


def both(fn, mode="same_step", n=3):
    theirs = SerialEnv(n, lambda: GymWrapper(fn(), categorical_action_encoding=True))
    return to_torchrl(DummyVecEnv([fn] * n, autoreset=mode, copy=False)), theirs


def history(env, spec, **options):
    """A rollout with seeded random actions from `spec`."""
    with closing(env):
        following = env.set_seed(5)
        torch.manual_seed(0)
        data = env.rollout(8, lambda tensordict: tensordict.update(spec.rand()), **options)
    return following, {key: (value.dtype, value.tolist()) for key, value in data.items(True, True)}


@pytest.mark.parametrize(
    ("name", "mode"), [*((name, "same_step") for name in SPACES), ("dicts", "next_step"), ("dicts", "disabled")]
)
def test_it_equals_serial_env(name, mode):
    ours, theirs = both(partial(Echo, *SPACES[name]), mode)
    spec = ours.full_action_spec
    found = history(ours, spec, break_when_any_done=False)
    assert found == history(theirs, spec, break_when_any_done=False) and np.any(found[1]["next", "done"][1])


@pytest.mark.parametrize("mode", MODES)
def test_so_do_envs_that_are_held_still_and_transforms(mode):
    ours, theirs = (TransformedEnv(env, RewardSum()) for env in both(partial(Echo, BOX, THREE), mode))
    spec, options = ours.full_action_spec, {"break_when_any_done": False, "break_when_all_done": True}
    assert history(ours, spec, **options) == history(theirs, spec, **options)


def test_a_transform_may_cut_episodes_short():
    ours, theirs = (TransformedEnv(env, StepCounter(2)) for env in both(partial(Echo, BOX, THREE)))
    spec = ours.full_action_spec
    assert history(ours, spec, break_when_any_done=False) == history(theirs, spec, break_when_any_done=False)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Tuple([spaces.Discrete(32), spaces.Discrete(11)]),
        spaces.Tuple([BOX, spaces.Discrete(4, start=-2)]),
        spaces.Dict(reward=BOX, action=spaces.MultiDiscrete([[2, 3], [4, 5]])),
        spaces.Dict(words=spaces.Text(5), x=BOX),
    ],
    ids=["like parts", "unlike parts", "taken keys", "text"],
)
def test_spaces_that_gym_wrapper_has_no_form_for(space):
    envs = DummyVecEnv([partial(Echo, space, space)] * 2)
    with closing(to_torchrl(envs)) as env:
        env.set_seed(0, static_seed=True)
        data = env.rollout(8, break_when_any_done=False)
        actions = envs.get_attr("actions")[0]
    twin = Echo(space, space)
    twin.reset(seed=0), twin.reset()
    for t, action in enumerate(actions):
        observation, _, terminated, truncated, _ = twin.step(action)
        stored = data[0, t]["next"].exclude("reward", "done", "terminated", "truncated")
        stored = stored.to_dict().get("observation", stored.to_dict())
        if isinstance(stored, dict):
            stored = [stored[str(key)] for key in (space.keys() if isinstance(space, spaces.Dict) else range(2))]
        expected = observation.values() if isinstance(observation, dict) else observation
        assert [np.asarray(part).tolist() for part in stored] == plain(list(expected)) and action in space
        if terminated or truncated:
            twin.reset()
    assert data["next", "done"].any()


@pytest.mark.parametrize("name", SPACES)
def test_its_specs_describe_its_values(name):
    check_env_specs(to_torchrl(DummyVecEnv([partial(Echo, *SPACES[name])] * 2)), break_when_any_done=False)


def test_its_collector_stores_real_transitions(backend):
    data = collect(envkit.make_vec(Ladder, 2, env_kwargs=lambda i: {"length": 2 + i}, backend=backend), 40)
    for i, steps in enumerate(data):
        after = (steps["next", key].numpy() for key in ("reward", "observation", "terminated", "truncated"))
        check_ladder(steps["observation"].numpy(), *after, length=2 + i)


def test_under_vector_wrappers_and_over_gymnasiums_envs():
    data = collect(VecFrameStack(SyncVectorEnv([Ladder] * 2), 2), 40)
    assert data["next", "done"].sum() >= 8
    assert torch.equal(data["next", "observation"][:, :, 0], data["observation"][:, :, 1])


@pytest.mark.parametrize("mode", MODES)
def test_a_lone_atari_game_goes_on_after_each_lost_life(mode):
    pytest.importorskip("ale_py")
    with envkit.make_vec("Breakout", seed=0, autoreset=mode, backend="dummy") as envs:
        env, still = to_torchrl(envs), torch.zeros(1, dtype=torch.int64)
        data = env.rollout(80, lambda tensordict: tensordict.set("action", still), break_when_any_done=False)
        assert envs.apply(lambda env: env.unwrapped.ale.lives())[0] == 5 - data["next", "done"].sum() < 5


def test_an_env_that_has_ended_must_be_reset():
    env = to_torchrl(DummyVecEnv([partial(Ladder, 1)]))
    env.rand_step(env.reset())
    with pytest.raises(RuntimeError, match=r"envs \[0\] have ended"):
        env.rand_step()


def test_gym_wrapper_takes_the_envs_too():
    with DummyVecEnv([Ladder, partial(Ladder, 99)]) as envs:
        data = GymWrapper(envs, categorical_action_encoding=True).rollout(9, break_when_any_done=False)[0]
    after = (data["next", key].numpy() for key in ("reward", "observation", "terminated", "truncated"))
    check_ladder(data["observation"].numpy(), *after)
