"""`AgainstOpponents`, held equal to PettingZoo's own loops."""

import pickle
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from mpe2.simple_tag import simple_tag
from pettingzoo import ParallelEnv
from pettingzoo.classic.connect_four import connect_four
from pettingzoo.classic.rps import rps
from pettingzoo.classic.tictactoe import tictactoe
from pettingzoo.utils import TerminateIllegalWrapper, parallel_to_aec

import envkit
from envkit.multi import AgainstOpponents


class Player:
    """Plays legal moves at random, from a stream for each agent."""

    def __init__(self, seed, moves):
        self.seed, self.moves, self.streams = seed, moves, {}

    def __call__(self, observation, agent):
        rng = self.streams.setdefault(agent, np.random.default_rng([self.seed, *agent.encode()]))
        return int(rng.choice(np.flatnonzero(observation["action_mask"]) if self.moves is None else self.moves))


def played(env, player, seed):
    """The agent's observations, its rewards, and its last flags."""
    observations, rewards, flags = [env.reset(seed=seed)[0]], [], [False]
    while not any(flags):
        observation, reward, *flags, _ = env.step(player(observations[-1], env.agent))
        observations.append(observation)
        rewards.append(reward)
    return observations, rewards, flags


def turns_by_hand(game, me, player, seed):
    game.reset(seed=seed)
    observations, rewards = [], []
    for agent in game.agent_iter():
        observation, _, *flags, _ = game.last()
        if agent == me:
            observations.append(observation)
            if any(flags):
                return observations, rewards, flags
            rewards.append(0.0)
        game.step(None if any(flags) else player(observation, agent))
        if rewards:
            rewards[-1] += float(game.rewards[me])


def rounds_by_hand(game, me, player, seed):
    seen = game.reset(seed=seed)[0]
    observations, rewards = [seen[me]], []
    while me in game.agents:
        seen, paid, terminations, truncations, _ = game.step({name: player(seen[name], name) for name in game.agents})
        observations.append(seen[me])
        rewards.append(float(paid[me]))
    return observations, rewards, [terminations[me], truncations[me]]


@pytest.mark.parametrize(
    ("make", "agent", "moves", "by_hand"),
    [
        (tictactoe.env, "player_1", None, turns_by_hand),
        (tictactoe.env, "player_2", None, turns_by_hand),
        (connect_four.env, "player_1", None, turns_by_hand),
        (partial(rps.env, max_cycles=4), "player_0", 3, turns_by_hand),
        (partial(simple_tag.env, max_cycles=5), "adversary_1", 5, turns_by_hand),
        (partial(rps.parallel_env, max_cycles=4), "player_1", 3, rounds_by_hand),
        (partial(simple_tag.parallel_env, max_cycles=5), "agent_0", 5, rounds_by_hand),
    ],
)
def test_it_equals_the_game_stepped_by_hand(make, agent, moves, by_hand):
    env, game = AgainstOpponents(make(), agent, first_free), make()
    returns = set()
    for seed in range(8):
        env.opponent = player = Player(seed, moves)
        found = played(env, player, seed)
        assert data_equivalence(found, by_hand(game, agent, Player(seed, moves), seed), exact=True)
        returns.add(sum(found[1]))
    assert moves is not None or {1, -1} <= returns  # Some games were won, and some ended by the opponent.


class Shifts(ParallelEnv):
    """Each agent plays from one round to another, and gets the round's number in every round that it sees."""

    metadata, render_mode = {"name": "shifts"}, None

    def __init__(self, **shifts):
        self.shifts, self.possible_agents = shifts, list(shifts)

    def observation_space(self, agent):
        return spaces.Discrete(99)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.round, self.agents = 0, [name for name, (start, _) in self.shifts.items() if start == 0]
        return self.each(0), self.infos()

    def step(self, actions):
        assert list(actions) == self.agents
        self.round += 1
        self.agents += [name for name, (start, _) in self.shifts.items() if start == self.round]
        leaving = {name: self.shifts[name][1] == self.round for name in self.agents}
        result = self.each(self.round), self.each(self.round), leaving, self.each(False), self.infos()
        self.agents = [name for name in self.agents if not leaving[name]]
        return result

    def each(self, value):
        return dict.fromkeys(self.agents, value)

    def infos(self):
        return {name: {"action_mask": np.int8([1, self.round % 2, 0])} for name in self.agents}


@pytest.mark.parametrize("form", [lambda game: game, parallel_to_aec], ids=["parallel", "turn-based"])
@pytest.mark.parametrize(
    ("me", "observations", "rewards"),
    [
        ((0, 2), [0, 1, 2], [1, 2]),  # It leaves before the other does.
        ((0, 5), [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5]),  # It outlives the other.
        ((2, 4), [2, 3, 4], [2 + 3, 4]),  # It joins late, and is paid for the round in which it joins.
        ((2, 2), [2, 2], [2]),  # It is out before its first move.
        ((7, 9), [0, 0], [0]),  # The game is over before it joins.
    ],
)
def test_agents_that_join_and_leave(form, me, observations, rewards):
    env = AgainstOpponents(form(Shifts(other=(0, 3), me=me)), "me", lambda observation, agent: 0)
    for _ in range(2):
        assert played(env, lambda *_: 0, 0) == (observations, rewards, [True, False])
        with pytest.raises(gymnasium.error.ResetNeeded):
            env.step(0)


def test_a_game_that_the_opponent_ends_before_the_first_move():
    class NoCorners(tictactoe.raw_env):
        def observe(self, agent):
            return super().observe(agent) | {"action_mask": np.int8([0, 1, 0, 1, 1, 1, 0, 1, 0])}

    def make():
        return AgainstOpponents(TerminateIllegalWrapper(NoCorners(), -1), "player_2", lambda observation, agent: 0)

    envs = envkit.make_vec(make, backend="dummy")
    envs.reset()
    assert envs.call("action_masks")[0].all()
    _, _, terminations, _, infos = envs.step([4])
    assert terminations[0] and [(episode.r, episode.l) for episode in envkit.finished_episodes(infos)] == [(0, 1)]


def test_masks_from_the_info_reach_both_sides():
    shown = []

    def opponent(observation, agent, info):
        shown.append(info["action_mask"].tolist())
        return 0

    env = AgainstOpponents(Shifts(other=(0, 3), me=(0, 3)), "me", opponent)
    env.reset()
    masks = [env.action_masks().tolist()]
    for _ in range(3):
        env.step(0)
        masks.append(env.action_masks().tolist())
    assert masks == [*shown, [True] * 3] and shown == [[1, 0, 0], [1, 1, 0], [1, 0, 0]]


def test_a_game_without_masks_allows_every_move():
    env = AgainstOpponents(rps.env(), "player_0", Player(0, 3))
    env.reset()
    np.testing.assert_array_equal(env.action_masks(), np.ones(3, bool), strict=True)


def first_free(observation, agent):
    return np.flatnonzero(observation["action_mask"])[0]


def test_the_opponent_is_changed_in_a_vector_env(backend):
    def make():
        return AgainstOpponents(tictactoe.env(), "player_2", first_free)

    with envkit.make_vec(make, 2, backend=backend, workers=2) as envs:
        envs.set_attr("opponent", lambda observation, agent: np.flatnonzero(observation["action_mask"])[-1], indices=1)
        envs.reset()
        envs.step([4, 4])
        assert [np.flatnonzero(~mask).tolist() for mask in envs.call("action_masks")] == [[0, 1, 4], [4, 7, 8]]
        _, rewards, terminations, *_ = envs.step([3, 3])
        assert rewards.tolist() == [-1, -1] and terminations.all()


@pytest.mark.parametrize(
    ("make", "agent", "moves"),
    [
        (tictactoe.env, "player_1", None),
        (connect_four.env, "player_1", None),
        (simple_tag.parallel_env, "agent_0", 5),
        (partial(Shifts, other=(0, 3), me=(0, 3)), "me", 2),
    ],
)
def test_a_snapshot_holds_the_game_and_the_opponent(make, agent, moves):
    env, other = (envkit.make_env(lambda: AgainstOpponents(make(), agent, Player(0, moves))) for _ in range(2))
    env.reset(seed=0)
    env.step(1)
    envkit.restore(other, pickle.loads(pickle.dumps(envkit.snapshot(env))))
    move = np.flatnonzero(env.unwrapped.action_masks())[-1]
    assert data_equivalence(other.step(move)[:4], env.step(move)[:4], exact=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"env": tictactoe.env}, "Call it"),
        ({"env": gymnasium.make("CartPole-v1")}, "must be a PettingZoo"),
        ({"agent": "player_0"}, r"\['player_1', 'player_2'\], not 'player_0'"),
        ({"opponent": "random"}, "opponent must be a function"),
        ({"opponent": lambda observation, agent: None}, "returned None for 'player_1'"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        AgainstOpponents(**{"env": tictactoe.env(), "agent": "player_2", "opponent": first_free} | arguments).reset()


def test_the_self_play_example_runs(monkeypatch, capsys):
    script = str(Path(__file__).parents[2] / "examples" / "self_play.py")
    monkeypatch.setattr(sys, "argv", [script, "200"])
    runpy.run_path(script, run_name="__main__")
    shares = re.search(r"in 20 games: won (.*)%, drew (.*)%, lost (.*)%", capsys.readouterr().out).groups()
    assert sum(map(float, shares)) == 100
