"""The factories' arguments, attribute calls, failures and snapshots, with several agents."""

import pickle
import random
from functools import partial

import gymnasium
import numpy as np
import pytest

pytest.importorskip("pettingzoo")

from pettingzoo.utils.wrappers import BaseParallelWrapper

import envkit
from envkit.errors import EnvError, EnvTimeout, SnapshotError
from envkit.logs import finished_episodes, load_results
from envkit.testing import check_snapshot
from envkit.vec import DummyVecEnv
from tests.multi.parallel_envs import CarelessMarket, Doubled, Market

make = partial(envkit.make_vec, n=2, seed=0, backend="dummy")


class Steady(Market):
    """Every trader stays for all the days."""

    def __init__(self, **arguments):
        super().__init__(churn=0, **arguments)

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.agents = self.possible_agents[:]
        return self.observe(self.agents), {}


def play(envs, steps, reset=True):
    """The steps' first four values and `alive`, in one array."""
    if reset:
        envs.reset()
    results = [envs.step(np.arange(envs.num_envs) % 4) for _ in range(steps)]
    return np.array([np.column_stack([*step[:4], step[4]["alive"]]) for step in results])


def test_logs_and_reports_hold_raw_rewards_and_each_agents_own_last_info(tmp_path):
    with make(Market, n=1, log_dir=tmp_path, wrappers=[Doubled], info_keywords=["day"]) as envs:
        _, infos = envs.reset()
        paid, last_day, day, expected, reported = np.zeros(3), np.zeros(3), 0, [], []
        for _ in range(60):
            acted, day = infos["alive"], day + 1
            _, rewards, terminated, truncated, infos = envs.step([1, 2, 3])
            paid, last_day = paid + rewards, np.where(acted, day, last_day)
            reported += [episode.r for episode in finished_episodes(infos)]
            if terminated[0] or truncated[0]:
                expected += [(envs.agents[row], paid[row] / 2, last_day[row]) for row in np.flatnonzero(last_day)]
                paid, last_day, day = np.zeros(3), np.zeros(3), 0
        assert envs.env_ids == ("market_v0",) * 3
    log = load_results(tmp_path)
    assert list(zip(log["agent"], log["r"], log["day"], strict=True)) == expected
    assert reported == log["r"].tolist() and len(reported) > 10


def test_the_envs_own_alive_and_episode_are_set_aside():
    class Chatty(Steady):
        def step(self, actions):
            return *super().step(actions)[:4], {agent: {"alive": 7, "episode": 8} for agent in actions}

    with make(Chatty) as envs:
        envs.reset()
        infos = envs.step([0] * 6)[4]
    assert infos["alive"].all() and "episode" not in infos
    assert (infos["env_alive"][0], infos["env_episode"][0]) == (7, 8)


def test_an_env_that_keeps_listing_agents_that_have_left():
    class Untidy(Steady):
        def step(self, actions):
            self.day += 1
            over = {agent: self.day > row for row, agent in enumerate(self.agents)}
            return self.observe(over), dict.fromkeys(over, 1), over, dict.fromkeys(over, False), {}

    with make(Untidy, n=1) as envs:
        steps = play(envs, 3)
    assert steps[..., 3].tolist() == [[1, 1, 1], [0, 1, 1], [0, 0, 1]]
    assert steps[..., 4].tolist() == [[0, 0, 0], [0, 0, 0], [1, 1, 1]]


def test_arguments_reach_the_env(tmp_path):
    options = {"env_kwargs": {"traders": 2}, "reset_options": lambda rank: {"price": 5.0 + rank}}
    with make(Steady, log_dir=tmp_path, max_episode_steps=3, **options) as envs:
        steps = play(envs, 6)
        assert steps[2, :, 1].tolist() == [5, 5, 6, 6] and envs.state().tolist() == [[0, 5], [0, 6]]
    assert not steps[..., 4].any() and steps[..., 5].all(axis=1).tolist() == [False, False, True] * 2
    assert load_results(tmp_path)["l"].tolist() == [3] * 8


def test_a_list_of_tasks(tmp_path):
    with make([Market, Steady], log_dir=tmp_path) as envs:
        play(envs, 10)
        assert envs.env_ids == ("Market",) * 3 + ("Steady",) * 3
    assert set(load_results(tmp_path)["env_id"]) == {"Market", "Steady"}


def test_attribute_calls_count_envs_and_reach_the_layer_that_has_the_attribute():
    with make(Steady, wrappers=[Doubled], backend="subproc", render_mode="rgb_array") as envs:
        before = play(envs, 1)
        envs.set_attr("fee", 100.0, indices=[1])
        assert envs.get_attr("fee") == envs.apply(lambda env: env.unwrapped.fee) == (0, 100)
        envs.reset(seed=[envkit.make.recipe.seeds_for(0, rank)[0] for rank in range(2)])
        assert (before - play(envs, 1, reset=False))[0, :, 3] == pytest.approx([0] * 3 + [200] * 3)
        assert [state[0] for state in envs.call("state")] == [1, 1] and len(envs.render()) == 2
        with pytest.warns(UserWarning, match="Did you mean 'fee'"):
            envs.set_attr("fees", 1)
        with pytest.raises(ValueError, match="env index"):
            envs.get_attr("fee", indices=2)


def test_an_int_seed_counts_envs():
    with DummyVecEnv([Market] * 2) as both, DummyVecEnv([Market]) as second:
        both.reset(seed=3), second.reset(seed=4)
        assert both.apply(lambda env: env.rng.random())[1] == second.envs[0].rng.random()


def test_isolate_rng_gives_the_same_results_on_any_back_end_and_leaves_the_caller_alone():
    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate()
    with (
        make(CarelessMarket, isolate_rng=True) as here,
        make(CarelessMarket, isolate_rng=True, backend="subproc") as there,
    ):
        assert here.call("noise") == there.call("noise")
        np.testing.assert_array_equal(play(here, 3), play(there, 3))
        here.render()
        np.testing.assert_array_equal(play(here, 20), play(there, 20))
    assert before == (np.random.get_state()[1].tolist(), np.random.get_state()[2], random.getstate())


def test_debug_names_the_layer_and_the_agent_and_changes_no_result():
    class Broken(BaseParallelWrapper):
        def step(self, actions):
            observations, rewards, *rest = super().step(actions)
            return observations, rewards | ({"trader_1": np.nan} if self.day == 2 else {}), *rest

    with make(Market, debug=True, wrappers=[Doubled]) as checked, make(Market, wrappers=[Doubled]) as plain:
        np.testing.assert_array_equal(play(checked, 20), play(plain, 20))
    message = r"step 2 of episode 1.*Broken.step\(\).*'trader_1': The reward is NaN"
    with make(Steady, debug=True, wrappers=[Broken, Doubled]) as envs, pytest.raises(EnvError, match=message):
        play(envs, 2)


def test_what_cannot_work_is_refused_with_the_reason():
    from pettingzoo.utils.conversions import parallel_to_aec

    class Newcomer(Steady):
        def reset(self, seed=None, options=None):
            result = super().reset(seed, options)
            self.agents.append("stranger")
            return result

    with pytest.raises(TypeError, match="function that builds it"):
        make(Market())
    with pytest.raises(TypeError, match="make_vec"):
        envkit.make_env(Market)
    with pytest.raises(EnvError, match=r"turn-based.*AgainstOpponents"):
        make(lambda: parallel_to_aec(Market()))
    with pytest.raises(EnvError, match=r"must return a ParallelEnv.*ClipReward"):
        make(Market, wrappers=[gymnasium.wrappers.ClipReward])
    with pytest.raises(EnvError, match="must set possible_agents"):
        make(Market, env_kwargs={"traders": 0})
    with pytest.raises(ValueError, match=r"same agents.*env 1"):
        make(Market, env_kwargs=lambda rank: {"traders": 2 + rank})
    with pytest.raises(ValueError, match="Use make_vec"):
        envkit.make_pool(Market, 2, 1, workers=1)
    with make(Newcomer) as envs, pytest.raises(EnvError, match="'stranger' has no row"):
        envs.reset()
    with make(Market) as envs:
        envs.reset()
        with pytest.raises(ValueError, match="only some of the agents of env 1"):
            envs.step_masked([0] * 6, np.arange(6) < 4)
        with pytest.raises(ValueError, match="only some of the agents of env 0"):
            envs.reset(options={"reset_mask": np.arange(6) < 1})


def test_a_limit_beyond_the_envs_own_is_refused():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    with pytest.raises(EnvError, match=r"max_cycles=25.*env_kwargs"):
        make(spread.parallel_env, max_episode_steps=100)


@pytest.mark.parametrize(("trouble", "error"), [("raise", EnvError), ("hang", EnvTimeout)])
def test_an_error_names_the_env(trouble, error):
    with make(Steady, **({"backend": "subproc", "timeout": 3} if trouble == "hang" else {})) as envs:
        envs.set_attr("trouble", trouble, indices=1)
        with pytest.raises(error) as caught:
            play(envs, 2)
    assert caught.value.index == 1


@pytest.mark.parametrize(("trouble", "mode"), [("raise", "next_step"), ("exit", "same_step")])
def test_a_restart_truncates_every_row_of_its_env(trouble, mode, tmp_path):
    options = {"backend": "subproc", "workers": 2, "on_error": "restart", "autoreset": mode, "log_dir": tmp_path}
    with make(Steady, **options) as envs:
        envs.set_attr("days", 3)
        last = play(envs, 1)[0, 3:, :3]
        envs.apply(lambda env: setattr(env.unwrapped, "trouble", trouble), indices=1)
        with pytest.warns(RuntimeWarning, match="Restarting env 1"):
            observations, rewards, terminated, truncated, infos = envs.step([0] * 6)
        assert truncated.tolist() == infos["restarted"].tolist() == [False] * 3 + [True] * 3
        assert not terminated.any() and not rewards[3:].any() and rewards[:3].all()
        assert infos["alive"].tolist() == [True] * 3 + [mode == "same_step"] * 3
        np.testing.assert_array_equal(np.stack((infos.get("final_obs", observations))[3:]), last)
        assert play(envs, 4, reset=False)[:, 3:, 5].any()
    assert load_results(tmp_path / "1.monitor.csv")["l"].tolist() == [3] * 3


@pytest.mark.parametrize("mode", ["same_step", "next_step"])
def test_a_snapshot_replays_on_another_back_end_with_the_same_logs(mode, tmp_path):
    build = partial(make, CarelessMarket, autoreset=mode, isolate_rng=True, max_episode_steps=5, wrappers=[Doubled])
    with build(log_dir=tmp_path / "a") as envs, build(log_dir=tmp_path / "b", seed=1, backend="subproc") as other:
        play(envs, 7)
        state, alive = pickle.dumps(envkit.snapshot(envs)), envs.step_masked([0] * 6, np.zeros(6, bool))[4]["alive"]
        envkit.restore(other, pickle.loads(state))
        assert other.step_masked([0] * 6, np.zeros(6, bool))[4]["alive"].tolist() == alive.tolist()
        np.testing.assert_array_equal(play(other, 20, reset=False), play(envs, 20, reset=False))
    whole, resumed = (load_results(tmp_path / name / "0.monitor.csv")[["agent", "r", "l"]] for name in "ab")
    assert whole.tail(len(resumed)).to_numpy().tolist() == resumed.to_numpy().tolist() != []
    with build(max_episode_steps=6) as envs, pytest.raises(SnapshotError, match="max_episode_steps is 5"):
        envkit.restore(envs, pickle.loads(state))


@pytest.mark.parametrize("wrappers", [[], ["supersuit.pad_observations_v0", "supersuit.frame_stack_v2"]])
def test_snapshots_of_simple_spread(wrappers):
    spread, _ = pytest.importorskip("mpe2.simple_spread_v4"), pytest.importorskip("supersuit")
    check_snapshot(partial(make, spread.parallel_env, n=1, wrappers=wrappers, env_kwargs={"max_cycles": 8}), steps=20)


def test_a_restore_takes_the_log_back(tmp_path):
    with (
        make(Steady, n=1, log_dir=tmp_path / "whole") as whole,
        make(Steady, n=1, log_dir=tmp_path / "resumed") as envs,
    ):
        play(whole, 30), play(envs, 10)
        state = envkit.snapshot(envs)
        play(envs, 15, reset=False)
        envkit.restore(envs, state)
        play(envs, 20, reset=False)
    whole, resumed = (load_results(tmp_path / name)[["agent", "l"]] for name in ("whole", "resumed"))
    assert whole.to_numpy().tolist() == resumed.to_numpy().tolist() != []
