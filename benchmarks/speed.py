"""The speed tables of docs/performance.md. Run it with nothing else running.

    python benchmarks/speed.py atari deepmind other ...

It needs the test extra and envpool. `ray` starts a local cluster, so run that table alone, as docs/ray.md describes.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
import numpy as np

import envkit
from envkit.bench.contenders import (
    ale_envs,
    emulator_limit,
    envpool_envs,
    first_ready,
    gymnasium_envs,
    lock_step,
    sb3_envs,
    stepping_limit,
)
from envkit.bench.race import Contender, Result, race
from envkit.testing.envs import Count

GAMES = [
    "MsPacman",
    "SpaceInvaders",
    "Seaquest",
    "BeamRider",
    "Qbert",
    "Enduro",
    "Asterix",
    "Boxing",
    "Freeway",
    "MontezumaRevenge",
]
ROUNDS = 60


def run(
    id: Any, n: int, builders: dict[str, Callable[[], Contender]], turn_seconds: float = 0.4, repeats: int = 1
) -> Result:
    with envkit.make_env(id) as env:
        space = gymnasium.vector.utils.batch_space(env.action_space, n)
    space.seed(0)
    with ExitStack() as stack:
        field = {}
        for name, build in builders.items():
            field[name] = build()
            stack.callback(field[name].close)
        return race(field, space.sample, n, ROUNDS * repeats, turn_seconds)


def stepping(build: Callable[..., Any], *args: Any, think: Any = None, **options: Any) -> Callable[[], Contender]:
    return lambda: lock_step(build(*args, **options), think)


def ours(id: Any, n: int, **options: Any) -> Callable[[], Contender]:
    return stepping(envkit.make_vec, id, n, seed=0, **{"atari": "gymnasium"} | options)


def cpp(game: str, n: int, think: Any = None) -> dict[str, Callable[[], Contender]]:
    return {"ALE": stepping(ale_envs, game, n, think=think), "EnvPool": stepping(envpool_envs, game, n, think=think)}


@contextmanager
def table(*columns: str) -> Iterator[Callable[..., None]]:
    def row(*cells: Any) -> None:
        print(
            "| " + " | ".join(f"{cell:,.0f}" if isinstance(cell, float) else str(cell) for cell in cells),
            "|",
            flush=True,
        )

    row(*columns)
    print("|---" * len(columns) + "|")
    yield row
    print()


def against(result: Result, peers: Sequence[str], name: str = "envkit") -> tuple[Any, ...]:
    peer = result.hardest(name, peers)
    return result.speed(name), peer, result.speed(peer), result.describe(name, peer)


AGAINST = ("Steps/s", "Faster peer", "Its steps/s", "Ratio")


def share(result: Result) -> str:
    return f"{result.ratio('envkit', 'limit')[1]:.0%}"


def atari(cases: Sequence[tuple[str, int]] = (("Breakout", 8), ("Pong", 8), ("Breakout", 32))) -> None:
    with table("Game", "n", *AGAINST, "Of the limit") as row:
        for game, n in cases:
            result = run(game, n, {"envkit": ours(game, n), **cpp(game, n), "limit": partial(emulator_limit, game, n)})
            row(game, n, *against(result, ["ALE", "EnvPool"]), share(result))


def games() -> None:
    atari([(game, 8) for game in GAMES])


def deepmind() -> None:
    from envkit.adapters import to_sb3

    field = {
        "envkit": ours("Breakout", 8, atari="deepmind"),
        "to_sb3": stepping(lambda: to_sb3(envkit.make_vec("Breakout", 8, seed=0))),
        "SB3": stepping(sb3_envs, "Breakout", 8),
        "limit": partial(emulator_limit, "Breakout", 8),
    }
    result = run("Breakout", 8, field)
    with table("Through", *AGAINST, "Of the limit") as row:
        for name in ("envkit", "to_sb3"):
            row(name, *against(result, ["SB3"], name), f"{result.ratio(name, 'limit')[1]:.0%}")


def other() -> None:
    def recording(id: str, n: int) -> Any:
        """SyncVectorEnv with the work that our defaults add: episode statistics and final observations."""
        wrappers = [gymnasium.wrappers.RecordEpisodeStatistics]
        return gymnasium.make_vec(id, n, "sync", {"autoreset_mode": "SameStep"}, wrappers)

    further = ("recording Sync", "EnvPool", "NumPy")
    with table("Env", "n", *AGAINST, "The limit's ratio", *(f"Against {name}" for name in further)) as row:
        for id, n in (("CartPole-v1", 8), ("CartPole-v1", 64), ("HalfCheetah-v5", 8)):
            field = {
                "envkit": ours(id, n),
                "Async": stepping(gymnasium_envs, id, n, asynchronous=True),
                "Sync": stepping(gymnasium_envs, id, n, asynchronous=False),
                "recording Sync": stepping(recording, id, n),
                "EnvPool": stepping(envpool_envs, id, n),
                "limit": partial(stepping_limit, id, n),
            }
            if gymnasium.spec(id).vector_entry_point:
                field["NumPy"] = stepping(gymnasium.make_vec, id, n, vectorization_mode="vector_entry_point")
            result = run(id, n, field, turn_seconds=0.1)
            ratios = [result.describe("envkit", name) if name in field else "" for name in further]
            limit = against(result, ["Sync", "Async"], "limit")[-1]
            row(id, n, *against(result, ["Sync", "Async"]), limit, *ratios)


def scaling() -> None:
    """Every size plays the same number of env steps in a turn, so a ratio of 1 means that cost grows as n does."""

    def sized(id: str, n: int) -> Contender:
        inner = ours(id, n)()
        return Contender(lambda actions: inner.play(np.reshape(actions, (-1, n))), inner.close)

    sizes = (8, 32, 128, 512)
    with table("Env", *(f"n={n}" for n in sizes)) as row:
        for id in ("Breakout", "CartPole-v1"):
            result = run(id, 512, {str(n): partial(sized, id, n) for n in sizes}, turn_seconds=0.5)
            row(id, *(f"{result.speed(str(n)):,.0f} ({result.ratio(str(n), '8')[1]:.2f}x)" for n in sizes))


def policy() -> None:
    """A torch network runs on the observations between steps."""
    import torch
    from torch import nn

    convolutions = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    cnn = nn.Sequential(*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))
    mlp = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))

    def think(network: nn.Module, spent: list[float], observations: np.ndarray) -> None:
        start = time.perf_counter()
        with torch.no_grad():
            torch.distributions.Categorical(logits=network(torch.as_tensor(observations).float() / 255)).sample()
        spent.append(time.perf_counter() - start)

    cases = itertools.product((("Breakout", cnn), ("HalfCheetah-v5", mlp)), (torch.get_num_threads(), 1))
    with table("Env", "torch threads", *AGAINST, "Policy's time, against no workers") as row:
        for (id, network), threads in cases:
            torch.set_num_threads(threads)
            beside, alone, untimed = [], [], partial(think, network, [])
            sync = {"Sync": stepping(gymnasium_envs, id, 8, asynchronous=False, think=untimed)}
            peers = cpp(id, 8, untimed) if network is cnn else sync
            field = {
                "envkit": ours(id, 8, think=partial(think, network, beside)),
                "dummy": ours(id, 8, backend="dummy", think=partial(think, network, alone)),
            }
            result = run(id, 8, field | peers)
            row(id, threads, *against(result, list(peers)), f"{np.median(beside) / np.median(alone):.2f}x")


def checks() -> None:
    """The price of checking actions and observations, of `timeout` with restarts, and of the whole vector env."""

    def unchecked() -> Contender:
        envs = envkit.make_vec("Breakout", 8, seed=0, atari="gymnasium", backend="dummy")
        buffers = envs._crew.buffers
        rows = buffers.actions.arrays[0].view(np.int64)[:, 0]
        buffers.observations.write = buffers.observations.arrays[0].__setitem__
        buffers.actions.write = lambda actions, _: rows.__setitem__(..., actions) or (rows.dtype.char, None)
        envs._check_open = lambda: None
        return lock_step(envs)

    def bare_loop() -> Contender:
        envs = [envkit.make_env("Breakout", 0, rank, atari="gymnasium").env for rank in range(8)]
        for rank, env in enumerate(envs):
            env.reset(seed=envkit.make.recipe.seeds_for(0, rank)[0])

        def play(actions: Sequence[Any]) -> None:
            for batch in actions:
                results = [env.step(action) for env, action in zip(envs, batch, strict=True)]
                np.stack([env.reset()[0] if any(one[2:4]) else one[0] for env, one in zip(envs, results, strict=True)])

        return Contender(play, lambda: None)

    field = {
        "dummy": ours("Breakout", 8, backend="dummy"),
        "dummy without its checks": unchecked,
        "a bare loop": bare_loop,
        "subproc with timeout and restart": ours("Breakout", 8, backend="subproc", timeout=10, on_error="restart"),
        "subproc": ours("Breakout", 8, backend="subproc"),
    }
    result, names = run("Breakout", 8, field, turn_seconds=0.1, repeats=4), list(field)  # The gaps are small.
    with table("Checked", "Against", "Ratio") as row:
        for name, plain in (names[:2], names[3:], (names[0], names[2])):
            low, middle, high = result.ratio(name, plain)
            row(name, plain, f"{middle:.3f}x ({low:.3f}-{high:.3f})")


def kernel() -> None:
    """In one process, because that is where the kernel can be hidden."""

    def without(game: str) -> Contender:
        with mock.patch("envkit.atari.kernel.installed_kernel", return_value=None):
            return ours(game, 8, backend="dummy")()

    with table("Game", "With the kernel, against NumPy") as row:
        for game in ("Breakout", "Pong", "BeamRider"):
            result = run(game, 8, {"envkit": ours(game, 8, backend="dummy"), "NumPy": partial(without, game)}, 0.2)
            row(game, result.describe("envkit", "NumPy"))


class Uneven(Count):
    """One step in twenty takes 50 times longer. It either computes or, like a remote simulator, waits."""

    def __init__(self, waits: bool = False) -> None:
        super().__init__(1000)
        self.waits = waits

    def step(self, action: int) -> Any:
        seconds = 0.0004 * (50 if self.np_random.random() < 1 / 20 else 1)
        if self.waits:
            time.sleep(seconds)
        else:
            until = time.process_time() + seconds
            while time.process_time() < until:
                pass
        return super().step(action)


class AlePool:
    """ale-py's asynchronous mode in the pool's terms. It takes actions only for the batch that it last returned."""

    def __init__(self, game: str, n: int, batch_size: int) -> None:
        self.envs, self.batch_size = ale_envs(game, n, batch_size=batch_size), batch_size
        self.envs.reset()

    def play(self, actions: Sequence[Any]) -> None:
        for batch in np.reshape(actions, (-1, self.batch_size)):
            self.envs.send(batch)
            self.envs.recv()


def pool() -> None:
    def ours_pooled(id: Any, **options: Any) -> Callable[[], Contender]:
        return lambda: first_ready(envkit.make_pool(id, 16, 8, seed=0, atari="gymnasium", **options), 16, 8)

    def ale() -> Contender:
        envs = AlePool("Breakout", 16, 8)
        return Contender(envs.play, envs.envs.close)

    with table("Pool of 16, batch 8", *AGAINST) as row:
        field = {
            "envkit": ours_pooled("Breakout"),
            "ALE": ale,
            "EnvPool": lambda: first_ready(envpool_envs("Breakout", 16, batch_size=8), 16, 8),
        }
        row("Breakout", *against(run("Breakout", 16, field), ["ALE", "EnvPool"]))
        for waits, workers in ((False, 2), (True, 2), (True, 4), (True, 8)):
            options = {"workers": workers, "backend": "subproc", "env_kwargs": {"waits": waits}}
            field = {"envkit": ours_pooled(Uneven, **options), "lock-step": ours(Uneven, 16, **options)}
            name = f"Uneven steps that {'wait' if waits else 'compute'}, {workers} workers"
            row(name, *against(run(Uneven, 16, field, turn_seconds=0.8), ["lock-step"]))


def caller() -> None:
    """The caller's own CPU time for a vector step. The cases tell the cost of an env from that of a worker."""
    cases = [(32, 2), (32, 8), (128, 8)]
    with table("Env", *(f"n={n}, {workers} workers" for n, workers in cases)) as row:
        for id in ("Breakout", "HalfCheetah-v5"):
            microseconds = []
            for n, workers in cases:
                with envkit.make_vec(id, n, seed=0, backend="subproc", workers=workers) as envs:
                    contender, actions = lock_step(envs), [envs.action_space.sample() for _ in range(100)]
                    start = time.thread_time()
                    contender.play(actions)
                    microseconds.append((time.thread_time() - start) / len(actions) * 1e6)
            row(id, *microseconds)


def ray() -> None:
    field = {"envkit": ours("Breakout", 32, backend="ray"), "subproc": ours("Breakout", 32, backend="subproc")}
    with table("Ray", *AGAINST) as row:
        row("Breakout, n=32", *against(run("Breakout", 32, field), ["subproc"]))


if __name__ == "__main__":
    makers = atari, games, deepmind, other, scaling, policy, checks, kernel, pool, caller, ray
    tables = {make.__name__: make for make in makers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    ROUNDS = arguments.rounds
    for chosen in arguments.tables:
        tables[chosen]()
