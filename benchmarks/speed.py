"""The speed tables of docs/performance.md. Run it with nothing else running.

    python benchmarks/speed.py atari deepmind other ...

It needs the test extra. `ray` starts a local cluster, so run that table alone, as docs/ray.md describes.
"""

import argparse
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
from contenders import emulator_limit, first_ready

import envkit
from envkit.bench.contenders import ale_envs, envpool_envs, gymnasium_envs, lock_step, sb3_envs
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
ROUNDS = 30


def run(
    id: Any, n: int, builders: dict[str, Callable[[], Contender]], turn_seconds: float = 0.2, repeats: int = 1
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


def gymnasiums(make: Any, n: int, think: Any = None) -> dict[str, Callable[[], Contender]]:
    kinds = {"Async": gymnasium.vector.AsyncVectorEnv, "Sync": gymnasium.vector.SyncVectorEnv}
    return {name: stepping(kind, [make] * n, think=think) for name, kind in kinds.items()}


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


class Own(gymnasium.Env):
    """A user's own env, with two numbers in its info. A step computes for `seconds`, and an episode has about 300."""

    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, seconds: float, shape: tuple[int, ...] = (16,), dtype: Any = np.float32) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, shape, dtype)
        self.seconds, self.picture = seconds, np.zeros(shape, dtype)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(200))
        return self.picture, {"lives": 5, "frame": 0}

    def step(self, action: int) -> Any:
        self.t += 1
        until = time.thread_time() + self.seconds
        while time.thread_time() < until:
            pass
        return self.picture, 0.0, self.t >= 400, False, {"lives": 5, "frame": self.t}


OTHER = [("CartPole-v1", 8), ("CartPole-v1", 64), ("Pendulum-v1", 16), ("HalfCheetah-v5", 8)]
MORE = [("CartPole-v1", 2), ("CartPole-v1", 4), ("FrozenLake-v1", 16), ("Acrobot-v1", 8), ("LunarLander-v3", 8)]


def other(cases: Sequence[tuple[str, int]] = OTHER) -> None:
    with table("Env", "n", *AGAINST) as row:
        for id, n in cases:
            field = {
                "envkit": ours(id, n),
                "Async": stepping(gymnasium_envs, id, n, asynchronous=True),
                "Sync": stepping(gymnasium_envs, id, n, asynchronous=False),
            }
            row(id, n, *against(run(id, n, field, turn_seconds=0.05), ["Sync", "Async"]))


def more() -> None:
    other([*MORE, ("Hopper-v5", 4), ("Ant-v5", 32)])


def rewritten() -> None:
    """Simulators that were rewritten in C++ or NumPy."""
    with table("Env", "n", "Against EnvPool", "Against Gymnasium's NumPy version") as row:
        for id, n in (("CartPole-v1", 64), ("HalfCheetah-v5", 8)):
            field = {"envkit": ours(id, n), "EnvPool": stepping(envpool_envs, id, n)}
            if gymnasium.spec(id).vector_entry_point:
                field["NumPy"] = stepping(gymnasium.make_vec, id, n, vectorization_mode="vector_entry_point")
            result = run(id, n, field, turn_seconds=0.05)
            row(id, n, *(result.describe("envkit", name) if name in field else "" for name in ("EnvPool", "NumPy")))


def own() -> None:
    with table("A step takes", "Back end", *AGAINST) as row:
        for microseconds, backends in ((100, ("subproc", "auto")), (5, ("auto",))):
            make = partial(Own, microseconds / 1e6)
            field = {name: ours(make, 8, backend=name) for name in backends}
            result = run(make, 8, field | {"Sync": stepping(gymnasium.vector.SyncVectorEnv, [make] * 8)}, 0.05)
            for name in backends:
                row(f"{microseconds} µs", name, *against(result, ["Sync"], name))


def sb3() -> None:
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    from envkit.adapters import to_sb3

    def adapted(id: str, normalize: bool) -> Any:
        return to_sb3(envkit.make_vec(id, 8, seed=0, normalize=normalize))

    def theirs(id: str, normalize: bool) -> Any:
        return VecNormalize(make_vec_env(id, 8, seed=0)) if normalize else make_vec_env(id, 8, seed=0)

    with table("Env", "Normalised", *AGAINST) as row:
        for case in (("CartPole-v1", False), ("HalfCheetah-v5", True)):
            result = run(case[0], 8, {"envkit": stepping(adapted, *case), "SB3": stepping(theirs, *case)}, 0.05)
            row(case[0], "yes" if case[1] else "no", *against(result, ["SB3"]))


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


def cores() -> None:
    """The same work on 2, 4, 8 and more of this machine's CPUs, each against the faster peer there. Needs Linux."""
    allowed = sorted(os.sched_getaffinity(0))
    counts = [2**power for power in range(1, len(allowed).bit_length())]

    slow, fast, pole = partial(Own, 1e-3), partial(Own, 1e-4), partial(gymnasium.make, "CartPole-v1")
    cases = {
        "Breakout, against ALE": (
            "Breakout",
            64,
            lambda count: {"ALE": stepping(ale_envs, "Breakout", 64, num_threads=count)},
        ),
        "Own env, 1 ms a step": (slow, 64, lambda _: gymnasiums(slow, 64)),
        "Own env, 100 µs a step": (fast, 64, lambda _: gymnasiums(fast, 64)),
        "CartPole-v1": ("CartPole-v1", 256, lambda _: {"Sync": gymnasiums(pole, 256)["Sync"]}),
    }
    with table("Work", "n", *(f"{count} CPUs" for count in counts)) as row:
        for name, (id, n, peers) in cases.items():
            cells = []
            for count in counts:
                os.sched_setaffinity(0, allowed[:count])
                result = run(id, n, {"envkit": ours(id, n), **peers(count)}, 0.1 if id == "Breakout" else 0.03)
                peer = result.hardest("envkit", list(peers(count)))
                cells.append(f"{result.speed('envkit'):,.0f} ({result.ratio('envkit', peer)[1]:.2f}x)")
            row(name, n, *cells)
    os.sched_setaffinity(0, allowed)


def policy() -> None:
    """A torch network runs on the observations between steps."""
    import torch
    from torch import nn

    convolutions = [nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3)]
    cnn = nn.Sequential(*convolutions, nn.ReLU(), nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))
    mlp, tiny, small = (
        nn.Sequential(nn.Linear(size, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 6))
        for size in (17, 4, 16)
    )

    def think(network: nn.Module, spent: list[float], observations: np.ndarray) -> None:
        start = time.perf_counter()
        with torch.no_grad():
            torch.distributions.Categorical(logits=network(torch.as_tensor(observations).float() / 255)).sample()
        spent.append(time.perf_counter() - start)

    networks = ("Breakout", cnn), ("HalfCheetah-v5", mlp), ("CartPole-v1", tiny), (partial(Own, 1e-3), small)
    cases = itertools.product(networks, (torch.get_num_threads(), 1))
    with table("Env", "torch threads", *AGAINST, "Policy's time, against no workers") as row:
        for (id, network), threads in cases:
            torch.set_num_threads(threads)
            beside, alone, untimed = [], [], partial(think, network, [])
            if callable(id):
                peers = gymnasiums(id, 8, untimed)
            elif network is cnn:
                peers = cpp(id, 8, untimed)
            else:
                peers = {"Sync": stepping(gymnasium_envs, id, 8, asynchronous=False, think=untimed)}
            field = {
                "envkit": ours(id, 8, think=partial(think, network, beside)),
                "dummy": ours(id, 8, backend="dummy", think=partial(think, network, alone)),
            }
            result = run(id, 8, field | peers, turn_seconds=0.2 if network is cnn else 0.05)
            name, slowdown = "Own, 1 ms a step" if callable(id) else id, np.median(beside) / np.median(alone)
            row(name, threads, *against(result, list(peers)), f"{slowdown:.2f}x")


def checks() -> None:
    """The price of the whole vector env with its checks, and of `timeout` with restarts."""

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
        "a bare loop": bare_loop,
        "subproc with timeout and restart": ours("Breakout", 8, backend="subproc", timeout=10, on_error="restart"),
        "subproc": ours("Breakout", 8, backend="subproc"),
    }
    result, names = run("Breakout", 8, field, turn_seconds=0.05, repeats=2), list(field)  # The gaps are small.
    with table("Checked", "Against", "Ratio") as row:
        for name, plain in (names[:2], names[2:]):
            low, middle, high = result.ratio(name, plain)
            row(name, plain, f"{middle:.3f}x ({low:.3f}-{high:.3f})")


def kernel() -> None:
    """In one process, because that is where the kernel can be hidden."""

    def without(game: str) -> Contender:
        with mock.patch("envkit.atari.screens.installed_kernel", return_value=None):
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


def ordered() -> None:
    """The policy waits 0.2 ms for each row, as for a GPU."""

    def think(observations: np.ndarray) -> None:
        time.sleep(0.0002 * len(observations))

    def in_two_groups() -> Contender:
        pool = envkit.make_pool("Breakout", 16, 8, seed=0, atari="gymnasium", ordered=True)
        pool.async_reset()
        resting = [pool.recv() for _ in range(2)]

        def play(actions: Sequence[Any]) -> None:
            for batch in np.reshape(actions, (-1, 8)):
                observations, *_, infos = resting.pop(0) if resting else pool.recv()
                think(observations)
                pool.send(batch, infos["env_id"])
            resting.extend(pool.recv() for _ in range(2))

        return Contender(play, pool.close)

    with table("Ordered pool", *AGAINST) as row:
        result = run("Breakout", 16, {"envkit": in_two_groups, "lock-step": ours("Breakout", 16, think=think)})
        row("Breakout, two groups of 8", *against(result, ["lock-step"]))


def caller() -> None:
    """The caller's own CPU time for a step, with Atari-sized observations. It also runs on older releases."""
    with table("Envs", "Workers", "µs") as row:
        for n, workers in ((32, 2), (128, 8), (512, 32)):
            make = partial(Own, 2e-4, (4, 84, 84), np.uint8)
            with envkit.make_vec(make, n, seed=0, backend="subproc", workers=workers) as envs:
                contender, actions = lock_step(envs), [envs.action_space.sample() for _ in range(10)]
                microseconds = []
                for _ in range(9):
                    start = time.thread_time()
                    contender.play(actions)
                    microseconds.append((time.thread_time() - start) / len(actions) * 1e6)
            row(n, workers, float(np.median(microseconds)))


def ray() -> None:
    with table("Env", "n", *AGAINST) as row:
        for id, n in (("Breakout", 32), ("Breakout", 128), ("Ant-v5", 32)):
            result = run(id, n, {"envkit": ours(id, n, backend="ray"), "subproc": ours(id, n, backend="subproc")})
            row(id, n, *against(result, ["subproc"]))


if __name__ == "__main__":
    makers = atari, games, deepmind, other, more, own, sb3, rewritten, scaling, cores, policy, checks, kernel
    makers += pool, ordered, caller, ray
    tables = {make.__name__: make for make in makers}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="+", choices=tables)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    ROUNDS = arguments.rounds
    for chosen in arguments.tables:
        tables[chosen]()
