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
_SPACE_ARGUMENTS = {
    "Box": ("low", "high"),
    "Discrete": ("n", "start"),
    "MultiDiscrete": ("nvec", "start"),
    "MultiBinary": ("n",),
}


class Trajectories(Sequence[Trajectory]):
    """A sequence of the given `trajectories`, each a `Trajectory`. It has statistics, and saves to one `.npz` file.

    Attributes:
        observation_space: That of one step, which `to_minari` needs. `collect` sets it, and a file keeps it.
        action_space: The same, for actions.
    """

    def __init__(
        self,
        trajectories: Iterable[Trajectory],
        observation_space: Space[Any] | None = None,
        action_space: Space[Any] | None = None,
    ) -> None:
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
          bytes of a JSON list of strings. `spaces` names the class of each array's space, whose arguments are in arrays
          such as `actions.low`.
        - `lengths`, `raw_returns`, `terminated` and `truncated`: an entry for each episode.
        - `observations`, or `observations.0` and so on: `length + 1` rows for each episode.
        - `actions`, or `actions.0` and so on, and `rewards`: `length` rows for each episode.
        """
        self._check_not_empty()
        arrays: dict[str, Any] = {
            "lengths": self.lengths,
            "raw_returns": self.raw_returns,
            "terminated": np.array([item.terminated for item in self], bool),
            "truncated": np.array([item.truncated for item in self], bool),
        }
        header: dict[str, Any] = {"format": _FORMAT, "version": _VERSION, "spaces": {}}
        header |= {"seeds": [item.seed for item in self], "successes": [item.success for item in self]}
        for name in ("observations", "actions", "rewards"):
            header[name] = _pack(name, [getattr(item, name) for item in self], arrays)
        for name, space in [("observations", self.observation_space), ("actions", self.action_space)]:
            header["spaces"] |= _pack_space(name, space, arrays)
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
                    kinds = header.get("spaces", {})
                    found = (_unpack_space(name, header[name], kinds, arrays) for name in ("observations", "actions"))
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


def _pack(name: str, values: list[Any], arrays: dict[str, Any]) -> Any:
    """Join the episodes' arrays end to end into `arrays`, and return their nesting with names for leaves."""
    first = values[0]
    if isinstance(first, dict):
        parts = [_pack(f"{name}.{i}", [value[key] for value in values], arrays) for i, key in enumerate(first)]
        return {"keys": list(first), "parts": parts}
    if _is_text(first):
        arrays[name] = np.frombuffer(json.dumps([text for value in values for text in value]).encode(), np.uint8)
        return {"text": name, "tuple": isinstance(first, tuple)}
    try:
        if isinstance(first, tuple):
            return {"parts": [_pack(f"{name}.{i}", part, arrays) for i, part in enumerate(zip(*values, strict=True))]}
        arrays[name] = np.concatenate(values)
    except ValueError:
        raise TypeError(f"Cannot save {name}: its values differ in shape, as a Sequence's or a Graph's do.") from None
    if arrays[name].dtype.hasobject:
        raise TypeError(f"Cannot save {name}: it holds Python objects, which would need pickle.")
    return name


def _is_text(value: Any) -> bool:
    holds_objects = isinstance(value, tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject)
    return holds_objects and all(isinstance(each, str) for each in value)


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


def _pack_space(name: str, space: Any, arrays: dict[str, Any]) -> dict[str, str]:
    """Put the arguments of each part of `space` into `arrays`, and return the parts' classes, named as `_pack` does."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = enumerate(space.values() if isinstance(space, spaces.Dict) else space)
        return {key: kind for i, part in parts for key, kind in _pack_space(f"{name}.{i}", part, arrays).items()}
    for kind, arguments in _SPACE_ARGUMENTS.items():
        if isinstance(space, getattr(spaces, kind)):
            arrays |= {f"{name}.{argument}": np.asarray(getattr(space, argument)) for argument in arguments}
            return {name: kind}
    return {}


def _unpack_space(name: str, layout: Any, kinds: dict[str, str], arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `_pack_space`. None if the file lacks any part."""
    if isinstance(layout, dict) and "parts" in layout:
        parts = [_unpack_space(f"{name}.{i}", part, kinds, arrays) for i, part in enumerate(layout["parts"])]
        if any(part is None for part in parts):
            return None
        return spaces.Dict(list(zip(layout["keys"], parts, strict=True))) if "keys" in layout else spaces.Tuple(parts)
    if name not in kinds:
        return Space() if isinstance(layout, dict) else None  # Text, whose bounds `to_minari` takes from the data.
    stored = {argument: arrays[f"{name}.{argument}"] for argument in _SPACE_ARGUMENTS[kinds[name]]}
    if kinds[name] == "Box":
        return spaces.Box(stored["low"], stored["high"], dtype=stored["low"].dtype)
    return getattr(spaces, kinds[name])(**{argument: array.tolist() for argument, array in stored.items()})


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
