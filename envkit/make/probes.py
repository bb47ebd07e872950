"""Watching what each layer's `step` and `reset` do, without adding a layer. `debug=True` and the profiler use this."""

import functools
from collections.abc import Callable
from typing import Any

from envkit.atari.fused import FusedFrames
from envkit.introspection.layers import layers
from envkit.wrappers.isolate_rng import IsolateRNG
from envkit.wrappers.monitor import OuterEnds


def watchable(env: Any) -> list[Any]:
    """The layers that can take a probe, outermost first, less those that only keep envkit's books.

    The fused Atari layer does the work of ALE's env. It would take a probe there for a user's change, and slow down.
    """
    stack = [layer for layer in layers(env) if not isinstance(layer, IsolateRNG | OuterEnds)]
    return stack[:-1] if len(stack) > 1 and isinstance(stack[-2], FusedFrames) else stack


def attach(layer: Any, method: str, probe: Callable[..., Any]) -> None:
    """Make `layer.method(...)` call `probe(the real method, ...)`. Snapshots leave the probe out."""
    real = getattr(layer, method)
    probed: Any = functools.partial(probe, real)
    probed.__wrapped__ = real  # Gymnasium's checkers read the signature.
    setattr(layer, method, probed)
    layer.envkit_ignores = (*getattr(layer, "envkit_ignores", ()), method)
