"""Recorded episodes and their file format."""

from __future__ import annotations

import json
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, overload

import numpy as np
from gymnasium import Space, spaces

from envkit.rollout.minari_export import write_minari
from envkit.system.files import atomic_write
from envkit.wrappers.record_trajectory import Trajectory

_FORMAT = "envkit.trajectories"
_VERSION = 2
_SPACES = {"Box": "low high", "Discrete": "n start", "MultiDiscrete": "nvec start", "MultiBinary": "n"}  # Arguments.


class Trajectories(Sequence[Trajectory]):
    """A sequence of the given `trajectories`, each a `Trajectory`. It has statistics, and saves to one `.npz` file.

    `observation_space` and `action_space` are for `to_minari`. `collect` sets them, and a file keeps them.
    """

    def __init__(self, trajectories: Iterable[Trajectory], observation_space: Any = None, action_space: Any = None):
        self._items, self.observation_space, self.action_space = tuple(trajectories), observation_space, action_space

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> Trajectories: ...
    def __getitem__(self, index: int | slice) -> Trajectory | Trajectories:
        if isinstance(index, slice):
            return Trajectories(self._items[index], self.observation_space, self.action_space)
        return self._items[index]

    def __repr__(self) -> str:
        if not self:
            return "<Trajectories: none>"
        return (
            "<Trajectories: {episodes} episodes, {steps} steps, return {return_mean:.2f} +/- {return_std:.2f}, "
            "raw return {raw_return_mean:.2f} +/- {raw_return_std:.2f}>".format(**self.stats())
        )

    @property
    def returns(self) -> np.ndarray:
        """Each episode's sum of the rewards that the agent got."""
        return np.array([item.rewards.sum() for item in self], float)

    @property
    def raw_returns(self) -> np.ndarray:
        """Each episode's score before any clipping or scaling."""
        return np.array([item.raw_return for item in self], float)

    @property
    def lengths(self) -> np.ndarray:
        """Each episode's number of steps."""
        return np.array([len(item) for item in self], np.int64)

    def stats(self) -> dict[str, float]:
        """Return `episodes`, `steps`, and the mean, std, min and max of `return`, `raw_return` and `length`."""
        self._check_not_empty()
        stats: dict[str, float] = {"episodes": len(self), "steps": int(self.lengths.sum())}
        for name, values in [("return", self.returns), ("raw_return", self.raw_returns), ("length", self.lengths)]:
            stats.update({f"{name}_{kind}": float(getattr(values, kind)()) for kind in ("mean", "std", "min", "max")})
        return stats

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a compressed `.npz` file without pickles to exactly `path`. A crash leaves any old file whole.

        The episodes lie end to end in these arrays:

        - `header`: JSON with `format` ("envkit.trajectories"), `version` (2), each episode's `seeds` and `successes`,
          and the nesting of `observations`, `actions` and `rewards`. A nesting is an array's name, `{"parts": [...]}`
          for a tuple, `{"keys": [...], "parts": [...]}` for a dict, or `{"text": name}` for an array that holds the
          bytes of a JSON list of strings.
        - `lengths`, `raw_returns`, `terminated` and `truncated`: an entry for each episode.
        - `observations`, or `observations.0` and so on: `length + 1` rows for each episode.
        - `actions`, or `actions.0` and so on, and `rewards`: `length` rows for each episode.
        - `actions.space`, `actions.low` and so on: the class and the arguments of each array's space, if it is known.
        """
        self._check_not_empty()
        arrays: dict[str, Any] = {
            "lengths": self.lengths,
            "raw_returns": self.raw_returns,
            "terminated": np.array([item.terminated for item in self], bool),
            "truncated": np.array([item.truncated for item in self], bool),
        }
        header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION}
        header |= {"seeds": [item.seed for item in self], "successes": [item.success for item in self]}
        for name, space in ("observations", self.observation_space), ("actions", self.action_space), ("rewards", None):
            header[name] = _pack(name, [getattr(item, name) for item in self], space, arrays)
        _unpack_all(header, arrays)  # Trajectories put together by hand may have rows missing.
        with atomic_write(path) as file:
            np.savez_compressed(file, header=json.dumps(header, default=np.generic.item), **arrays)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Trajectories:
        """Read what `save` wrote to `path`. A damaged file, or one of a newer format, raises `ValueError`."""
        with open(os.path.expanduser(path), "rb") as file:
            try:
                if not zipfile.is_zipfile(file):
                    raise ValueError("it is not a whole .npz file")
                file.seek(0)
                with np.load(file, allow_pickle=False) as arrays:
                    header = json.loads(str(arrays["header"])) if "header" in arrays else {}
                    if header.get("format") != _FORMAT:
                        raise ValueError("Trajectories.save did not write it")
                    if header["version"] > _VERSION:
                        raise ValueError(
                            f"it has format version {header['version']} and this envkit reads up to {_VERSION}, "
                            "so upgrade envkit"
                        )
                    found = (_unpack_space(name, header[name], arrays) for name in ("observations", "actions"))
                    return cls(_unpack_all(header, arrays), *found)
            except MemoryError:
                raise
            except Exception as error:  # zipfile, zlib, json and NumPy each have their own for a damaged file.
                raise ValueError(f"Cannot load trajectories from {os.fspath(path)}: {error}.") from error

    def to_minari(self, dataset_id: str, **options: Any) -> Any:
        """Write a Minari data set, without loss, and return it. Needs the `minari` extra.

        Args:
            dataset_id: Such as "pointmaze/scripted-v0". An id that is taken is refused.
            **options: For `minari.create_dataset_from_buffers`, such as `author`, or `env` for `recover_environment`.
        """
        self._check_not_empty()
        return write_minari(self, dataset_id, options)

    def _check_not_empty(self) -> None:
        if not self:
            raise ValueError("There are no trajectories.")


def _pack(name: str, values: Sequence[Any], space: Any, arrays: dict[str, Any]) -> Any:
    """Join the episodes' arrays end to end into `arrays`, and return their nesting with names for leaves."""
    first = values[0]
    if isinstance(first, dict):
        parts = [_pack(f"{name}.{i}", [v[k] for v in values], space and space[k], arrays) for i, k in enumerate(first)]
        return {"keys": list(first), "parts": parts}
    if (isinstance(first, tuple) or getattr(first, "dtype", "") == "O") and all(isinstance(x, str) for x in first):
        arrays[name] = np.frombuffer(json.dumps([text for value in values for text in value]).encode(), np.uint8)
        return {"text": name, "tuple": isinstance(first, tuple)}
    try:
        if isinstance(first, tuple):
            columns = enumerate(zip(*values, strict=True))
            return {"parts": [_pack(f"{name}.{i}", column, space and space[i], arrays) for i, column in columns]}
        arrays[name] = np.concatenate(values)
    except ValueError:
        raise TypeError(f"Cannot save {name}: its values differ in shape, as a Sequence's or a Graph's do.") from None
    if arrays[name].dtype.hasobject:
        raise TypeError(f"Cannot save {name}: it holds Python objects, which would need pickle.")
    if (kind := type(space).__name__) in _SPACES:
        arrays |= {f"{name}.space": kind} | {f"{name}.{key}": getattr(space, key) for key in _SPACES[kind].split()}
    return name


def _unpack(layout: Any, arrays: Mapping[str, np.ndarray], rows: np.ndarray) -> list[Any]:
    """Undo `_pack`, giving episode `k` `rows[k]` rows."""
    if isinstance(layout, str):
        array = arrays[layout]
        if len(array) != rows.sum():
            raise ValueError(f"{layout} has {len(array)} rows where the episodes' lengths call for {rows.sum()}")
        return np.split(array, np.cumsum(rows)[:-1])
    if name := layout.get("text"):
        texts = _unpack(name, {name: np.array(json.loads(arrays[name].tobytes()), object)}, rows)
        return [tuple(each) for each in texts] if layout["tuple"] else texts
    parts = [_unpack(part, arrays, rows) for part in layout["parts"]]
    episodes = [tuple(part[k] for part in parts) for k in range(len(rows))]
    return [dict(zip(layout["keys"], episode, strict=True)) for episode in episodes] if "keys" in layout else episodes


def _unpack_space(name: str, layout: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The space that `_pack` stored, or None if the file lacks any part."""
    if isinstance(layout, dict) and "parts" in layout:
        parts = [_unpack_space(f"{name}.{i}", part, arrays) for i, part in enumerate(layout["parts"])]
        if any(part is None for part in parts):
            return None
        return spaces.Dict(list(zip(layout["keys"], parts, strict=True))) if "keys" in layout else spaces.Tuple(parts)
    if (kind := str(arrays.get(f"{name}.space"))) not in _SPACES:
        return Space() if isinstance(layout, dict) else None  # Text, whose bounds `to_minari` takes from the data.
    given = {key: arrays[f"{name}.{key}"] for key in _SPACES[kind].split()}
    dtype = next(iter(given.values())).dtype
    if kind == "Box":
        return spaces.Box(given["low"], given["high"], dtype=dtype)
    typed = {} if kind == "MultiBinary" or dtype == np.int64 else {"dtype": dtype}  # An early Discrete takes none.
    return getattr(spaces, kind)(**{key: value.tolist() for key, value in given.items()}, **typed)


def _unpack_all(header: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> list[Trajectory]:
    lengths = arrays["lengths"]
    columns = [
        _unpack(header["observations"], arrays, lengths + 1),
        _unpack(header["actions"], arrays, lengths),
        _unpack(header["rewards"], arrays, lengths),
        *(arrays[name].tolist() for name in ("terminated", "truncated", "raw_returns")),
        *(header.get(name, [None] * len(lengths)) for name in ("seeds", "successes")),
    ]
    return [Trajectory(*fields) for fields in zip(*columns, strict=True)]
