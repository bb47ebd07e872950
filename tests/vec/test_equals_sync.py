"""Every back end, worker count and autoreset mode gives what Gymnasium's SyncVectorEnv gives."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as their_wrappers
from hypothesis import given, settings
from hypothesis import strategies as st

from envkit.infos import info_row
from envkit.vec import DummyVecEnv, SubprocVecEnv
from tests.vec.conftest import with_threads
from tests.vec.envs import Echo, Keeps, Walk
from tests.vec.same import assert_same


def play_both(ours, theirs, steps, convert=lambda actions: actions):
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    assert_same(ours.reset(seed=3), theirs.reset(seed=3))
    theirs.action_space.seed(0)
    endings = 0
    for _ in range(steps):
        actions = convert(theirs.action_space.sample())
        result = ours.step(actions)
        assert_same(result, theirs.step(actions))
        ended = result[2] | result[3]
        endings += ended.sum()
        if ended.any() and theirs.metadata["autoreset_mode"] is AutoresetMode.DISABLED:
            assert_same(ours.reset(options={"reset_mask": ended}), theirs.reset(options={"reset_mask": ended}))
    assert endings


@pytest.mark.parametrize("mode", AutoresetMode)
@with_threads
def test_modes(vec, backend, mode):
    ours, theirs = vec([Walk] * 5, backend, autoreset=mode), SyncVectorEnv([Walk] * 5, autoreset_mode=mode)
    play_both(ours, theirs, 60)
    seeds, mask = [9, None, 4, 4, None], np.array([True, True, False, True, False])
    options = {"reset_mask": mask, "shift": 100}
    assert_same(ours.reset(seed=seeds, options=options), theirs.reset(seed=seeds, options=dict(options)))
    assert list(options) == ["reset_mask", "shift"]
    assert_same(ours.step([1] * 5), theirs.step([1] * 5))
    assert_same(ours.render(), theirs.render())
    assert ours.np_random_seed == theirs.np_random_seed
    assert ours.autoreset_mode is ours.metadata["autoreset_mode"] is mode


class Twins:
    """A SyncVectorEnv for each env, so that each can move alone."""

    def __init__(self, n, mode, seed):
        self.envs = [SyncVectorEnv([Walk], autoreset_mode=mode) for _ in range(n)]
        self.latest = [None] * n
        for index in range(n):
            self.reset(index, seed + index)

    def reset(self, index, seed=None):
        observations, infos = self.envs[index].reset(seed=seed)
        self.latest[index] = observations, np.zeros(1), np.zeros(1, bool), np.zeros(1, bool), infos

    def step(self, index, action):
        self.latest[index] = self.envs[index].step(np.array([action]))

    def check(self, result, at, index):
        """Row `at` of `result` is the latest of env `index`. Returns whether that ended an episode."""
        *arrays, infos = self.latest[index]
        assert_same([array[at] for array in result[:4]], [array[0] for array in arrays])
        ours = {key: value for key, value in info_row(result[4], at).items() if key != "env_id"}
        assert_same(ours, info_row(infos, 0))
        return arrays[2][0] or arrays[3][0]


def play_masks(envs, twins, chance):
    for _ in range(25):
        actions, mask = chance.integers(3, size=6), chance.random(6) < chance.choice([0.3, 0.8, 1.0])
        for index in np.flatnonzero(mask):
            twins.step(index, actions[index])
        result = envs.step(actions) if mask.all() else envs.step_masked(actions, mask)
        ended = np.array([bool(mask[index] and twins.check(result, index, index)) for index in range(6)])
        assert_same(result[0], np.concatenate([latest[0] for latest in twins.latest]))
        assert not any(array[~mask].any() for array in result[1:4])
        assert envs.get_attr("t") == tuple(twin.get_attr("t")[0] for twin in twins.envs)
        if ended.any() and envs.autoreset_mode is AutoresetMode.DISABLED:
            envs.reset(options={"reset_mask": ended})
            for index in np.flatnonzero(ended):
                twins.reset(index)


def play_pool(pool, twins, chance):
    for _ in range(50):
        result = pool.recv(timeout=None if pool.ordered else chance.choice([None, 0.0, 1e-4]))
        ids = result[4]["env_id"]
        ended = np.array([twins.check(result, at, index) for at, index in enumerate(ids)], bool)
        if ended.any() and pool.autoreset_mode is AutoresetMode.DISABLED:
            pool.async_reset(options={"reset_mask": np.isin(np.arange(6), ids[ended])})
            for index in ids[ended]:
                twins.reset(index)
            ids = ids[~ended]
        for part in np.array_split(chance.permutation(ids), chance.integers(1, 3)):
            actions = chance.integers(3, size=len(part)).astype(chance.choice([np.int64, np.int32]))
            pool.send(actions, part)
            for index, action in zip(part, actions, strict=True):
                twins.step(index, action)


def agrees_with_sync(vec, backend, way, mode):
    options = {} if way == "masks" else {"batch_size": 2, "ordered": way == "ordered pool"}
    ours = vec([Walk] * 6, backend, autoreset=mode, **options)

    @settings(max_examples=3)
    @given(st.integers(0, 999))
    def play(seed):
        (ours.reset if way == "masks" else ours.async_reset)(seed=seed)
        (play_masks if way == "masks" else play_pool)(ours, Twins(6, mode, seed), np.random.default_rng(seed))

    play()


@with_threads
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("way", ["masks", "pool", "ordered pool"])
def test_every_way_to_step(vec, backend, way, mode):
    agrees_with_sync(vec, backend, way, mode)


@pytest.mark.parametrize("way", ["masks", "pool", "ordered pool"])
def test_every_way_to_step_on_the_portable_path(vec, monkeypatch, way):
    monkeypatch.setenv("ENVKIT_PORTABLE", "1")
    agrees_with_sync(vec, "mixed", way, AutoresetMode.SAME_STEP)


@pytest.mark.parametrize("workers", [1, 3, 9])
def test_worker_counts(vec, workers):
    ours = vec([Walk] * 4, "subproc", workers, autoreset="next_step")
    assert ours.workers == min(workers, 4)
    play_both(ours, SyncVectorEnv([Walk] * 4), 30)


EVERY_SPACE = spaces.Dict(
    box=spaces.Box(-1, 1, (2, 3), np.float16),
    scalar=spaces.Box(-1, 1, (), np.float64),
    nested=spaces.Tuple(
        [spaces.Discrete(4, start=-2), spaces.Dict(bits=spaces.MultiBinary([2, 2]), text=spaces.Text(5))]
    ),
    multi=spaces.MultiDiscrete([3, 4], start=[1, -1]),
    flags=spaces.Box(0, 1, (3,), np.bool_),
    pixels=spaces.Box(0, 255, (2, 2), np.uint8),
    sequence=spaces.Sequence(spaces.Box(0, 1, (2,))),
    stacked=spaces.Sequence(spaces.Discrete(3), stack=True),
    graph=spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    either=spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
)


def play_echo(make, space):
    fns = [lambda: Echo(copy.deepcopy(space))] * 3
    play_both(make(fns), SyncVectorEnv(fns, autoreset_mode=AutoresetMode.SAME_STEP), 7)


@with_threads
def test_every_space_nested(vec, backend):
    play_echo(partial(vec, backend=backend), EVERY_SPACE)


@pytest.mark.parametrize("name", EVERY_SPACE)
def test_every_space_alone(name):
    play_echo(DummyVecEnv, EVERY_SPACE[name])


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32, ">i8"])
@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.MultiDiscrete([[2, 5], [3, 3]]), spaces.MultiBinary(3)])
def test_discrete_actions_of_another_dtype_give_the_same_step(space, dtype):
    with DummyVecEnv([partial(Echo, space)] * 2) as ours, DummyVecEnv([partial(Echo, space)] * 2) as plain:
        ours.reset(seed=0), plain.reset(seed=0), plain.action_space.seed(0)
        for _ in range(10):
            actions = plain.action_space.sample()
            assert_same(ours.step(actions.astype(dtype)), plain.step(actions))


def test_continuous_actions_keep_their_precision(vec, backend):
    fns = [partial(gymnasium.make, "Pendulum-v1", max_episode_steps=9)] * 3
    ours, theirs = vec(fns, backend, autoreset="next_step"), SyncVectorEnv(fns)
    for dtype in (np.float64, np.float32, np.float16):
        play_both(ours, theirs, 12, lambda actions, dtype=dtype: (actions.astype(np.float64) / 3).astype(dtype))


def test_gymnasiums_vector_wrappers_work_on_top(vec, backend):
    def wrap(envs):
        return their_wrappers.ClipReward(
            their_wrappers.NormalizeReward(their_wrappers.NormalizeObservation(envs)), -1, 1
        )

    fns = [partial(gymnasium.make, "CartPole-v1")] * 3
    ours = wrap(vec(fns, backend, autoreset="next_step"))
    play_both(ours, wrap(SyncVectorEnv(fns)), 40)
    if gymnasium.__version__.startswith("1.1."):
        return  # There, these two wrappers fail on top of each other.
    listed = their_wrappers.DictInfoToList(their_wrappers.RecordEpisodeStatistics(ours))
    listed.reset(seed=0)
    lengths = [info["episode"]["l"] for _ in range(12) for info in listed.step([0] * 3)[4] if "episode" in info]
    assert len(lengths) == 3 and all(8 <= length <= 11 for length in lengths)


def test_the_named_classes_and_their_own_metadata(monkeypatch):
    monkeypatch.setattr(gymnasium.vector.VectorEnv, "metadata", {})  # ALE's vector env writes to the shared one.
    monkeypatch.setattr(Walk, "metadata", {"render_modes": []})
    theirs = type("Walk", (Walk,), {"metadata": {}})  # Gymnasium 1.1's vector envs write to their env's.
    with SubprocVecEnv([Walk] * 2, workers=1, autoreset_mode="NextStep") as first, DummyVecEnv([Walk]) as second:
        assert first.metadata["autoreset_mode"] is AutoresetMode.NEXT_STEP
        assert second.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP
        assert isinstance(first, gymnasium.vector.VectorEnv)
        play_both(first, SyncVectorEnv([theirs] * 2), 10)
    assert first.closed and second.closed
    assert "autoreset_mode" not in gymnasium.vector.VectorEnv.metadata | Walk.metadata


@with_threads
def test_an_env_gets_the_very_action_that_sync_gives_it(vec, backend):
    parts = [("z", spaces.MultiBinary(200)), ("a", spaces.MultiDiscrete([9, 9], np.int8)), ("m", spaces.Text(3))]
    fns = [partial(Keeps, spaces.Dict(parts))] * 2
    ours, theirs = vec(fns, backend), SyncVectorEnv(fns)
    ours.reset(), theirs.reset()
    for bits, whole in ((np.int64, np.int64), (np.float32, np.uint8), (bool, np.int8)):
        actions = {"m": ("I\u2019d say 3", ""), "z": np.ones((2, 200), bits), "a": np.full((2, 2), 8, whole)}
        ours.step(actions), theirs.step(actions)
        for mine, other in zip(ours.get_attr("action"), theirs.get_attr("action"), strict=True):
            assert_same(list(mine.items()), list(other.items()))


def test_bfloat16_actions_become_float32():
    torch = pytest.importorskip("torch")
    with DummyVecEnv([partial(Keeps, spaces.Box(-1, 1, (1,)))]) as envs:
        envs.reset()
        envs.step(torch.tensor([[0.375]], dtype=torch.bfloat16))
        assert_same(envs.get_attr("action"), (np.float32([0.375]),))
