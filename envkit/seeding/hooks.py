"""Two hooks into other libraries. They are installed with the first isolated env, and act only during its calls."""

import functools
import importlib.util
import secrets
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import CodeType, FrameType
from typing import Any

import numpy as np


def redirect_entropy(source: Callable[[], int | None], boundary: CodeType) -> None:
    """Have NumPy ask `source` for its fresh entropy, and the system if that gives None.

    A module that is imported beneath a call of `boundary` gets the system's too, since it outlives the call.
    """

    def randbits(count: int) -> int:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code is not boundary and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        bits = source() if frame is not None and frame.f_code is boundary else None
        return secrets.randbits(count) if bits is None else bits

    np.random.bit_generator.randbits = randbits  # type: ignore[attr-defined]


class TorchFinder:
    """Has `load(run_import)` import torch. An env may do so in the middle of a call, and draw from it at once."""

    def __init__(self, load: Callable[[Callable[[], None]], None]) -> None:
        self._load, self._searching = load, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.origin is not None:
            run = spec.loader.exec_module  # The loader may serve other modules too.
            spec.loader.exec_module = lambda m: self._load(functools.partial(run, m)) if m.__name__ == name else run(m)
        return spec
