"""A seed fixes the run, whatever the env draws from and wherever it runs."""

import multiprocessing
import pickle
import random
import subprocess
import sys
import textwrap
from collections import deque
from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest

import envkit
from envkit.vec import DummyVecEnv, SubprocVecEnv, VecEnv
from tests.seeding.envs import SOURCES, Mixed, run

CHEAP = [name for name in SOURCES if name != "torch"]  # Each worker would import it.
START_METHODS = [None, "spawn", *({"fork"} & set(multiprocessing.get_all_start_methods()))]


def make(sources, n=3, seed=0, **options):
    options.setdefault("backend", "dummy")
    return envkit.make_vec(Mixed, n, seed, env_kwargs={"sources": sources, "rng": np.random.default_rng(1)}, **options)


def played(envs, seed=None, steps=7):
    with closing(envs):
        envs.reset(seed=seed)
        return run(envs, steps)


def all_differ(results):
    return all(len(set(rewards)) == len(rewards) for _, rewards in results)


@pytest.mark.parametrize("case", range(6))
def test_one_run_on_any_back_end_and_through_any_snapshot(case):
    choose = random.Random(case)
    sources = choose.sample(CHEAP, choose.randint(2, 6)) + ["torch"] * (case == 0)
    n, seed, before = choose.randint(2, 5), choose.randrange(2**32), choose.randint(0, 6)
    elsewhere = {
        "backend": ("subproc", "mixed")[case % 2],
        "workers": choose.randint(2, n),
        "start_method": START_METHODS[case % len(START_METHODS)],
    }
    expected = played(make(sources, n, seed), steps=before + 7)
    with make(sources, n, seed, **elsewhere) as there, make(sources, n, None) as here:
        there.reset()
        assert run(there, before) == expected[:before]
        state = pickle.dumps(envkit.snapshot(there))
        assert run(there) == expected[before:]
        for envs in (here, there):
            envkit.restore(envs, pickle.loads(state))
            assert run(envs) == expected[before:]
        here.reset(seed=1), there.reset(seed=1)
        assert run(here) == run(there)


@pytest.mark.parametrize("source", [name for name in SOURCES if name != "reseeding"])
def test_each_source_repeats_and_differs_between_envs_and_seeds(source):
    first = played(make([source]))
    assert first == played(make([source])) != played(make([source], seed=1))
    assert all_differ(first)
    if source != "argument":  # make_env uses the very object that it is given.
        env = envkit.make_env(Mixed, 0, 2, env_kwargs={"sources": [source]})
        env.reset()
        assert env.step(0)[1] == first[0][1][2]


@pytest.mark.parametrize(
    "build", [partial(make, seed=None), partial(make, seed=5), lambda sources, n: plain(sources, n)]
)
def test_a_seeded_reset_fixes_an_episode_on_any_env_after_any_past(build):
    with build(list(SOURCES), 2) as fresh, build(list(SOURCES), 3) as used:
        used.reset(), run(used, 5)
        fresh.reset(seed=[7, 8]), used.reset(seed=[8, 9, 7])
        assert [rewards for _, rewards in run(fresh)] == [[rewards[2], rewards[0]] for _, rewards in run(used)]


def plain(sources, n, kind=DummyVecEnv, **options):
    rng = np.random.default_rng(1)
    return kind([lambda: Mixed(sources, rng)] * n, **options)


def test_the_vector_classes_isolate_from_a_reset_with_a_seed(backend):
    expected = played(plain(CHEAP, 4), seed=0)
    assert played(plain(CHEAP, 4, VecEnv, backend=backend, workers=2), seed=0) == expected
    assert all_differ(expected)


def test_the_users_env_is_what_a_vector_env_shows():
    with plain(["numpy"], 2, seed=0) as envs:
        assert envs.apply(type) == (Mixed, Mixed) and type(envs.envs[0]) is Mixed


def test_rendering_changes_no_result():
    with make(CHEAP, render_mode="ansi") as envs:
        envs.reset()
        envs.render(), envs.call("render")
        assert run(envs) == played(make(CHEAP))


class SeedsNumpy(Mixed):
    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed), random.seed(seed)
        return super().reset(seed=seed)


def test_an_env_that_seeds_the_globals_gives_what_it_gives_in_a_process_of_its_own():
    build = partial(SeedsNumpy, ["numpy", "python"])
    alone = [played(gymnasium.vector.SyncVectorEnv([build]), seed, 2) for seed in range(3)]
    found = played(SubprocVecEnv([build] * 3, workers=2), seed=0, steps=2)
    assert [rewards for _, rewards in found] == [[each[step][1][0] for each in alone] for step in range(2)]


@pytest.mark.parametrize("isolate_rng", [None, False])
@pytest.mark.parametrize("source", ["argument", "module", "legacy", "twister", "class"])
def test_unseeded_envs_never_repeat_each_other(source, isolate_rng):
    assert all_differ(played(make([source], seed=None, isolate_rng=isolate_rng)))


@pytest.mark.parametrize("isolate_rng", [None, False])
def test_nor_do_unseeded_envs_in_workers(isolated, isolate_rng):
    options = {"backend": isolated, "workers": 2, "isolate_rng": isolate_rng}
    with plain(["argument"], 2, VecEnv, **options) as envs:
        for source in ("argument", "module", "legacy", "twister", "class", "numpy", "python"):
            envs.set_attr("sources", [[source]] * 2)
            envs.reset()
            assert all_differ(run(envs, 2)), source


@pytest.mark.parametrize(
    "build",
    [
        lambda rngs: envkit.make_vec(Mixed, 2, 0, env_kwargs=lambda rank: {"sources": ["argument"], "rng": rngs[rank]}),
        lambda rngs: DummyVecEnv([partial(Mixed, ["argument"], rng) for rng in rngs], seed=0),
        lambda rngs: DummyVecEnv([lambda i=i: Mixed(["argument"], rngs[i]) for i in range(2)], seed=0),
    ],
)
def test_a_generator_for_each_env_is_used_as_it_was_seeded(build):
    ((_, rewards),) = played(build([np.random.default_rng(rank) for rank in range(2)]), steps=1)
    assert rewards == [np.random.default_rng(rank).random(2)[1] for rank in range(2)]


def test_the_seed_of_a_shared_generator_counts_and_the_callers_is_untouched():
    def play(rng):
        return played(DummyVecEnv([lambda: Mixed(["argument"], rng)] * 2, seed=0))

    assert play(rng := np.random.default_rng(1)) == play(rng) != play(np.random.default_rng(2))
    assert rng.random() == np.random.default_rng(1).random()


def test_without_isolation_or_a_seed_envs_draw_from_the_callers_generators():
    for options in ({"seed": 0, "isolate_rng": False}, {"seed": None}):
        with make(["python"], 2, **options) as envs:
            random.seed(3)
            envs.reset()
            drawn = random.getstate()
        random.seed(3), SOURCES["python"](None), SOURCES["python"](None)
        assert drawn == random.getstate()


def test_a_scripts_generator_and_a_late_import_of_torch(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "main.py").write_text(
        textwrap.dedent("""
        import random, sys
        import gymnasium, numpy as np, envkit
        from envkit.testing.envs import Count

        RNG = np.random.default_rng(0)

        class Late(Count):
            def __init__(self):
                super().__init__()
                import torch
                self.bias = torch.rand(1).item() + RNG.random() + random.random() + np.random.rand()

            def step(self, action):
                observation, _, *rest = super().step(action)
                return observation, self.bias + RNG.random(), *rest

        def play(**options):
            with envkit.make_vec(Late, 3, seed=0, **options) as envs:
                envs.reset()
                return envs.step([0] * 3)[1].tolist()

        assert "torch" not in sys.modules
        first = play(backend="dummy")
        assert first == play(backend="dummy") == play(backend="subproc", workers=1) and len(set(first)) == 3
        """)
    )
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True)


def test_supersuits_sticky_actions_repeat_after_the_first_episode():
    supersuit, simple = pytest.importorskip("supersuit"), pytest.importorskip("mpe2.simple_v3")
    sticky = partial(supersuit.sticky_actions_v0, repeat_action_probability=0.5)

    def play():
        with envkit.make_vec(simple.parallel_env, 1, 0, wrappers=[sticky], max_episode_steps=6) as envs:
            envs.reset()
            return [envs.step([step % 5])[1].item() for step in range(24)]

    assert play() == play()


def test_threads_share_the_globals_but_no_copy_of_a_generator():
    assert all_differ(first := played(make(["argument"], backend="thread")))
    assert first == played(make(["argument"], backend="thread"))
    for build in (make, partial(plain, n=2, kind=VecEnv)):
        with pytest.raises(ValueError, match="backend='thread'"):
            build([], backend="thread", isolate_rng=True)


def test_a_pool_plays_the_run_of_a_vector_env():
    arguments = {"sources": CHEAP, "rng": np.random.default_rng(1)}
    with envkit.make_pool(Mixed, 6, 6, 0, ordered=True, workers=2, env_kwargs=arguments) as pool:
        pool.async_reset()
        pool.send(np.zeros(6, int), pool.recv()[-1]["env_id"])
        assert pool.recv()[1].tolist() == played(make(CHEAP, 6))[0][1]


def test_an_unseeded_env_among_seeded_ones_draws_from_the_callers_generators():
    random.seed(0)
    results = played(plain(["python"], 4), seed=[0, None, 1, 2], steps=1)
    random.seed(0)
    assert results[0][1][1] == [SOURCES["python"](None) for _ in range(2)][1]


class DrawsItsMaze(Mixed):
    def __init__(self):
        super().__init__()
        self.maze = SOURCES["module"](self) + SOURCES["numpy"](self)


def test_a_constructor_behind_a_registered_id_draws_the_same_on_any_back_end(backend, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("DrawsItsMaze-v0", f"{__name__}:DrawsItsMaze")
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    functions = [lambda: gymnasium.make("DrawsItsMaze-v0")] * 4
    with VecEnv(functions, 2, backend=backend, seed=0) as envs, DummyVecEnv(functions, seed=0) as here:
        assert envs.get_attr("maze") == here.get_attr("maze") and len(set(here.get_attr("maze"))) == 4


class Calling(Mixed):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def draw(self):
        return float(self.function())


def imported_names():
    """As after `from random import uniform` in a script, whose functions go to workers by value."""
    uniform, rand = random.uniform, np.random.rand
    return lambda: uniform(0, 1) + rand()


@pytest.mark.parametrize(
    "function",
    [
        lambda: np.random.normal,
        lambda: random.random,
        lambda: partial(random.uniform, 0, 1),
        imported_names,
        lambda: pytest.importorskip("scipy.stats").norm().rvs,
    ],
)
def test_a_function_of_a_global_generator_draws_the_envs_numbers(function):
    def play(**options):
        np.random.rand(), random.random()
        return played(envkit.make_vec(Calling, 2, 0, env_kwargs={"function": function()}, **options))

    assert all_differ(first := play(backend="dummy"))
    assert first == play(backend="dummy") == play(backend="subproc", workers=1)


def test_a_generator_in_a_deque_is_found():
    function = partial(lambda queue: queue[0].random(), deque([np.random.default_rng(0)]))
    assert all_differ(played(envkit.make_vec(Calling, 2, 0, backend="dummy", env_kwargs={"function": function})))


class Legacy(Mixed):
    def __init__(self):
        super().__init__()
        self.unseeded_state, self.seeded_state = np.random.RandomState(), np.random.RandomState(1)

    def draw(self):
        return self.unseeded_state.rand()


def test_a_seeded_reset_reaches_a_random_state_only_if_it_has_no_seed():
    with DummyVecEnv([Legacy] * 2) as envs:
        envs.reset(seed=0)
        assert run(envs) == played(DummyVecEnv([Legacy] * 2), seed=0)
        assert envs.apply(lambda env: env.seeded_state.rand()) == (np.random.RandomState(1).rand(),) * 2
