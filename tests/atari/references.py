"""Playing a protocol in lockstep with its published reference and with its plain twin.

The tests use this on a few games, and benchmarks/all_games.py on all of them.
"""

import pickle
import re
from collections import Counter

import ale_py
import gymnasium
import numpy as np
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation

import envkit
from envkit.atari import build, find_game
from envkit.atari.starts import REPAINT
from envkit.snapshots import ale_state
from envkit.wrappers import Monitor

ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)


def make(game, atari="deepmind", **options):
    game = "blackjack" if game == "Blackjack" else game  # With a capital, that is Gymnasium's card game.
    return build(find_game(game), atari, **{"monitor": Monitor, **options})


def assert_same(ours, theirs):
    """Two results of step, or of reset, are equal in values and types, apart from the clock."""

    def timeless(info):
        return {**info, "episode": {**info["episode"], "t": 0}} if "episode" in info else info

    np.testing.assert_array_equal(ours[0], theirs[0], strict=True)
    assert ours[1:-1] == theirs[1:-1]
    assert list(map(type, ours)) == list(map(type, theirs))
    assert timeless(ours[-1]) == timeless(theirs[-1])


class Twins:
    """The fused env and the chain of readable wrappers, used as one env. Every call asserts that they agree."""

    def __init__(self, game, atari, **options):
        self.fused, self.chain = (make(game, atari, fused=fused, **options) for fused in (True, False))
        self.action_space = self.fused.action_space
        assert self.fused.observation_space == self.chain.observation_space

    def reset(self, seed=None):
        return self._agreed(self.fused.reset(seed=seed), self.chain.reset(seed=seed))

    def step(self, action):
        return self._agreed(self.fused.step(action), self.chain.step(action))

    def detour(self):
        """Take the fused env alone elsewhere, and bring it back with a snapshot."""
        state = pickle.dumps(envkit.snapshot(self.fused))
        for look in (True, False):  # The screen is painted only if someone looks before the next step.
            self.fused.reset()
            for _ in range(5):
                self.fused.step(self.action_space.n - 1)
            envkit.restore(self.fused, pickle.loads(state))
            if look:
                np.testing.assert_array_equal(*(env.unwrapped.ale.getScreenRGB() for env in (self.fused, self.chain)))

    def _agreed(self, ours, theirs):
        assert_same(ours, theirs)
        return ours


def set_setting(env, name, value):
    ale = env.unwrapped.ale
    {bool: ale.setBool, int: ale.setInt, float: ale.setFloat, str: ale.setString}[type(value)](name, value)


def random_actions(env, steps, seed=0):
    return np.random.default_rng(seed).integers(env.action_space.n, size=steps)


def play_twins(twins, steps, seed=0):
    """Play at random, and count what happened."""
    seen = Counter(steps=steps)
    twins.reset(seed=seed)
    for action in random_actions(twins, steps, seed):
        *_, terminated, truncated, info = twins.step(action)
        if terminated or truncated:
            seen[_ending(truncated, info)] += 1
            twins.reset()
    return seen


def play_from_seeds(game, atari, steps):
    """Hold seeded resets after play, a lost life and a restore equal to those that load the cartridge."""
    twins, seen = Twins(game, atari), Counter(loads=0)
    console, load = twins.fused.unwrapped, twins.fused.unwrapped.load_game
    console.load_game = lambda: (load(), seen.update(loads=1))
    for seed in (1, 2):
        twins.reset(seed=seed)
        ours, theirs = (ale_state.clone(env.unwrapped.ale, sticky=True) for env in (twins.fused, twins.chain))
        assert ours == theirs
        for action in random_actions(twins, 10, seed):
            twins.step(action)
        for action in random_actions(twins, steps) if seed == 1 else ():  # Only one of them has this past.
            if any(twins.fused.step(action)[2:4]):
                break
        if game != "MiniatureGolf":
            envkit.restore(twins.fused, envkit.snapshot(twins.fused))
    return seen


def play_against_sb3(game, steps, seed=0, **env_kwargs):
    """Hold `deepmind` equal to Stable-Baselines3, and count what happened."""
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    plain = {"frameskip": 1, "repeat_action_probability": 0.0, **env_kwargs}
    theirs = VecFrameStack(make_atari_env(f"ALE/{game}-v5", seed=seed, env_kwargs=plain), 4)
    ours, seen, scores = Twins(game, "deepmind", env_kwargs=env_kwargs), Counter(steps=steps), []
    np.testing.assert_array_equal(ours.reset(seed=seed)[0], theirs.reset()[0].transpose(2, 0, 1))
    for action in random_actions(ours, steps, seed):
        observation, reward, terminated, truncated, info = ours.step(action)
        (their_observation,), (their_reward,), (done,), (their_info,) = theirs.step([action])
        assert (reward, terminated or truncated) == (their_reward, done)
        assert all(info[key] == their_info[key] for key in ("lives", "episode_frame_number", "frame_number"))
        if done:
            seen[_ending(truncated, info)] += 1
            assert their_info["TimeLimit.truncated"] == (truncated and not terminated)
            frames = 3 if "episode" in info else 4  # Their last frame of a game is stale.
            last = their_info["terminal_observation"].transpose(2, 0, 1)
            np.testing.assert_array_equal(observation[:frames], last[:frames])
            observation, reset_info = ours.reset()
            scores += [each["episode"]["r"] for each in (info, reset_info) if "episode" in each]
            seen["ends in a reset"] += "episode" in reset_info
        np.testing.assert_array_equal(observation, their_observation.transpose(2, 0, 1))
    assert scores == theirs.env_method("get_episode_rewards")[0]
    return seen


def play_against_gymnasium(game, atari, steps, seed=0, detour_at=None, **env_kwargs):
    """Hold `gymnasium` or `machado` equal to Gymnasium's wrappers, and count what happened."""
    machado = atari == "machado"
    plain = {"frameskip": 1, "repeat_action_probability": 0.25 * machado, "full_action_space": machado, **env_kwargs}
    theirs = AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", **plain), noop_max=0 if machado else 30)
    theirs = FrameStackObservation(theirs, 4)
    ours, seen = Twins(game, atari, env_kwargs=env_kwargs), Counter(steps=steps)
    assert (ours.fused.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    first = theirs.reset(seed=seed)
    del first[1]["seeds"]
    assert_same(ours.reset(seed=seed), first)
    lives = theirs.unwrapped.ale.lives()
    for step, action in enumerate(random_actions(ours, steps, seed)):
        if step == detour_at:
            ours.detour()
            seen["snapshots"] += 1
        result, their_result = ours.step(action), theirs.step(action)
        observation, _, terminated, truncated, info = result
        if terminated or truncated:
            seen[_ending(truncated, info)] += 1
            del info["episode"]
            assert_same((observation[:3], *result[1:]), (their_result[0][:3], *their_result[1:]))
            assert_same(ours.reset(), theirs.reset())
        else:
            assert_same(result, their_result)
            seen["lost lives"] += info["lives"] < lives
        lives = theirs.unwrapped.ale.lives()
    return seen


def _ending(truncated, info):
    return "truncations" if truncated else "game ends" if "episode" in info else "lost lives"


def starts_the_same(game):
    """Whether a restored start of `game` cannot be told from a real one, whatever the console did before.

    A reset takes over the RAM and draws one of 75 timer values, so it is tried after real play and with every timer
    value on scrambled RAM. Then each recorded start is restored after play, and must give the real screens.
    """
    env = gymnasium.make(f"ALE/{game}-v5", repeat_action_probability=0.0).unwrapped
    ale, rng = env.ale, np.random.default_rng(0)
    if re.search(rb"Cartridge(\w+)", ale_state.clone(ale).chips)[1] not in (b"2K", b"4K", b"F8", b"F6"):
        return False  # The other kinds have memory of their own, which this does not scramble.

    def play(frames):
        for action in rng.integers(env.action_space.n, size=frames // 8).repeat(8):
            ale.act(env._action_set[action], 1.0)

    def look():
        return ale_state.clone(ale).comparable(), ale.getScreen().tobytes(), ale.lives()

    ale.reset_game()
    states, looks = [ale.cloneState()], [look()]
    for _ in range(32 + REPAINT):
        ale.act(0)
        states.append(ale.cloneState())
        looks.append(look())
    for frames in (40, 400, 1600):
        play(frames)
        ale.reset_game()
        if look() != looks[0]:
            return False
    for timer, generator in enumerate(_timer_generators()):
        ale_state.restore(ale, ale_state.clone(ale)._replace(console=generator))
        for address, value in enumerate([0] * 128 if timer == 0 else rng.integers(256, size=128).tolist()):
            ale.setRAM(address, 255 if timer == 1 else value)
        ale.reset_game()
        if look() != looks[0]:
            return False
    for noops in range(32):
        play(48)
        ale.restoreState(states[noops])
        for frame in range(1, REPAINT + 2):
            ale.act(0)
            if frame >= REPAINT and noops + frame < len(looks) and look() != looks[noops + frame]:
                return False
    return True


def _timer_generators():
    """Mersenne Twister states whose next draws take each value modulo 75."""
    found, word = {}, 0
    while len(found) < 75:
        words, twister = [0] * 397 + [word] * 227, np.random.MT19937()
        twister.state = {"bit_generator": "MT19937", "state": {"key": np.array(words, np.uint32), "pos": 624}}
        found[twister.random_raw() % 75] = " ".join(map(str, [*words, 624])).encode()
        word += 1
    return found.values()
