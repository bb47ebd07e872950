"""The switches of Python, NumPy and torch that change what an env computes, or what it says."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

import numpy as np

from envkit.vec.process import output


class Settings:
    """The caller's, as they are when this is made."""

    def __init__(self) -> None:
        self._numpy: Any = np.geterr()
        self._recursion = sys.getrecursionlimit()
        self._disabled = logging.root.manager.disable
        self._loggers = {
            name: (each.level, each.propagate, each.disabled, bool(each.handlers))
            for name, each in {**logging.root.manager.loggerDict, "": logging.root}.items()
            if isinstance(each, logging.Logger)
        }
        self._torch = None
        if hasattr(torch := sys.modules.get("torch"), "get_default_dtype"):
            self._torch = _torch_settings(torch)
        self._threads_at_import: int | None = None
        self.listener = output.Listener(
            frozenset(sys.modules),
            [(action, text, output.class_name(kind), *rest) for action, text, kind, *rest in warnings.filters],
            [bool(stream and getattr(stream, "isatty", bool)()) for stream in (sys.stdout, sys.stderr)],
        )

    def apply(self) -> None:
        """In a worker. Do it again after imports that the caller has made too, as they may have set some."""
        np.seterr(**self._numpy)
        sys.setrecursionlimit(self._recursion)
        logging.disable(self._disabled)
        for name, (level, propagate, disabled, handled) in self._loggers.items():
            logger = logging.getLogger(name)
            logger.level, logger.propagate, logger.disabled = level, propagate, disabled
            logger.handlers = [output.CALLERS_HANDLERS] * handled
        logging.root.setLevel(logging.root.level)  # This clears every logger's cache of levels.
        self.apply_to("torch")

    def apply_to(self, module: str) -> None:
        """Call this when a module has been imported."""
        if module == "torch" and self._torch is not None and (torch := sys.modules.get(module)):
            ours = _torch_settings(torch)
            self._threads_at_import = self._threads_at_import or ours["threads"]
            torch.set_default_dtype(getattr(torch, self._torch["dtype"]))
            if ours["precision"] != self._torch["precision"]:
                torch.set_float32_matmul_precision(self._torch["precision"])
            if ours["deterministic"] != (wanted := self._torch["deterministic"]):
                torch.use_deterministic_algorithms(wanted[0], warn_only=wanted[1])
            if output.in_worker:
                self.apply_threads()

    def apply_threads(self) -> None:
        """This starts threads, so it waits until after the fork. A count that the env's module chose stays."""
        torch = sys.modules.get("torch")
        if torch and self._torch and torch.get_num_threads() == self._threads_at_import != self._torch["threads"]:
            torch.set_num_threads(self._torch["threads"])


def _torch_settings(torch: Any) -> dict[str, Any]:
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # It refuses to answer once a back end has a precision of its own.
        precision = "highest"
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "precision": precision,
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "threads": torch.get_num_threads(),
    }
