"""`envkit bench`: the back ends and the installed peers, side by side."""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from envkit import atari
from envkit.atari.screens import installed_kernel
from envkit.bench import contenders as peers
from envkit.bench.race import race
from envkit.checks import positive_number, whole_number
from envkit.cli.env_options import add_extension_arguments, import_modules
from envkit.make import make_env, make_vec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("id", metavar="ID", help="a Gymnasium id, module:Id-v0, or an Atari game")
    add("-n", type=int, default=8, help="envs (default: 8)")
    add("--atari", choices=("gymnasium", "deepmind"), default="gymnasium", help="the protocol, which decides the peers")
    add_extension_arguments(parser)
    add("--rounds", type=int, default=10, help="turns for each contender (default: 10)")
    add("--turn-seconds", type=float, default=0.3, metavar="S", help="the length of envkit's turn (default: 0.3)")


def run(args: argparse.Namespace) -> None:
    rounds, seconds = whole_number("--rounds", args.rounds), positive_number("--turn-seconds", args.turn_seconds)
    n, options = whole_number("-n", args.n), {"seed": 0, "atari": args.atari, "wrappers": args.wrappers or ()}
    with ExitStack() as stack:
        field = {}
        for backend in ("auto", "subproc", "dummy"):
            envs = stack.enter_context(make_vec(args.id, n, backend=backend, **options))
            field[f"envkit {backend}"] = peers.lock_step(envs)
        for name, build in _peers(args).items():
            try:
                field[name] = peers.lock_step(build())
                stack.callback(field[name].close)
            except (ImportError, LookupError) as error:
                print(f"Left out: {name} ({error})")
        if atari.find_game(args.id) is not None and installed_kernel() is None:
            print("envkit runs without its compiled kernel: it was installed with no C compiler, or is not exact here.")
        result = race(field, envs.action_space.sample, args.n, rounds, seconds)
    print(f"{args.id}, n={args.n}: medians of {rounds} rounds, with quartiles")
    print(f"{'':26}{'steps/s':>10}   envkit auto is")
    for name in field:
        ratio = "" if name == "envkit auto" else result.describe("envkit auto", name)
        print(f"{name:26}{result.speed(name):>10,.0f}   {ratio}".rstrip())


def _peers(args: argparse.Namespace) -> dict[str, Callable[[], Any]]:
    id, n, is_game = args.id, args.n, atari.find_game(args.id) is not None
    if args.wrappers:  # Only Gymnasium's vector envs can take them. They step the very envs that envkit does.
        builders = [partial(_make, args.imports, id, rank, args.atari, args.wrappers) for rank in range(n)]
        return {f"Gymnasium {kind.__name__}": partial(kind, builders) for kind in (AsyncVectorEnv, SyncVectorEnv)}
    if is_game and args.atari == "deepmind":
        return {"SB3 SubprocVecEnv": partial(peers.sb3_envs, id, n)}
    return {  # Gymnasium's forks, so it comes before the peers that start threads.
        "Gymnasium AsyncVectorEnv": partial(peers.gymnasium_envs, id, n, asynchronous=True),
        "Gymnasium SyncVectorEnv": partial(peers.gymnasium_envs, id, n, asynchronous=False),
        "EnvPool": partial(peers.envpool_envs, id, n),
        **({"ALE AtariVectorEnv": partial(peers.ale_envs, id, n)} if is_game else {}),
    }


def _make(modules: list[str], id: str, rank: int, protocol: Any, wrappers: list[Any]) -> Any:
    import_modules(modules)  # Gymnasium's workers know nothing of `--import` where they are not forked.
    return make_env(id, 0, rank=rank, atari=protocol, wrappers=wrappers, monitor=False)
