"""Each adapter against its trainer's own vector env, over generated spaces, with actions in the trainer's form."""

import sys
from contextlib import closing
from copy import deepcopy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import example, given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv as SB3DummyVecEnv

from envkit.adapters import to_cleanrl, to_dm_env, to_sb3, to_tianshou
from envkit.infos import info_row
from envkit.testing.strategies import boxes, nested
from envkit.vec import DummyVecEnv, SubprocVecEnv
from tests.rollout.envs import MODES

ARRAYS = boxes(max_axes=2) | st.sampled_from(
    [spaces.Discrete(5), spaces.Discrete(4, start=-2), spaces.MultiDiscrete([3, 4]), spaces.MultiBinary(2)]
)
RAGGED = st.sampled_from(
    [
        spaces.Text(4),
        spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
        spaces.OneOf([spaces.Discrete(3), spaces.Box(0, 1, (2,))]),
    ]
)
ONE_LEVEL = st.lists(ARRAYS, min_size=1, max_size=2).flatmap(
    lambda some: st.sampled_from([some[0], spaces.Tuple(some), spaces.Dict(list(zip("ba", some, strict=False)))])
)
ACTIONS = nested(ARRAYS | RAGGED)
SIZES, AUTORESET = st.integers(1, 3), st.sampled_from(MODES)
PAIR = spaces.Tuple([spaces.Discrete(5)] * 2)  # With two envs, a batch of these has the same shape when transposed.
STEPS = 9


class Echo(gymnasium.Env):
    """Keeps its actions. Its observations, endings and infos are random, and some info keys look like masks."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = deepcopy(observation_space), deepcopy(action_space)
        self.actions = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {"level": int(self.np_random.integers(9)), "_fresh": True}

    def step(self, action):
        self.actions.append(deepcopy(action))
        draw = self.np_random.random(4).tolist()
        info = {"level": 0, "_hidden": draw[0], "__level": 2, "deep": {"_mask": np.array(draw), "word": "a"}}
        return self._observe(), draw[0], draw[1] < 0.2, draw[2] < 0.2, info if draw[3] < 0.7 else {}

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def plain(value):
    """Nested lists and dicts of Python's values, to compare whatever containers the libraries chose."""
    if hasattr(value, "keys"):
        return {key: plain(value[key]) for key in value.keys()}  # noqa: SIM118
    if isinstance(value, (np.ndarray, np.generic)):
        return plain(value.tolist())
    return [plain(part) for part in value] if isinstance(value, (list, tuple)) else value


def dtypes(value):
    if isinstance(value, np.ndarray):
        return value.dtype
    return {key: dtypes(part) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))}


def sampler(space):
    space = deepcopy(space)
    space.seed(0)
    return space.sample


def sb3_history(env, pack=list):
    sample = sampler(env.action_space)
    with closing(env):
        env.seed(5)
        seen = [env.reset(), list(env.reset_infos)]
        for _ in range(STEPS):
            step = env.step(pack([sample() for _ in range(env.num_envs)]))
            seen += [step, list(env.reset_infos)]
        return plain(seen), dtypes(step[:3]), plain(env.get_attr("actions"))


@given(ONE_LEVEL, ACTIONS, SIZES, AUTORESET, st.booleans(), st.sampled_from([list, tuple]))
@example(PAIR, PAIR, 2, "same_step", True, np.array)
@example(PAIR, PAIR, 2, "same_step", True, tuple)
@example(PAIR, spaces.Dict(a=PAIR), 2, "next_step", False, np.array)
def test_sb3(observation_space, action_space, n, mode, copy, pack):
    fns = [partial(Echo, observation_space, action_space)] * n
    ours = to_sb3(DummyVecEnv(fns, autoreset=mode, copy=copy))
    assert sb3_history(ours, pack) == sb3_history(SB3DummyVecEnv(fns), pack)


def test_sb3_with_workers():
    fns = [partial(Echo, spaces.Dict(x=spaces.Box(0, 1, (2,))), spaces.Dict(a=PAIR, b=spaces.Text(3)))] * 3
    assert sb3_history(to_sb3(SubprocVecEnv(fns, 2))) == sb3_history(SB3DummyVecEnv(fns))


@given(nested(ARRAYS | RAGGED), ACTIONS, SIZES, AUTORESET)
@example(PAIR, PAIR, 2, "disabled")
def test_cleanrl(observation_space, action_space, n, mode):
    fns = [partial(Echo, observation_space, action_space)] * n
    ours = to_cleanrl(DummyVecEnv(fns, autoreset=mode, copy=False))
    theirs = SyncVectorEnv(fns, autoreset_mode=AutoresetMode.SAME_STEP)
    sample = sampler(theirs.action_space)
    assert plain(ours.reset(seed=5)) == plain(theirs.reset(seed=5))
    for _ in range(STEPS):
        actions = sample()
        (*values, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        assert plain(values) == plain(expected)
        for i in range(n):
            info, their_info = info_row(infos, i), info_row(their_infos, i)
            assert plain(info.pop("final_observation", None)) == plain(their_info.get("final_obs"))
            assert plain(info) == plain(their_info)
    assert plain(ours.get_attr("actions")) == plain(theirs.get_attr("actions"))
    ours.close()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Tianshou 2 needs Python 3.11.")
@given(ARRAYS | nested(ARRAYS | RAGGED).map(lambda part: spaces.Dict(x=part)), ACTIONS, SIZES, AUTORESET, st.randoms())
@example(spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True), PAIR, 3, "same_step", None)
@example(spaces.Text(5), spaces.Dict(a=PAIR, b=spaces.Dict(c=spaces.Box(0, 1, (2,)))), 2, "disabled", None)
def test_tianshou(observation_space, action_space, n, mode, random):
    from tianshou.data import Batch
    from tianshou.env import DummyVectorEnv

    fns = [partial(Echo, observation_space, action_space)] * n
    moves = [random.sample(range(n), random.randint(1, n)) if random else list(range(n)) for _ in range(STEPS)]

    def pack(actions):
        if isinstance(action_space, spaces.Dict) and random is None:  # As a policy gives them.
            return Batch(actions)
        return (
            np.array(actions)
            if action_space.shape is not None or action_space == PAIR
            else np.fromiter(actions, object)
        )

    def history(env):
        sample = sampler(action_space)
        with closing(env):
            seen = [env.reset(i, seed=5 + i if isinstance(env, DummyVectorEnv) else 5) for i in range(n)]
            for ids in moves:
                seen.append(step := env.step(pack([sample() for _ in ids]), ids))
                if ended := [i for i, over in zip(ids, step[2] | step[3], strict=True) if over]:
                    seen.append(env.reset(ended))
            return plain(seen), plain(env.get_env_attr("actions"))

    assert history(to_tianshou(DummyVecEnv(fns, autoreset=mode))) == history(DummyVectorEnv(fns))


@given(nested(ARRAYS), nested(ARRAYS | st.just(spaces.Text(3))))
def test_dm_env(observation_space, action_space):
    ours, theirs = to_dm_env(Echo(observation_space, action_space), seed=5), Echo(observation_space, action_space)
    sample = sampler(action_space)
    assert plain(ours.reset().observation) == plain(theirs.reset(seed=5)[0])
    for _ in range(STEPS):
        action = sample()
        step, (observation, reward, terminated, truncated, info) = ours.step(action), theirs.step(action)
        expected = [observation, reward, not terminated, terminated or truncated, info]
        assert plain([step.observation, step.reward, step.discount, step.last(), ours.get_info()]) == plain(expected)
        if step.last():
            assert plain(ours.step(action).observation) == plain(theirs.reset()[0])
    assert plain(ours.env.actions) == plain(theirs.actions)
