"""`envkit profile`: the share of a step's time that each layer of an env takes."""

import argparse
import statistics
from array import array
from collections.abc import Callable
from contextlib import closing
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import gymnasium

from envkit.checks import positive_number, whole_number
from envkit.cli.env_options import add_env_arguments, env_options
from envkit.introspection.layers import layers
from envkit.make import make_env
from envkit.make.probes import attach, watchable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_env_arguments(parser)
    add = parser.add_argument
    add("--steps", type=int, metavar="N", help="random steps to time (default: as many as fit in --seconds)")
    add("--seconds", type=float, default=2.0, metavar="S", help="how long to play (default: %(default)s)")
    add("--seed", type=int, default=0, metavar="S", help="seeds the env and the actions (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    seconds = positive_number("--seconds", args.seconds)
    most = None if args.steps is None else whole_number("--steps", args.steps)
    with closing(make_env(args.id, args.seed, **env_options(args, render=False))) as seeded:
        seeded.reset()
        env = layers(seeded)[1]  # The outermost layer only seeds the first reset, and vector envs do without it.
        _play(env, 3, seconds)  # The very first steps are slow.
        stack = watchable(env)
        inner = array("d")
        timers = [{method: _Timer(inner) for method in ("step", "reset")} for _ in stack]
        for layer, pair in zip(stack, timers, strict=True):
            for method, timer in pair.items():
                attach(layer, method, timer.time)
        steps, resets = _play(env, most, seconds)
    overhead = _overhead()
    spent = [[timer.own_seconds(*overhead) * 1e6 / steps for timer in pair.values()] for pair in timers]
    names = [type(layer).__name__ for layer in stack]
    if stack[-1] is not env.unwrapped:
        names[-1] += f" + {type(env.unwrapped).__name__}"
    rows = [*zip(names, spent, strict=True), ("Total", [sum(column) for column in zip(*spent, strict=True)])]
    width, total = max(map(len, names)) + 5, sum(rows[-1][1]) or 1.0
    print(f"{args.id}: {steps:,} random steps and {resets:,} resets. Microseconds per step, outermost layer first.")
    print(f"{'Layer':<{width}}{'in step':>10}{'in reset':>10}{'share':>8}")
    for name, (stepping, resetting) in rows:
        print(f"{name:<{width}}{stepping:>10.1f}{resetting:>10.1f}{(stepping + resetting) / total:>8.1%}")


class _Timer:
    """Times one method, less the timed calls inside it, each of which leaves its duration in the shared `inner`."""

    def __init__(self, inner: "array[float]") -> None:
        self._inner = inner
        self.seconds, self.calls, self.inner_calls = 0.0, 0, 0

    def time(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        inner = self._inner
        depth, start = len(inner), perf_counter()
        result = method(*args, **kwargs)
        elapsed = perf_counter() - start
        self.seconds += elapsed - sum(inner[depth:])
        self.calls += 1
        self.inner_calls += len(inner) - depth
        del inner[depth:]
        inner.append(elapsed)
        return result

    def own_seconds(self, per_call: float, per_inner_call: float) -> float:
        return max(0.0, self.seconds - self.calls * per_call - self.inner_calls * per_inner_call)


def _overhead(calls: int = 500) -> tuple[float, float]:
    """What a timer adds to its own reading, and to that of the timer around it. A light wrapper takes no longer."""
    readings = []
    for _ in range(9):
        layer, timer = SimpleNamespace(step=abs), _Timer(array("d"))
        attach(layer, "step", timer.time)
        start = perf_counter()
        for _ in range(calls):
            layer.step(0)
        readings.append((timer.seconds / calls, (perf_counter() - start - timer.seconds) / calls))
    own, around = map(statistics.median, zip(*readings, strict=True))
    return own, around


def _play(env: gymnasium.Env[Any, Any], most: int | None, seconds: float) -> tuple[int, int]:
    steps, resets, deadline = 0, 0, perf_counter() + seconds
    while not steps or (perf_counter() < deadline if most is None else steps < most):
        steps += 1
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset()
            resets += 1
    return steps, resets
