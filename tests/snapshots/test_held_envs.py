"""PettingZoo's envs, held by a Gymnasium env."""

import threading

import gymnasium
import numpy as np
import pytest
from gymnasium.utils import EzPickle

import envkit
from envkit.testing import check_snapshot
from tests.snapshots.replaying import started

pettingzoo = pytest.importorskip("pettingzoo")
spread = pytest.importorskip("mpe2.simple_spread_v4")
tictactoe = pytest.importorskip("pettingzoo.classic.tictactoe.tictactoe")


class Team(gymnasium.Env):
    """Every agent of a parallel env takes the one action."""

    action_space, observation_space = gymnasium.spaces.Discrete(5), gymnasium.spaces.Dict()

    def __init__(self, game):
        self.game = game

    def reset(self, *, seed=None, options=None):
        return self.game.reset(seed=seed)[0], {}

    def step(self, action):
        observations, rewards, *_ = self.game.step(dict.fromkeys(self.game.agents, action))
        return observations, sum(rewards.values()), not self.game.agents, False, {}


class Turns(Team):
    def reset(self, *, seed=None, options=None):
        self.game.reset(seed=seed)
        return self.game.last()[0], {}

    def step(self, action):
        legal = np.flatnonzero(self.game.last()[0]["action_mask"])
        self.game.step(legal[action % len(legal)])
        return self.game.last()


def test_simple_spread():
    check_snapshot(lambda: Team(spread.parallel_env(max_cycles=6)), 15)


def test_noisy_particles_replay():
    def make():
        game = spread.parallel_env(max_cycles=6)
        game.unwrapped.world.agents[0].u_noise = 0.5
        return Team(game)

    check_snapshot(lambda: envkit.make_env(make), 8)


def test_tic_tac_toe():
    check_snapshot(lambda: Turns(tictactoe.env()), 25)


def test_the_render_mode_may_differ():
    shown, hidden, new = (Team(spread.parallel_env(render_mode=mode)) for mode in ("rgb_array", None, "rgb_array"))
    frame = started(shown).game.render()
    envkit.restore(hidden, envkit.snapshot(shown))
    envkit.restore(new, envkit.snapshot(hidden))
    np.testing.assert_array_equal(new.game.render(), frame)
    assert hidden.game.unwrapped.render_mode is None


def test_another_game_is_refused():
    state = envkit.snapshot(Team(spread.parallel_env(local_ratio=0.2)))
    with pytest.raises(envkit.SnapshotError, match="local_ratio"):
        envkit.restore(Team(spread.parallel_env(local_ratio=0.3)), state)


class Counting(pettingzoo.ParallelEnv, EzPickle):
    def __init__(self):
        EzPickle.__init__(self)
        self.lock, self.t = threading.Lock(), 0


def test_a_held_env_is_refused_by_name_and_has_the_same_hooks():
    with pytest.raises(envkit.SnapshotError, match=r"Counting\.lock"):
        envkit.snapshot(Team(Counting()))
    ignoring = type("Ignoring", (Counting,), {"envkit_ignores": ("lock",)})
    env, new = Team(ignoring()), Team(ignoring())
    env.game.t, game = 4, new.game
    envkit.restore(new, envkit.snapshot(env))
    assert new.game is game and game.t == 4


def test_one_that_is_replaced_as_the_env_runs_is_refused():
    class Rebuilding(Team):
        def reset(self, **options):
            self.game = spread.parallel_env()
            return super().reset(**options)

    with pytest.raises(envkit.SnapshotError, match=r"Rebuilding\.game.*come back fresh"):
        envkit.snapshot(started(Rebuilding(None)))
