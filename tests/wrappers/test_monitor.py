import csv
import json
import tempfile
from dataclasses import asdict
from functools import partial
from pathlib import Path

import gymnasium
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import envkit
from envkit import wrappers as w
from envkit.atari.games import Scoreboard, WholeGames
from envkit.testing.envs import Count, Rewards
from tests.wrappers.arcade import Arcade, EndsAtFrame, scripts


def rows(path):
    return [(float(row["r"]), int(row["l"])) for row in csv.DictReader(path.read_text().splitlines()[1:])]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=5), st.booleans(), st.lists(st.integers(0, 5), max_size=6))
def test_whole_episodes_are_logged_and_early_resets_are_not(rewards, truncate, tries):
    with tempfile.TemporaryDirectory() as folder:
        env = w.Monitor(Rewards(rewards, truncate), path := Path(folder, "0.monitor.csv"))
        for steps in tries:
            env.reset()
            for t in range(1, min(steps, len(rewards)) + 1):
                info = env.step(0)[4]
                assert (env.episode_return, env.episode_length) == (sum(rewards[:t]), t)
                assert ("episode" in info) == (t == len(rewards))
        assert rows(path) == [(sum(rewards), len(rewards))] * sum(steps >= len(rewards) for steps in tries)


def test_an_episode_is_reported_once_and_the_envs_dict_is_left_alone():
    env = w.Monitor(Count(1, reuse=True))
    env.reset()
    assert env.step(0)[4]["episode"].keys() == {"r", "l", "t"}
    assert "episode" not in env.step(0)[4]
    assert "episode" not in env.reset()[1]


def test_keywords_become_columns(tmp_path):
    env = w.Monitor(Arcade([(1, -1)]), path := tmp_path / "0.monitor.csv", info_keywords=iter(["lives"]))
    env.reset()
    assert env.step(0)[4]["episode"]["lives"] == 2
    assert path.read_text().splitlines()[1] == "r,l,t,lives"


def test_a_keyword_may_come_from_one_of_the_wrappers(tmp_path):
    class Judge(gymnasium.Wrapper):
        def step(self, action):
            *result, info = self.env.step(action)
            return *result, {**info, "is_success": True}

    env = envkit.make_env(partial(Count, 2), log_dir=tmp_path, wrappers=[Judge], info_keywords=["is_success"])
    assert reports(env, 4) == [(2, 2)] * 2
    assert envkit.load_results(tmp_path)["is_success"].tolist() == [True, True]


def test_rebuilding_from_the_spec_leaves_the_log_alone(tmp_path):
    env = w.Monitor(gymnasium.make("CartPole-v1", max_episode_steps=1), path := tmp_path / "0.monitor.csv")
    for _ in range(2):
        env.reset()
        env.step(0)
        env = env.spec.make()
    assert rows(path) == [(1, 1)] and tmp_path.name not in env.spec.to_json()
    assert '"env_id": "CartPole-v1"' in path.read_text()


def test_a_snapshot_carries_the_totals_but_not_the_file(tmp_path):
    first, second = (w.Monitor(Count(3), tmp_path / f"{rank}.monitor.csv") for rank in range(2))
    first.reset()
    first.step(0)
    envkit.restore(second, envkit.snapshot(first))
    second.step(0), second.step(0)
    assert [rows(tmp_path / f"{rank}.monitor.csv") for rank in range(2)] == [[], [(3, 3)]]


@settings(max_examples=200)
@given(scripts, st.integers(0, 3), st.none() | st.integers(1, 6))
def test_every_game_that_the_agent_played_is_reported_once_with_its_true_totals(script, noops, limit):
    game = Arcade(script)
    inside = w.ClipReward(w.FireReset(w.EpisodicLife(w.NoopReset(Scoreboard(game), noops))))
    env = w.Monitor(WholeGames(inside, asdict(envkit.AtariConfig()), limit))
    env.reset(seed=0)
    reported, steps = [], {}
    for _ in range(40):
        steps[len(game.games) - 1] = count = steps.get(len(game.games) - 1, 0) + 1
        _, _, terminated, truncated, info = env.step(0)
        assert truncated == (count == limit)
        infos = [info, env.reset()[1]] if terminated or truncated else [info]
        reported += [(each["episode"]["r"], each["episode"]["l"]) for each in infos if "episode" in each]
    steps.pop(len(game.games) - 1, None)
    scores = {index: sum(paid for paid, _ in script[: len(game.games[index])]) for index in steps}
    assert reported == [(scores[index], count) for index, count in steps.items()]


@pytest.mark.parametrize("limit", [2, 3])
def test_a_time_limit_between_the_monitor_and_the_game_ends_the_game(limit):
    env = w.Monitor(w.TimeLimit(WholeGames(w.ClipReward(Scoreboard(Arcade([(3, 0)] * 9))), {}), limit))
    env.reset()
    episode = [env.step(0) for _ in range(limit)][-1][4]["episode"]
    assert (episode["r"], episode["l"]) == (3 * limit, limit)


def test_a_game_that_a_wrapper_outside_the_protocol_terminates_is_reported():
    game = w.EpisodicLife(Scoreboard(Arcade([(2, -1), *[(2, 0)] * 9])))
    env = w.Monitor(EndsAtFrame(WholeGames(game, asdict(envkit.AtariConfig())), 3))
    env.reset()
    _, _, terminated, _, info = env.step(0)
    assert terminated and "episode" not in info
    env.reset()
    report = env.step(0)[4]["episode"]
    assert (report["r"], report["l"]) == (6, 2)


class OwnLives(gymnasium.Wrapper):
    """Ends an episode at each lost life, as a user might write it, with none of the attributes that envkit knows."""

    def __init__(self, env, goes_on):
        super().__init__(env)
        self.goes_on, self.lost = goes_on, False

    def reset(self, **arguments):
        result = self.env.step(0)[::4] if self.lost and self.goes_on else self.env.reset(**arguments)
        self.lives, self.lost = result[1]["lives"], False
        return result

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.lives, self.lost = info["lives"], not terminated and info["lives"] < self.lives
        return observation, reward, terminated or self.lost, truncated, info


def reports(env, steps):
    infos = [env.reset(seed=0)[1]]
    for _ in range(steps):
        _, _, terminated, truncated, info = env.step(0)
        infos += [info, env.reset()[1]] if terminated or truncated else [info]
    return [episode[1:] for episode in envkit.finished_episodes(infos)]


def sb3_lives(env):
    from stable_baselines3.common.atari_wrappers import EpisodicLifeEnv

    return EpisodicLifeEnv(env)


@pytest.mark.parametrize("lives", [w.EpisodicLife, partial(OwnLives, goes_on=True), sb3_lives])
def test_a_life_that_an_outer_wrapper_ends_is_no_ending(tmp_path, lives):
    build = partial(envkit.make_env, "BreakoutNoFrameskip-v4", atari="raw", env_kwargs={"frameskip": 8})

    class Fires(gymnasium.ActionWrapper):
        def action(self, action):
            return 1

    ((_, whole),) = reports(build(wrappers=[Fires]), 100)
    assert (
        reports(build(log_dir=tmp_path, wrappers=[Fires, lives]), 100)
        == rows(tmp_path / "0.monitor.csv")
        == [(0, whole)]
    )


def test_a_lost_life_after_which_the_game_starts_anew_is_an_ending(tmp_path):
    game = partial(Arcade, [(2, 0), (2, -1), *[(2, 0)] * 9])
    env = envkit.make_env(game, log_dir=tmp_path, wrappers=[partial(OwnLives, goes_on=False), w.ClipReward])
    assert reports(env, 4) == rows(tmp_path / "0.monitor.csv") == [(4, 2)] * 2


def test_an_outer_limit_under_a_protocol_logs_each_game_once(tmp_path):
    env = envkit.make_env("Breakout", log_dir=tmp_path, wrappers=[partial(w.TimeLimit, max_episode_steps=40)])
    limited = partial(w.TimeLimit, max_episode_steps=5)
    short = envkit.make_env("Breakout", log_dir=tmp_path / "short", wrappers=[limited])
    assert reports(env, 130) == rows(tmp_path / "0.monitor.csv") == reports(envkit.make_env("Breakout"), 130) != []
    assert reports(short, 10) == rows(tmp_path / "short/0.monitor.csv") == [(0, 5)] * 2


def test_an_episode_that_ends_inside_a_reset_is_not_logged(tmp_path):
    env = envkit.make_env(partial(Count, 3), log_dir=tmp_path, wrappers=[partial(w.RandomStart, max_steps=9)])
    assert reports(env, 30) == rows(tmp_path / "0.monitor.csv") != []


def test_episodes_that_a_wrapper_joins_are_logged_one_by_one(tmp_path):
    class GoesOn(gymnasium.Wrapper):
        def step(self, action):
            observation, reward, terminated, truncated, info = self.env.step(action)
            return self.env.reset()[0] if terminated else observation, reward, False, truncated, info

    env = envkit.make_env(partial(Count, 3), log_dir=tmp_path, wrappers=[GoesOn])
    assert reports(env, 7) == rows(tmp_path / "0.monitor.csv") == [(3, 3)] * 2


def test_evaluate_scores_an_episode_that_a_wrapper_ends_raw():
    wrappers = [partial(w.TimeLimit, max_episode_steps=4), partial(w.ScaleReward, scale=10)]
    with envkit.make_vec(partial(Count, 9), 1, wrappers=wrappers, backend="dummy") as envs:
        assert envkit.evaluate(lambda observations: [0], envs, 2).returns.tolist() == [4, 4]


@pytest.mark.parametrize(
    ("id", "options", "facts"),
    [
        ("CartPole-v1", {}, {"atari": False}),
        ("Pong", {}, {"atari": "deepmind", "sticky": 0, "unit": "steps"}),
        ("Pong", {"atari": "machado"}, {"atari": "machado", "sticky": 0.25, "unit": "steps"}),
        ("PongNoFrameskip-v4", {"atari": "raw", "wrappers": [w.MaxAndSkip]}, {"atari": "raw", "unit": "frames"}),
    ],
)
def test_the_header_says_what_was_played(tmp_path, id, options, facts):
    envkit.make_env(id, log_dir=tmp_path, **options).close()
    assert json.loads((tmp_path / "0.monitor.csv").read_text().splitlines()[0][1:]).items() >= facts.items()
