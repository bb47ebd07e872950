"""Imports of libraries that are optional or slow to load, with errors that say what to install."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or say which of envkit's extras brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. It comes with the '{extra}' extra of envkit-rl: "
            f'run pip install ".[{extra}]" in the envkit checkout.',
            name=error.name,
        ) from None


def opencv() -> Any:
    """Import OpenCV, or say how to get a build that loads on this machine."""
    try:
        return import_module("cv2")
    except ImportError as error:
        raise ImportError(
            f"OpenCV does not load ({error}). Its two builds overwrite each other, and only the headless one runs "
            "without libGL. To have just that: "
            "pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
        ) from None


def is_installed(module: str, file: str | None = None) -> bool:
    """Whether a module comes from Python or an installed package. `file` is for one that is yet to be imported."""
    file = file or getattr(sys.modules.get(module), "__file__", None) or ""
    if file.endswith(".py"):  # Its name would not do: a user may have a wave.py.
        standard = file.startswith(os.path.dirname(os.__file__) + os.sep)
    else:
        standard = module.partition(".")[0] in sys.stdlib_module_names
    script = module in ("__main__", "__mp_main__")
    return not script and (standard or "site-packages" in file or "dist-packages" in file)
