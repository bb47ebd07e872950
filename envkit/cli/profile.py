"""`envkit profile`: the share of a step's time that each layer of an env takes."""

import argparse
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import closing
from functools import partial
from itertools import product
from statistics import median
from time import perf_counter
from timeit import repeat
from typing import Any

import gymnasium

from envkit.checks import positive_number, whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.introspection.layers import layers
from envkit.make import make_env
from envkit.make.probes import attach, watchable

_METHODS = ("step", "reset")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="random steps to time (default: as many as fit in --seconds)")
    add("--seconds", type=float, default=2.0, metavar="S", help="how long to play (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="seeds the env and the actions (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    seconds = positive_number("--seconds", args.seconds)
    most = None if args.steps is None else whole_number("--steps", args.steps)
    with closing(make_env(args.id, args.seed, **env_options(args))) as seeded:
        seeded.reset()
        env = layers(seeded)[1]  # The outermost layer only seeds the first reset, and vector envs do without it.
        _play(env, 3, seconds)  # The very first steps are slow.
        stack = watchable(env)
        clock = _Clock()
        for layer, method in product(stack, _METHODS):
            attach(layer, method, partial(clock.time, (id(layer), method)))
        steps, resets = _play(env, most, seconds)
    overhead = _overhead()
    own = {call: max(0.0, total - clock.spells[call] * overhead) for call, total in clock.seconds.items()}
    spent = [[own.get((id(layer), method), 0.0) * 1e6 / steps for method in _METHODS] for layer in stack]
    names = [type(layer).__name__ for layer in stack]
    if stack[-1] is not env.unwrapped:
        names[-1] += f" + {type(env.unwrapped).__name__}"
    rows = [*zip(names, spent, strict=True), ("Total", [sum(column) for column in zip(*spent, strict=True)])]
    width, total = max(map(len, names)) + 5, sum(rows[-1][1]) or 1.0
    print(f"{args.id}: {steps:,} random steps and {resets:,} resets. Microseconds per step, outermost layer first.")
    print(f"{'Layer':<{width}}{'in step':>10}{'in reset':>10}{'share':>8}")
    for name, (stepping, resetting) in rows:
        print(f"{name:<{width}}{stepping:>10.1f}{resetting:>10.1f}{(stepping + resetting) / total:>8.1%}")


class _Clock:
    """Charges the time between two switches to the call that was running, so that no call pays for those inside it."""

    def __init__(self) -> None:
        self.seconds, self.spells = defaultdict[Hashable, float](float), defaultdict[Hashable, int](int)
        self._running: Hashable = None
        self._since = perf_counter()

    def time(self, call: Hashable, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._switch(call)
        result = method(*args, **kwargs)
        self._switch(outer)
        return result

    def _switch(self, call: Hashable) -> Hashable:
        previous, now = self._running, perf_counter()
        self.seconds[previous] += now - self._since
        self.spells[previous] += 1
        self._running, self._since = call, now
        return previous


def _overhead() -> float:
    """What the clock adds to one spell. A light wrapper takes no longer."""
    timed = partial(_Clock().time, "step", abs, 0)
    return median(repeat(timed, timer=perf_counter, repeat=9, number=500)) / (2 * 500)


def _play(env: gymnasium.Env[Any, Any], most: int | None, seconds: float) -> tuple[int, int]:
    steps, resets, deadline = 0, 0, perf_counter() + seconds
    while not steps or (perf_counter() < deadline if most is None else steps < most):
        steps += 1
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
            resets += 1
    return steps, resets
