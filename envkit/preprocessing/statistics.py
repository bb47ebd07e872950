"""Running means and variances of observations and returns, and their file."""

from __future__ import annotations

import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from envkit.system.files import atomic_write

_FORMAT = "envkit.statistics"
_VERSION = 1
EPSILON = 1e-8
RETURNS = "return"  # The name of the discounted return's statistics.


class Moments(NamedTuple):
    """The mean and variance of the samples so far. The order of operations is Stable-Baselines3's, for equal bits."""

    mean: np.ndarray
    var: np.ndarray
    samples: float

    @classmethod
    def prior(cls, shape: tuple[int, ...] = ()) -> Moments:
        """A standard normal, with next to no weight."""
        return cls(np.zeros(shape), np.ones(shape), 1e-4)

    def merged(self, batch: np.ndarray) -> Moments | None:
        """These moments with a batch added, or None if a sample is not finite or is too large to square.

        The caller silences NumPy's warnings of that, once for all its statistics.
        """
        size = float(len(batch))  # NumPy converts a float faster than an int.
        if size == 0:
            return self
        if batch.dtype != np.float32:
            batch = batch.astype(np.float64, copy=False)
        # As `mean` and `var` compute them, without their overhead and a second pass for the mean.
        mean = np.add.reduce(batch) / size
        deviations = batch - mean
        var = np.add.reduce(deviations * deviations) / size
        total, shift = self.samples + size, mean - self.mean
        squares = self.var * self.samples + var * size + shift * shift * self.samples * size / total
        if math.isfinite(squares) if batch.ndim == 1 else 0 not in np.isfinite(squares).tobytes():
            return Moments(self.mean + shift * size / total, squares / total, total)
        return self.merged(batch.astype(np.float64)) if batch.dtype == np.float32 else None

    def scaled(self, values: Any, clip: float) -> np.ndarray:
        """`values` in standard deviations, clipped, as float32."""
        return np.asarray(np.minimum(np.maximum(values / np.sqrt(self.var + EPSILON), -clip), clip), np.float32)


def to_arrays(statistics: Mapping[str, Moments]) -> dict[str, np.ndarray]:
    """Named moments as plain arrays: `<name>.mean`, `<name>.var` and `<name>.count`."""
    return {
        f"{name}.{part}": np.array(value, np.float64)
        for name, moments in statistics.items()
        for part, value in zip(("mean", "var", "count"), moments, strict=True)
    }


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
                for mean, var, count in statistics.values():
                    sound = np.isfinite(mean + var + count).all() and (var >= 0).all() and count > 0
                    if not sound or mean.shape != var.shape:
                        raise ValueError("impossible values")
                return {name: stored[name] for name in ("obs", "reward", "gamma", "clip")}, statistics
        except (ValueError, KeyError, TypeError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as e:
            raise ValueError(f"{path} is damaged, or was not written by a normaliser's save().") from e
    raise ValueError(f"{path} has format version {version}, and this envkit reads version {_VERSION}. Upgrade envkit.")
