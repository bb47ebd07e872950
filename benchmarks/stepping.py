"""Pools, threads, calls and small envs, each beside its fastest peer. Run it with nothing else running.

    python benchmarks/stepping.py [pools pong threads calls grid]

Peers are in envkit's autoreset mode. A ratio is the median over interleaved rounds, with the quartiles in brackets.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import speed
from contenders import first_ready
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import envkit
from envkit.bench.contenders import lock_step
from envkit.bench.race import Contender

Field = dict[str, Callable[[], Contender]]
Row = tuple[str, Any, int, Field, float]  # Its name, the env, n, envkit and then its peers, and the seconds of a turn.


class Plant(gymnasium.Env):
    """A step computes for `computes` seconds and waits for `waits`. An episode has 100 to 300."""

    def __init__(self, computes: float = 0.0, waits: float = 0.0) -> None:
        self.observation_space, self.action_space = spaces.Box(-1, 1, (12,), np.float32), spaces.Discrete(6)
        self.computes, self.waits = computes, waits

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.left, self.state = int(self.np_random.integers(100, 300)), np.zeros(12, np.float32)
        return self.state.copy(), {}

    def step(self, action: int) -> Any:
        until = time.thread_time() + self.computes
        while time.thread_time() < until:
            pass
        if self.waits:
            time.sleep(self.waits)
        self.left -= 1
        self.state[action] = self.left / 300
        return self.state.copy(), 1.0, self.left == 0, False, {"left": self.left}

    def action_masks(self) -> np.ndarray:
        return self.state[:6] < 0.9


class Grid(gymnasium.Env):
    """The grid world of Gymnasium's tutorial, with episodes of at most 20 steps."""

    MOVES = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])

    def __init__(self) -> None:
        self.observation_space = spaces.Dict({key: spaces.Box(0, 7, (2,), np.int64) for key in ("agent", "target")})
        self.action_space = spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.agent, self.target = self.np_random.integers(8, size=(2, 2))
        self.t = 0
        return {"agent": self.agent, "target": self.target}, self.info()

    def step(self, action: int) -> Any:
        self.agent, self.t = np.clip(self.agent + self.MOVES[action], 0, 7), self.t + 1
        found = np.array_equal(self.agent, self.target)
        return {"agent": self.agent, "target": self.target}, float(found), found, self.t == 20, self.info()

    def info(self) -> dict[str, Any]:
        return {"distance": np.abs(self.agent - self.target).sum()}


def ours(id: Any, n: int, play: Callable[[Any], Contender] = lock_step, **options: Any) -> Callable[[], Contender]:
    return lambda: play(envkit.make_vec(id, n, seed=0, **options))


def gymnasiums(make: Any, n: int, play: Callable[[Any], Contender] = lock_step, names: str = "Sync Async") -> Field:
    kinds = {"Sync": SyncVectorEnv, "Async": AsyncVectorEnv}
    build = {name: partial(kinds[name], [make] * n, autoreset_mode=AutoresetMode.SAME_STEP) for name in names.split()}
    return {name: lambda each=each: play(each()) for name, each in build.items()}


def in_halves(id: Any, n: int) -> Contender:
    return first_ready(envkit.make_pool(id, n, n // 2, seed=0, atari="gymnasium"), n, n // 2)


def pools() -> Iterator[Row]:
    cases = ("CartPole", "CartPole-v1", 64), ("HalfCheetah", "HalfCheetah-v5", 16), ("50 µs", partial(Plant, 50e-6), 16)
    for name, id, n in cases:
        yield f"Pool, {name}", id, n, {"envkit": partial(in_halves, id, n), "lock-step": ours(id, n)}, 0.06


def pong() -> Iterator[Row]:
    def ale() -> Contender:
        pool = speed.AlePool("Pong", 16, 8)
        return Contender(pool.play, pool.envs.close)

    yield "Pool, Pong", "Pong", 16, {"envkit": partial(in_halves, "Pong", 16), "ALE, asynchronous": ale}, 0.2


def threads() -> Iterator[Row]:
    short, long = partial(Plant, waits=0.005), partial(Plant, waits=0.05)
    field = {"envkit": ours(short, 32, backend="thread"), **gymnasiums(short, 32, names="Async")}
    yield "Threads, 5 ms waits", short, 32, field, 0.06
    one_wait = Contender(lambda actions: time.sleep(0.05 * len(actions)), lambda: None)
    field = {"envkit": ours(long, 256, backend="thread"), "One wait": lambda: one_wait}
    yield "Threads, 50 ms waits", long, 256, field, 0.1


def calls() -> Iterator[Row]:
    def with_masks(envs: Any) -> Contender:
        return lock_step(envs, lambda _: envs.call("action_masks"))

    make = partial(Plant, 50e-6)
    field = {"envkit": ours(make, 8, with_masks), **gymnasiums(make, 8, with_masks)}
    yield "50 µs, with a call at each step", make, 8, field, 0.05


def grid() -> Iterator[Row]:
    yield "Grid world", Grid, 8, {"envkit": ours(Grid, 8), **gymnasiums(Grid, 8)}, 0.04
    # 256 processes are several times slower than Sync, and slow to start.
    yield "Grid world", Grid, 256, {"envkit": ours(Grid, 256), **gymnasiums(Grid, 256, names="Sync")}, 0.05


def measure(row: Row) -> str:
    name, id, n, field, turn_seconds = row
    result = speed.run(id, n, field, turn_seconds)
    peer = result.hardest("envkit", list(field)[1:])
    speeds = f"{result.speed('envkit'):,.0f} | {peer} | {result.speed(peer):,.0f}"
    return f"| {name} | {n} | {speeds} | {result.describe('envkit', peer)} |"


if __name__ == "__main__":
    tables = {make.__name__: make for make in (pools, pong, threads, calls, grid)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=f"Any of {', '.join(tables)}. Default: all.")
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    speed.ROUNDS = arguments.rounds
    if unknown := set(arguments.tables) - set(tables):
        parser.error(f"there is no table {min(unknown)}")
    print("| Work | n | Steps/s | Against | Its steps/s | Ratio |\n|---|---|---|---|---|---|")
    for chosen in arguments.tables or tables:
        for each in tables[chosen]():
            print(measure(each), flush=True)
