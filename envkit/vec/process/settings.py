"""The switches of Python, NumPy and torch that change what an env computes, or what it says."""

import contextlib
import logging
import pickle
import sys
import warnings
from typing import Any

import numpy as np

from envkit.vec.process import output

_TORCH = ("default_dtype", "float32_matmul_precision", "deterministic_debug_mode")


class Settings:
    """The caller's, as they are when this is made.

    Attributes:
        imported: The names of its modules.
    """

    _in_worker = False

    def __init__(self) -> None:
        self.imported = frozenset(sys.modules)
        self._numpy: Any = {kind: "warn" if mode in ("call", "log") else mode for kind, mode in np.geterr().items()}
        self._torch = pickle.dumps(found := _torch_settings())  # Loading a dtype would import torch.
        self._threads = sys.modules["torch"].get_num_threads() if found else 0
        self._recursion = sys.getrecursionlimit()
        self._disabled = logging.root.manager.disable
        self._loggers = {
            each.name: (each.level, each.propagate, each.disabled, bool(each.handlers)) for each in _loggers()
        }
        filters: list[Any] = [each for each in warnings.filters if isinstance(each[2], type)]
        self._filters = [(action, text, output.class_name(kind), *rest) for action, text, kind, *rest in filters]

    def install(self) -> None:
        """In a worker or its template: take these settings, and collect all output from now on."""
        get = logging.root.manager.getLogger

        def get_logger(name: str) -> logging.Logger:  # A library may give its logger a class, so none is made early.
            is_new = not isinstance(logging.root.manager.loggerDict.get(name), logging.Logger)
            logger = get(name)
            if is_new:
                self._configure(logger)
            return logger

        logging.root.manager.getLogger = get_logger  # type: ignore[method-assign]
        output.collect(self.imported)
        self.apply()

    def apply(self) -> None:
        """Do this again after imports that the caller has made too, as they may have changed some."""
        np.seterr(**self._numpy)
        sys.setrecursionlimit(self._recursion)
        for logger in _loggers():
            self._configure(logger)
        logging.disable(self._disabled)  # This also clears each logger's cache of levels.
        output.collect_warnings(self._filters)
        self.apply_to_torch()

    def apply_to_torch(self) -> None:
        ours = _torch_settings()
        for name, value in pickle.loads(self._torch).items() if ours else ():
            if value != ours.get(name):
                getattr(sys.modules["torch"], f"set_{name}")(value)
        if self._in_worker:
            self.enter_worker()

    def enter_worker(self) -> None:
        """Follow the caller to fewer threads. That may start some, so a template must not."""
        self._in_worker, torch = True, sys.modules.get("torch")
        if torch and 0 < self._threads < torch.get_num_threads():
            torch.set_num_threads(self._threads)

    def _configure(self, logger: logging.Logger) -> None:
        above = logger.name
        while above := above.rpartition(".")[0]:
            if above in self._loggers:  # Its level may be the one that counts.
                logging.getLogger(above)
        if logger.name in self._loggers:
            for handler in logger.handlers:
                if isinstance(handler, logging.FileHandler):
                    handler.close()
            logger.level, logger.propagate, logger.disabled, handled = self._loggers[logger.name]
            logger.handlers = [output.CALLERS_HANDLERS] * handled


def _loggers() -> list[logging.Logger]:
    known = logging.root, *logging.root.manager.loggerDict.values()
    return [each for each in known if isinstance(each, logging.Logger)]


def _torch_settings() -> dict[str, Any]:
    """Those that can be had. The precision cannot, once a back end has one of its own."""
    found = {}
    for name in _TORCH:
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = getattr(sys.modules.get("torch"), f"get_{name}")()
    return found
