"""Watching what each layer's `step` and `reset` do, without adding a layer. `debug=True` and the profiler use this."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def attach(layer: Any, method: str, probe: Callable[..., Any]) -> None:
    """Make `layer.method(...)` call `probe(the real method, ...)`. Snapshots leave the probe out."""
    real = getattr(layer, method)
    probed: Any = functools.partial(probe, real)
    probed.__wrapped__ = real  # Gymnasium's checkers read the signature.
    setattr(layer, method, probed)
    layer.envkit_ignores = (*getattr(layer, "envkit_ignores", ()), method)
