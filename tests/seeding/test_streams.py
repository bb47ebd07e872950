"""The swap itself: its two routes, threads, copies, and which envs are spared it."""

import copy
import itertools
import os
import pickle
import random
import runpy
import secrets
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.introspection.layers import layers
from envkit.seeding import Streams, generators, streams
from envkit.testing.envs import Count
from envkit.wrappers.isolate_rng import IsolateRNG
from tests.seeding.envs import SOURCES, Mixed


def is_isolated(env):
    return any(isinstance(layer, IsolateRNG) for layer in layers(env))


def mixed(seed=0, sources=("numpy", "python", "entropy"), **options):
    env = envkit.make_env(Mixed, seed, env_kwargs={"sources": sources}, **options)
    env.reset()
    return env


def rewards(env, steps=5):
    return [env.step(0)[1] for _ in range(steps)]


@pytest.mark.skipif(sys.implementation.name != "cpython" or sys.byteorder != "little", reason="The layout is unknown.")
def test_the_layouts_are_recognised():
    assert None not in (generators._twister_offset(), generators._legacy_offset())


def test_the_public_route_gives_what_the_memory_gives(monkeypatch):
    torch = pytest.importorskip("torch")

    def play():
        np.random.seed(0), random.seed(0), torch.manual_seed(0)
        env = mixed(sources=[name for name in SOURCES if name != "argument"])
        first = [(env.step(0)[1], np.random.randn(), random.gauss(0, 1), torch.randn(1).item()) for _ in range(5)]
        return first, envkit.snapshot(env), env

    first, state, env = play()
    later = rewards(env)
    if sys.platform == "linux":
        assert generators._torch_offset() is not None
    for name in ("_twister_offset", "_legacy_offset", "_torch_offset"):
        monkeypatch.setattr(generators, name, lambda: None)
    for name in ("_python", "_python_head"):
        monkeypatch.setattr(streams, name, generators.twister_cell(generators.PYTHON))
    monkeypatch.setattr(streams, "_numpy", generators.legacy_cell(generators.NUMPY))
    monkeypatch.setattr(streams, "_torch", generators.cell(torch.default_generator))
    again, _, env = play()
    envkit.restore(env, state)
    assert again == first and rewards(env) == later


def test_either_side_may_replace_numpys_bit_generator():
    def replace():
        np.random.set_bit_generator(np.random.PCG64(1))

    own, before = Streams(0), np.random.get_bit_generator()
    try:
        np.random.set_bit_generator(np.random.SFC64(2))
        own.call(replace)
        other = Streams(1)
        other.set_state(own.get_state())
        assert (
            own.call(np.random.rand) == other.call(np.random.rand) == np.random.RandomState(np.random.PCG64(1)).rand()
        )
        assert np.random.rand() == np.random.RandomState(np.random.SFC64(2)).rand()
    finally:
        np.random.set_bit_generator(before)


def test_seeding_without_drawing_is_noticed_on_both_sides():
    own = Streams(0)
    for seed in range(3):
        random.seed(seed), own.call(random.seed, seed + 9)
        assert (random.random(), own.call(random.random)) == (
            random.Random(seed).random(),
            random.Random(seed + 9).random(),
        )


def test_a_seeded_env_has_the_numbers_that_release_0_2_gave_it():
    env = envkit.make_env(Count, 0)
    env.reset()
    (own,) = (layer.streams for layer in layers(env) if isinstance(layer, IsolateRNG))
    assert own.call(lambda: (np.random.randint(10**6), random.randrange(10**6))) == (528146, 620493)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_as_its_original_and_apart_from_it(duplicate):
    env = mixed()
    rewards(env, 1)
    twin = duplicate(env)
    assert rewards(twin) == rewards(env)


def test_an_unseeded_env_replays_from_a_snapshot():
    env = mixed(None, ["numpy", "python", "legacy", "entropy"])
    state, expected = envkit.snapshot(env), rewards(env)
    np.random.rand(), random.random(), SOURCES["legacy"](None)
    envkit.restore(env, state)
    assert rewards(env) == expected


def test_envs_that_never_draw_do_not_take_turns():
    class Meeting(Count):
        def step(self, action):
            barrier.wait(10)
            return super().step(action)

    def play(seed):
        env = envkit.make_env(Meeting, seed)
        return env.reset(), rewards(env, 3)

    barrier = threading.Barrier(3)
    with ThreadPoolExecutor(3) as threads:
        assert len(list(threads.map(play, range(3)))) == 3


def test_an_env_that_draws_does_not_wait_for_ever(monkeypatch):
    monkeypatch.setattr(streams, "_LONGEST_TURN", 0.01)
    env = mixed()
    with ThreadPoolExecutor(1) as threads, pytest.warns(RuntimeWarning, match="isolate_rng=False"):
        Streams(0).call(lambda: threads.submit(env.step, 0).result())


@pytest.mark.parametrize("id", ["CartPole-v1", "FrozenLake-v1", "Hopper-v5", "Breakout"])
def test_stock_envs_pay_nothing(id):
    assert not is_isolated(envkit.make_env(id, 0, wrappers=["StickyActions", "FrameStack"]))


def test_a_stock_env_with_code_of_the_users_is_isolated(monkeypatch):
    noisy = {"TransformReward": {"func": np.random.normal}}
    assert is_isolated(envkit.make_env("CartPole-v1", 0, wrappers=[noisy]))
    kind = type(gymnasium.make("Pendulum-v1").unwrapped)
    monkeypatch.setattr(kind, "_get_obs", lambda self: np.random.rand(3).astype(np.float32))
    assert (
        envkit.make_env("Pendulum-v1", 0).reset()[0].tolist() == envkit.make_env("Pendulum-v1", 0).reset()[0].tolist()
    )


def test_a_seeded_reset_leaves_the_callers_random_actions_alone():
    env = mixed()
    assert len({(env.reset(seed=0), env.action_space.sample())[1] for _ in range(3)}) == 3


def test_a_spec_holds_neither_the_seed_nor_the_log(tmp_path):
    gymnasium.register("SpecCount-v0", "envkit.testing.envs:Count")
    try:
        text = envkit.make_env("SpecCount-v0", 0, log_dir=tmp_path).spec.to_json()
    finally:
        del gymnasium.registry["SpecCount-v0"]
    assert "seed" not in text.replace("first_seed", "") and tmp_path.name not in text
    assert is_isolated(gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(text)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="There is no fork here.")
def test_processes_that_an_env_forks_get_real_entropy():
    def draw_in_child():
        read, write = os.pipe()
        if (child := os.fork()) == 0:
            os.write(write, np.random.default_rng().bytes(8))
            os._exit(0)
        os.waitpid(child, 0), os.close(write)
        with open(read, "rb") as pipe:
            return pipe.read()

    assert Streams(0).call(draw_in_child) != Streams(0).call(draw_in_child)


def test_a_script_that_seeds_the_globals_repeats_through_a_snapshot(monkeypatch):
    def play():
        monkeypatch.setattr(streams, "_branches", itertools.count())  # As in a new process.
        np.random.seed(0), random.seed(0)
        envs = [mixed(None, ["numpy", "python"]) for _ in range(2)]
        before = random.getstate()
        assert all(map(envkit.snapshot, envs)) and random.getstate() == before
        return list(map(rewards, envs))

    first, second = play()
    assert [first, second] == play() and first != second


def test_only_the_envs_own_calls_get_seeded_entropy(tmp_path):
    (tmp_path / "library.py").write_text("import numpy as np\nNUMBER = np.random.default_rng().random()")

    def fresh():
        return np.random.default_rng().random()

    def draw():
        with ThreadPoolExecutor(1) as threads:
            elsewhere = threads.submit(fresh).result()
        return elsewhere, runpy.run_path(str(tmp_path / "library.py"))["NUMBER"], secrets.randbits(64)

    first, second = ((*own.call(draw), fresh(), own.call(fresh)) for own in (Streams(0), Streams(0)))
    assert [a == b for a, b in zip(first, second, strict=True)] == [False, False, False, False, True]
    assert first[-1] == Streams(0).call(fresh)


def test_a_stock_constructor_that_draws_repeats():
    maps = [envkit.make_env("FrozenLake-v1", seed, env_kwargs={"map_name": None}).unwrapped.desc for seed in (0, 0, 1)]
    assert maps[0].tolist() == maps[1].tolist() != maps[2].tolist()


def test_another_thread_never_gets_a_number_twice_between_envs():
    def draw_elsewhere():
        return threads.submit(random.random).result()

    def between_steps():
        return [(own.call(int), draw_elsewhere())[1] for _ in range(3)]

    own = Streams(0)
    with ThreadPoolExecutor(1) as threads:
        assert len({draw_elsewhere(), *streams.call_in_batch(between_steps)}) == 4
