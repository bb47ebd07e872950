"""The switches of Python, NumPy and torch that change what an env computes, or what it says."""

import logging
import sys
import warnings
from typing import Any

import numpy as np

from envkit.vec.process import output


class Settings:
    """The caller's, as they are when this is made."""

    _in_worker = False

    def __init__(self) -> None:
        self._numpy: Any = {kind: "warn" if mode in ("call", "log") else mode for kind, mode in np.geterr().items()}
        self._recursion = sys.getrecursionlimit()
        self._disabled = logging.root.manager.disable
        self._loggers = {
            each.name: (each.level, each.propagate, each.disabled, bool(each.handlers)) for each in _loggers()
        }
        self._torch = None
        if hasattr(torch := sys.modules.get("torch"), "get_default_dtype"):
            self._torch = _torch_settings(torch)
        filters: list[Any] = [each for each in warnings.filters if isinstance(each[2], type)]
        named = [(action, text, output.class_name(kind), *rest) for action, text, kind, *rest in filters]
        self.listener = output.Listener(frozenset(sys.modules), named)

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
        self.listener.install()
        self.apply()

    def apply(self) -> None:
        """Do this again after imports that the caller has made too, as they may have changed some."""
        np.seterr(**self._numpy)
        sys.setrecursionlimit(self._recursion)
        for logger in _loggers():
            self._configure(logger)
        logging.disable(self._disabled)  # This also clears each logger's cache of levels.
        self.listener.take_warnings()
        self.apply_to("torch")

    def apply_to(self, module: str) -> None:
        """Call this when a module has been imported."""
        if module == "torch" and self._torch is not None and (torch := sys.modules.get(module)):
            ours, theirs = _torch_settings(torch), self._torch
            torch.set_default_dtype(getattr(torch, theirs["dtype"]))
            if ours["precision"] != theirs["precision"]:
                torch.set_float32_matmul_precision(theirs["precision"])
            if ours["deterministic"] != theirs["deterministic"]:
                torch.set_deterministic_debug_mode(theirs["deterministic"])
            if self._in_worker:
                self.enter_worker()

    def enter_worker(self) -> None:
        """Follow the caller to fewer threads. That may start some, so a template must not."""
        self._in_worker, torch = True, sys.modules.get("torch")
        if torch and self._torch and torch.get_num_threads() > self._torch["threads"]:
            torch.set_num_threads(self._torch["threads"])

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


def _torch_settings(torch: Any) -> dict[str, Any]:
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # It refuses to answer once a back end has a precision of its own.
        precision = "highest"
    return {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "precision": precision,
        "deterministic": torch.get_deterministic_debug_mode(),
        "threads": torch.get_num_threads(),
    }
