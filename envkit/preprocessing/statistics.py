"""Running means and variances of observations and returns, and their file."""

import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from envkit.system.files import atomic_write

_FORMAT = "envkit.statistics"
_VERSION = 1
EPSILON = 1e-8
RETURNS = "return"  # The name of the discounted return's statistics.


@dataclass(eq=False)
class Moments:
    """The mean and variance of the samples so far. Stable-Baselines3's `RunningMeanStd` can stand in for it."""

    mean: np.ndarray
    var: np.ndarray
    count: float = 1e-4  # The weight of the prior.


def merged(old: Moments, batch: np.ndarray) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The mean, variance and count with a batch added, or None if a sample is not finite or too large to square.

    The order of operations is Stable-Baselines3's, for equal bits. The caller silences NumPy's warnings.
    """
    size = float(len(batch))  # NumPy converts a float faster than an int.
    if size == 0:
        return old.mean, old.var, old.count
    if batch.dtype != np.float32:
        batch = batch.astype(np.float64, copy=False)
    # As `mean` and `var` compute them, without their overhead and a second pass for the mean.
    mean = np.add.reduce(batch) / size
    deviations = batch - mean
    var = np.add.reduce(deviations * deviations) / size
    total, shift = old.count + size, mean - old.mean
    squares = old.var * old.count + var * size + shift * shift * old.count * size / total
    if math.isfinite(squares) if batch.ndim == 1 else 0 not in np.isfinite(squares).tobytes():
        return old.mean + shift * size / total, squares / total, total
    return merged(old, batch.astype(np.float64)) if batch.dtype == np.float32 else None


def to_arrays(statistics: Mapping[str, Moments]) -> dict[str, np.ndarray]:
    """Named moments as plain arrays: `<name>.mean`, `<name>.var` and `<name>.count`."""
    parts = ("mean", "var", "count")
    return {f"{name}.{part}": np.array(getattr(m, part), float) for name, m in statistics.items() for part in parts}


def from_arrays(arrays: Mapping[str, np.ndarray]) -> dict[str, Moments]:
    """The reverse of `to_arrays`."""
    names = [key.removesuffix(".mean") for key in arrays if key.endswith(".mean")]
    return {n: Moments(arrays[f"{n}.mean"], arrays[f"{n}.var"], float(arrays[f"{n}.count"])) for n in names}


def write(path: str | os.PathLike[str], settings: Mapping[str, Any], statistics: Mapping[str, Moments]) -> None:
    """Write an `.npz` archive to exactly `path`. A crash leaves the old file or the new one."""
    header = {"format": _FORMAT, "version": _VERSION, "settings": json.dumps(settings)}
    arrays: dict[str, Any] = header | to_arrays(statistics)
    with atomic_write(path) as file:
        np.savez(file, **arrays)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, Moments]]:
    """Return the settings and statistics in a file from `write`. Nothing in it is unpickled."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:  # `np.load` would also take a .npy.
                arrays = dict(archive)
            if arrays["format"].item() != _FORMAT:
                raise ValueError("another format")
            version = int(arrays["version"])
            if version == _VERSION:
                stored, statistics = json.loads(arrays["settings"].item()), from_arrays(arrays)
                for m in statistics.values():
                    sound = np.isfinite(m.mean + m.var + m.count).all() and (m.var >= 0).all() and m.count > 0
                    if not sound or m.mean.shape != m.var.shape:
                        raise ValueError("impossible values")
                return {name: stored[name] for name in ("obs", "reward", "gamma", "clip")}, statistics
        except (ValueError, KeyError, TypeError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as e:
            raise ValueError(f"{path} is damaged, or was not written by a normaliser's save().") from e
    raise ValueError(f"{path} has format version {version}, and this envkit reads version {_VERSION}. Upgrade envkit.")
