"""Envs whose snapshots are stored in `samples/layers-v*.pickle.gz`, and which between them have every released layer.

The release of each format wrote its file: run this module as a script, with that code on PYTHONPATH.
"""

import gzip
import pickle
import random
import zlib
from fractions import Fraction
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces

import envkit
from envkit import vec
from envkit import wrappers as w
from envkit.testing.envs import Wander

SAMPLES = Path(__file__).parents[1] / "samples"
PICTURES = spaces.Box(0, 255, (6, 6, 3), np.uint8)


class Keeper(gymnasium.Wrapper):
    """A user's wrapper that holds things of envkit's, whose modules have since moved."""

    bonus = 0

    def __init__(self, env):
        super().__init__(env)
        self.kept = [envkit.EnvError("lost", 1), envkit.set_training]

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + float(self.bonus) + self.kept[0].index, *rest


class Dice(Wander):
    """Draws from the global generators, and holds one."""

    def __init__(self):
        super().__init__()
        self.generator = np.random

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.generator.randn() + random.gauss(0, 1), *rest


def particles():
    from mpe2 import simple_spread_v4

    game = simple_spread_v4.parallel_env(max_cycles=7)
    game.unwrapped.world.agents[0].u_noise = 0.5  # It draws from np.random.
    return game


def one(*wrappers, id=Wander, **options):
    return lambda: envkit.make_env(id, seed=1, wrappers=wrappers, **options)


def many(outer=lambda envs: envs, **options):
    return lambda: outer(envkit.make_vec(Wander, 3, seed=1, backend="dummy", **options))


def from_starts():
    source = Wander()
    source.reset(seed=5), source.action_space.seed(0), source.observation_space.seed(0)
    starts = [(source.step(0)[0], envkit.snapshot(source))[::-1] for _ in range(2)]
    return w.SnapshotStart(Wander(), starts, 0.5)


def with_bonus(envs):
    envs.set_attr("bonus", Fraction(1, 4))
    return envs


BUILDERS = {
    "rewards": one(
        partial(w.DelayedReward, delay=3),
        partial(w.ScaleReward, scale=2),
        partial(w.StepPenalty, penalty=0.5),
        partial(w.TimeLimit, max_episode_steps=6),
        partial(w.TimeLimitPenalty, penalty=1),
        w.TimeObservation,
        w.RecordTrajectory,
    ),
    "observations": one(
        partial(w.MaskObservation, indices=[0]),
        w.RescaleObservation,
        w.Normalize,
        w.Float32,
        w.FrameStack,
        w.ClipReward,
    ),
    "pictures": one(w.ChannelsFirst, w.ScaleFrame, id=partial(Wander, PICTURES)),
    "discrete": one(w.OneHotObservation, w.RescaleAction, id=partial(Wander, spaces.Discrete(5), spaces.Box(0, 2))),
    "starts": one(w.StickyActions, partial(w.RandomStart, max_steps=3), w.RemoveTimeLimit, Keeper),
    "snapshot starts": from_starts,
    "vector": many(normalize=True),
    "vector next step": many(
        lambda envs: vec.VecFrameStack(vec.VecMonitor(envs), 2), autoreset="next_step", monitor=False
    ),
    "vector transform": many(lambda envs: vec.VecTransformObservation(envs, np.negative)),
    "vector restart": many(with_bonus, on_error="restart", wrappers=[Keeper]),
    "atari chain": one(
        w.NoopReset,
        w.MaxAndSkip,
        w.LifeLossPenalty,
        w.EpisodicLife,
        w.FireOnLifeLoss,
        w.FireReset,
        w.WarpFrame,
        id="BreakoutNoFrameskip-v4",
        atari="raw",
    ),
    "atari deepmind": one(id="Breakout", max_episode_steps=70),
    "atari ram": one(id="Breakout", atari="ram", max_episode_steps=70),
}
SINCE_FORMAT_2 = {
    "isolated": one(w.PreviousAction, id=Dice, isolate_rng=True, reset_options={"level": 1}),
    "vector isolated": lambda: envkit.make_vec(Dice, 2, seed=1, backend="dummy", isolate_rng=True),
    "pettingzoo": lambda: envkit.make_vec(particles, 1, seed=1, backend="dummy", isolate_rng=True, max_episode_steps=5),
    "mujoco": one(id="InvertedPendulum-v5"),
}


def builders(version):
    return BUILDERS | SINCE_FORMAT_2 if version > 1 else BUILDERS


def play(env, steps):
    """What each step gave, with pictures as checksums."""
    seen = []
    for _ in range(steps):
        observation, *result, info = env.step(env.action_space.sample())
        if hasattr(env, "num_envs"):
            result.append([(episode.index, episode.r, episode.l) for episode in envkit.finished_episodes(info)])
        else:
            result.append([info["episode"][key] for key in "rl"] if "episode" in info else [])
            result.append(info["trajectory"].rewards if "trajectory" in info else None)
            if result[1] or result[2]:
                result.append(brief(env.reset()[0]))
        seen.append([brief(observation), *result])
    return seen


def brief(observation):
    if isinstance(observation, dict):
        return observation
    return zlib.crc32(observation.tobytes()) if observation.size > 64 else observation


if __name__ == "__main__":
    version, stored = envkit.snapshot(Wander())["version"], {}
    for name, build in builders(version).items():
        with build() as env:
            env.reset(seed=1)
            env.action_space.seed(2)
            play(env, 31)
            stored[name] = envkit.snapshot(env), play(env, 60)
    (SAMPLES / f"layers-v{version}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(stored, 4)))
