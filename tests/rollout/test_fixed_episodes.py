"""With a seed, what `evaluate` and `collect` give depends on the episodes alone."""

from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import envkit
from envkit.adapters import to_cleanrl
from envkit.testing.envs import Count
from envkit.vec import DummyVecEnv, VecFrameStack, VecMonitor
from envkit.wrappers import EpisodicLife, FireReset, FrameStack, Monitor
from tests.rollout.envs import MODES, CarelessMaze, DiesWhenAsked, Maze, Mined, constant, steer
from tests.wrappers.arcade import Arcade

OPTIONS = st.none() | st.fixed_dictionaries({"bonus": st.integers(1, 9)})


def by_hand(env, policy, seed, options=None, cap=None):
    """One episode in a plain loop: its return, length, last info and observations."""
    observation, _ = env.reset(seed=seed, options=options)
    total, seen, ended = 0.0, [observation], False
    while not ended and len(seen) - 1 != cap:
        observation, reward, terminated, truncated, info = env.step(policy(observation[None])[0])
        total, ended = total + reward, terminated or truncated
        seen.append(observation)
    return total, len(seen) - 1, info, seen


def summary(result):
    return [result.returns.tolist(), result.lengths.tolist(), result.capped.tolist(), result.seeds, result.env_ids]


@settings(max_examples=60)
@given(
    n=st.integers(1, 4),
    tasks=st.integers(1, 3),
    mode=st.sampled_from(MODES),
    monitor=st.booleans(),
    cap=st.none() | st.integers(1, 6),
    outer=st.sampled_from([None, VecMonitor, gymnasium.wrappers.vector.RecordEpisodeStatistics, to_cleanrl]),
    starts=st.lists(st.tuples(st.integers(0, 9), OPTIONS), min_size=1),
)
def test_the_results_are_those_of_a_plain_loop(n, tasks, mode, monitor, cap, outer, starts):
    makers, (seeds, options) = [partial(Maze, pay=1 + task) for task in range(tasks)], zip(*starts, strict=True)
    plain = [by_hand(makers[k % tasks](), steer, *start, cap) for k, start in enumerate(starts)]
    monitor &= outer is not gymnasium.wrappers.vector.RecordEpisodeStatistics
    with envkit.make_vec(makers, n + tasks - 1, backend="dummy", autoreset=mode, monitor=monitor) as envs:
        envs = outer(envs) if outer else envs
        result = envkit.evaluate(steer, envs, seeds=seeds, options=options, max_episode_steps=cap)
        data = envkit.collect(steer, envs, seeds=seeds, options=options, max_episode_steps=cap)
    returns, lengths, infos, seen = map(list, zip(*plain, strict=True))
    assert result.returns.tolist() == data.raw_returns.tolist() == returns
    assert result.lengths.tolist() == data.lengths.tolist() == lengths
    assert (result.seeds, result.options) == (seeds, options)
    assert result.success_rate == np.mean([info["is_success"] for info in infos])
    assert [(each.seed, each.success) for each in data] == [
        (s, i["is_success"]) for s, i in zip(seeds, infos, strict=True)
    ]
    np.testing.assert_equal([each.observations for each in data], seen)


@pytest.mark.parametrize("make", [Maze, CarelessMaze])
def test_a_seed_gives_the_same_episodes_for_any_n_back_end_and_mode(make, backend):
    def run(n, episodes=12, seed=3, **options):
        with envkit.make_vec(make, n, **options) as envs:
            return envkit.evaluate(steer, envs, episodes, seed)

    alone = run(1, backend="dummy")
    for n, mode in zip((2, 3, 5), MODES, strict=True):
        assert summary(run(n, backend=backend, autoreset=mode)) == summary(alone)
    assert run(2, episodes=5, backend="dummy").seeds == alone.seeds[:5]
    assert len({*alone.seeds, *run(1, seed=4, backend="dummy").seeds}) == 24


def test_a_frame_stack_outside_starts_each_episode_afresh():
    with VecFrameStack(envkit.make_vec(Maze, 3, backend="dummy"), 2) as envs:
        data = envkit.collect(lambda seen: steer(seen[:, -1]), envs, 8, seed=0)
    for each in data:
        expected = by_hand(FrameStack(Maze(), 2), lambda seen: steer(seen[:, -1]), each.seed)[3]
        np.testing.assert_equal(each.observations, np.array(expected))


def test_gymnasiums_normaliser_outside_takes_no_partial_reset_and_changes_no_episode():
    with envkit.make_vec(Maze, 3, backend="dummy", autoreset="next_step") as envs:
        plain = envkit.evaluate(constant(envs), envs, 8, seed=0)
        wrapped = envkit.evaluate(constant(envs), gymnasium.wrappers.vector.NormalizeObservation(envs), 8, seed=0)
    assert summary(wrapped) == summary(plain)


@pytest.mark.parametrize(
    "build",
    [partial(envkit.make_vec, Maze, backend="dummy"), lambda n: DummyVecEnv([lambda: Maze() for _ in range(n)])],
)
def test_no_env_waits_while_episodes_remain_and_none_is_reset_in_vain(build):
    calls = []
    with build(3) as envs:
        options = [{"length": length} for length in (20, 2, 2, 9, 2, 2, 2, 9, 2, 2)]
        result = envkit.evaluate(lambda seen: calls.append(0) or steer(seen), envs, seed=0, options=options)
        assert (len(calls), sum(envs.get_attr("resets")), sum(envs.get_attr("steps"))) == (20, 10, result.lengths.sum())


def test_envs_that_were_built_differently_take_turns():
    lengths = [{"length": 1}, {"length": 30}]
    with envkit.make_vec(Maze, 4, reset_options=lambda rank: lengths[rank % 2], backend="dummy") as envs:
        assert envkit.evaluate(steer, envs, 8, seed=0).lengths.tolist() == [1, 30] * 4
    with DummyVecEnv([partial(Maze, pay=1), partial(Maze, pay=0)]) as envs:
        assert (envkit.evaluate(steer, envs, 8, seed=0).returns > 0).tolist() == [True, False] * 4


def test_episode_k_plays_task_k_modulo_their_number():
    tasks = ["CartPole-v1", "CartPole-v1", "CartPole-v0"]
    for options in {"n": 3}, {"n": 5, "start_rank": 2}:
        with envkit.make_vec(tasks, backend="dummy", **options) as envs:
            assert envkit.evaluate(constant(envs), envs, 9, seed=0).env_ids == tuple(tasks * 3)


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("mode", MODES)
def test_a_killed_worker_changes_nothing(tmp_path, isolated, mode):
    with envkit.make_vec(
        partial(Mined, tmp_path), 4, backend=isolated, workers=2, on_error="restart", autoreset=mode
    ) as envs:
        calm = envkit.evaluate(steer, envs, seeds=range(12))
        for name in "2-1", "6-0", "11-1":
            (tmp_path / name).touch()
        result = envkit.evaluate(steer, envs, seeds=range(12))
    assert summary(result) == summary(calm) and not list(tmp_path.iterdir())
    assert [set(info) for info in result.infos] == [set(info) for info in calm.infos]


@pytest.mark.filterwarnings("ignore:.*restart")
@pytest.mark.parametrize("seed", [None, 0])
def test_a_worker_that_dies_after_a_capped_episodes_last_step_costs_no_score(tmp_path, isolated, seed):
    wrappers = [partial(DiesWhenAsked, fuse=(fuse := tmp_path / "fuse"))]
    with envkit.make_vec(partial(Count, 9), 2, backend=isolated, workers=1, on_error="restart", wrappers=wrappers) as e:
        fuse.touch()
        result = envkit.evaluate(constant(e), e, 4, seed, max_episode_steps=3)
    assert result.returns.tolist() == result.lengths.tolist() == [3] * 4 and not fuse.exists()


def test_atari_games_depend_on_their_seeds_alone():
    def policy(frames):
        return frames.reshape(len(frames), -1).sum(axis=1, dtype=int) % 4

    make = partial(envkit.make_vec, "Breakout", backend="dummy", max_episode_steps=400)
    with make(2, autoreset="next_step") as envs:
        result, lives = envkit.evaluate(policy, envs, seeds=[1, 2, 1]), envkit.collect(policy, envs, seeds=[2])
    with envkit.make_env("Breakout", max_episode_steps=400) as env:
        for k in 1, 0:
            observation, info = env.reset(seed=result.seeds[k])
            while "episode" not in info:
                observation, _, terminated, truncated, info = env.step(policy(observation[None])[0])
                if (terminated or truncated) and "episode" not in info:
                    observation, info = env.reset()
            assert (result.returns[k], result.lengths[k]) == (info["episode"]["r"], info["episode"]["l"])
    assert (result.returns[2], result.lengths[2]) == (result.returns[0], result.lengths[0])
    assert len(lives) > 1 and (lives.raw_returns.sum(), lives.lengths.sum()) == (result.returns[1], result.lengths[1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frames", [3, 4, 5, 8])
def test_a_game_that_ends_inside_a_reset_is_whole(mode, frames):
    def build():
        return FireReset(EpisodicLife(Monitor(Arcade([(1, 0), (1, 0), (1, -1), *[(1, 0)] * (frames - 2)]))))

    with DummyVecEnv([build] * 2, autoreset=mode) as envs:
        assert envkit.evaluate(constant(envs), envs, 3, seed=0).returns.tolist() == [frames + 1] * 3
        assert envkit.collect(constant(envs), envs, seeds=[1, 2, 3]).raw_returns.sum() == 3 * (frames + 1)
        assert len(envkit.collect(constant(envs), envs, 3, seed=0)) == 3


@pytest.mark.parametrize("mode", MODES)
def test_each_agent_that_acted_is_scored_in_episode_order(mode):
    from tests.multi.parallel_envs import Market

    def run(n, **arguments):
        with envkit.make_vec(Market, n, backend="dummy", autoreset=mode) as envs:
            return envkit.evaluate(constant(envs, 1), envs, **arguments)

    env, expected = Market(), []
    for seed in range(6):
        env.reset(seed=seed)
        returns, acted = dict.fromkeys(env.possible_agents, 0.0), set()
        while env.agents:
            acted.update(env.agents)
            for agent, reward in env.step(dict.fromkeys(sorted(env.agents), 1))[1].items():
                returns[agent] += reward
        expected += [(seed, agent, returns[agent]) for agent in sorted(acted)]
    result = run(4, seeds=range(6))
    assert list(zip(result.seeds, result.agents, result.returns, strict=True)) == expected
    alone = run(1, episodes=14, seed=0)
    assert len(alone.returns) == 14 and summary(run(3, episodes=14, seed=0)) == summary(alone)


def test_options_need_no_seed_and_one_dict_serves_every_episode():
    with envkit.make_vec(Maze, 2, backend="dummy") as envs:
        assert envkit.evaluate(steer, envs, options=[{"length": 3}, {"length": 9}, {"length": 1}]).lengths.tolist() == [
            3,
            9,
            1,
        ]
        result = envkit.evaluate(steer, envs, 3, options={"length": 4})
    assert (result.lengths.tolist(), result.seeds) == ([4] * 3, (None,) * 3)


def test_the_envs_keep_their_mode_even_after_an_error():
    with envkit.make_vec(Maze, 1, backend="dummy") as envs:
        with pytest.raises(ZeroDivisionError):
            envkit.evaluate(lambda _: 1 / 0, envs, seed=0)
        envs.reset(options={"length": 1})
        assert "final_obs" in envs.step([0])[4]


@pytest.mark.parametrize(
    ("infos", "rate"),
    [
        ([{"success": np.float32(1)}, {"success": np.array([0])}], 0.5),
        ([{"is_success": True, "success": False}, {}], 0.5),
        ([{}, {"success": "maybe"}], None),
    ],
)
def test_the_success_rate(infos, rate):
    result = envkit.Evaluation(np.zeros(2), np.ones(2), np.zeros(2, bool), tuple(infos))
    assert result.success_rate == rate and ("success rate 50.0%" in str(result)) == (rate is not None)


@pytest.mark.parametrize("run", [envkit.evaluate, envkit.collect])
@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"seeds": [1, 2], "options": [{}]}, ValueError, "'seeds': 2, 'options': 1"),
        ({"seeds": [1, 2], "episodes": 10}, ValueError, "'episodes': 10, 'seeds': 2"),
        ({"seeds": [1], "seed": 1}, ValueError, "not both"),
        ({"seeds": []}, ValueError, "empty"),
        ({"seeds": 3}, TypeError, "must be a list"),
        ({"seeds": [1, -1]}, ValueError, "at least 0"),
        ({"seeds": [1, None]}, TypeError, "integer"),
        ({"options": [1]}, TypeError, "dict or None"),
    ],
)
def test_bad_lists_are_refused_before_any_reset(run, arguments, error, text):
    with envkit.make_vec(Maze, backend="dummy") as envs:
        with pytest.raises(error, match=text):
            run(steer, envs, **arguments)
        assert envs.get_attr("resets") == (0,)


def test_other_libraries_envs_take_a_seed_but_no_list():
    envs = SyncVectorEnv([Maze] * 2)
    with pytest.raises(TypeError, match=r"not SyncVectorEnv.*make_vec"):
        envkit.evaluate(steer, envs, seeds=[1, 2])
    result = envkit.evaluate(steer, envs, 2, seed=5)
    assert result.returns.tolist() == [by_hand(Maze(), steer, seed)[0] for seed in (5, 6)]
    assert result.seeds == (None, None)
