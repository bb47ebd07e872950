"""What `Normalize` and `VecNormalize` share: everything but the stepping."""

import os
from collections.abc import Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, TypeVar

import numpy as np
from gymnasium import Space, spaces
from gymnasium.utils import RecordConstructorArgs

from envkit.checks import positive_number, real_number, switch
from envkit.errors import SnapshotError
from envkit.introspection.layers import layers
from envkit.preprocessing import statistics
from envkit.preprocessing.statistics import EPSILON, RETURNS, Moments
from envkit.spaces import Path, assemble, assemble_space, describe, leaves, pick

_Self = TypeVar("_Self", bound="Normalizer")


class Normalizer:
    """Scales observations and rewards by running statistics. It works on batches, with a row for each env.

    Attributes:
        raw_observations: What the last reset or step observed before scaling, or None before the first.
        raw_rewards: What the last step paid before scaling, or None before the first.
        scales_rewards: Set it to False to pass rewards on unscaled.
        moments: The live statistics, under the `names` of the scaled parts. `settings` holds the arguments.
    """

    scales_rewards = True
    _learned_only_resets = False

    def _prepare(
        self, space: Space[Any], n: int, obs: bool | Collection[str], reward: bool, gamma: float, clip: float
    ) -> Space[Any]:
        """Check and record the arguments, and return one env's observation space."""
        self._space, self.names = space, _chosen(space, obs)
        self._paths = [path for path, _ in leaves(space)]
        self._gamma, self._clip = real_number("gamma", gamma, 0, 1), positive_number("clip", clip)
        self.settings: dict[str, Any] = {
            "obs": bool(obs) if isinstance(obs, (bool, np.bool_)) else sorted(obs),
            "reward": switch("reward", reward),
            "gamma": self._gamma,
            "clip": self._clip,
        }
        RecordConstructorArgs.__init__(self, **self.settings)  # type: ignore[arg-type]
        # One dict for the normaliser's whole life, changed in place, because others may share it.
        shapes = {name: pick(space, path).shape for path, name in self.names.items()}
        shapes |= {RETURNS: ()} if reward else {}
        self.moments = {name: Moments(np.zeros(shape), np.ones(shape)) for name, shape in shapes.items()}
        self._returns = np.zeros(n)
        self._updating, self._borrows = True, False
        self.raw_observations: Any = None
        self.raw_rewards: Any = None
        box = partial(spaces.Box, -np.float32(self._clip), np.float32(self._clip), dtype=np.float32)
        parts = [box(part.shape) if path in self.names else part for path, part in leaves(space)]
        return assemble_space(space, parts) if self.names else space

    @property
    def update_running_mean(self) -> bool:
        """Whether this layer updates its statistics. It is Gymnasium's name, and does not reach inner layers."""
        return self._updating

    @update_running_mean.setter
    def update_running_mean(self, value: bool) -> None:
        self._updating = switch("update_running_mean", value)

    @property
    def untrained(self) -> bool:
        """Whether it scales observations by statistics of its own that have seen no step."""
        seen = max((self.moments[name].count for name in self.names.values()), default=np.inf)
        return not self._borrows and (seen < 1 or (self._learned_only_resets and seen < np.inf))

    @property
    def statistics(self) -> dict[str, np.ndarray]:
        """A copy of the statistics, under the names that they have in a saved file. They can be set too."""
        return statistics.to_arrays(self.moments)

    @statistics.setter
    def statistics(self, arrays: Mapping[str, Any]) -> None:
        _check_shapes("These statistics", arrays, self.statistics)
        for name, moments in statistics.from_arrays({name: np.array(arrays[name], float) for name in arrays}).items():
            vars(self.moments[name]).update(vars(moments))
        self._learned_only_resets = False

    def adopt(self, moments: Mapping[str, Moments]) -> None:
        """Use the very objects in `moments`, in place of those of the same names."""
        _check_shapes("These statistics", statistics.to_arrays({**self.moments, **moments}), self.statistics)
        self.moments.update(moments)
        self._learned_only_resets = False

    def normalize_observation(self, observation: Any) -> Any:
        """Scale one raw `observation`, or a batch of them. The statistics do not change."""
        if not self.names:
            return observation
        parts = []
        for path in self._paths:
            part = pick(observation, path)
            if path in self.names:
                moments = self.moments[self.names[path]]
                part = self._divided(part - moments.mean, moments)
            parts.append(part)
        return parts[0] if () in self.names else assemble(self._space, parts)

    def normalize_reward(self, reward: Any) -> Any:
        """Scale one raw `reward`, or a batch of them. The statistics do not change."""
        if not (self.scales_rewards and RETURNS in self.moments):
            return reward
        return self._divided(_as_stored(reward), self.moments[RETURNS])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and statistics to exactly `path`, as plain arrays, atomically."""
        statistics.write(path, self.settings, self.moments)

    @classmethod
    def _from_source(cls: type[_Self], source: Any, env: Any) -> _Self:
        found = [layer for layer in layers(source) if isinstance(layer, Normalizer)]
        if len(found) != 1:
            raise ValueError(
                f"source must have exactly one Normalize or VecNormalize among its wrappers, but it has {len(found)}. "
                "Those around the single envs of a vector env cannot be shared."
            )
        wrapper = cls._around(env, found[0].settings, found[0].moments, "the source")
        wrapper._borrows = True
        return wrapper

    @classmethod
    def _around(cls: type[_Self], env: Any, settings: dict[str, Any], found: dict[str, Moments], where: str) -> _Self:
        if any(isinstance(layer, Normalizer) for layer in layers(env)):
            raise ValueError("This env is normalised already, and would be scaled twice. Build it without normalising.")
        wrapper = cls(env, **settings)  # type: ignore[call-arg]
        _check_shapes(f"The statistics in {where}", statistics.to_arrays(found), wrapper.statistics)
        wrapper.moments, wrapper._updating = found, False
        return wrapper

    def envkit_snapshot(self) -> dict[str, Any]:
        """The statistics, the running returns and the switches."""
        return {
            "statistics": self.statistics,
            "returns": self._returns,
            "untrained": self._learned_only_resets,
            "switches": (self._updating, self.scales_rewards),
            "raw": (self.raw_observations, self.raw_rewards),
        }

    def envkit_check(self, state: dict[str, Any]) -> None:
        """Refuse to wind back statistics that belong to another normaliser."""
        now = self.statistics
        if self._borrows and not all(np.array_equal(now[name], saved) for name, saved in state["statistics"].items()):
            raise SnapshotError(
                f"This {type(self).__name__} shares another's statistics, which differ from the snapshot's. "
                "Restore the env that owns them first."
            )

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Go on from a snapshot. Normalisers that share these statistics go on sharing them."""
        self.statistics = state["statistics"]
        self._returns, self._learned_only_resets = state["returns"], state.get("untrained", False)
        self._updating, self.scales_rewards = state["switches"]
        self.raw_observations, self.raw_rewards = state["raw"]

    def _refusal(self, row: int, problem: str) -> Exception:
        """The error for a value from env `row` that cannot be normalised."""
        raise NotImplementedError

    def _check_finite(self, batch: np.ndarray, rows: np.ndarray, name: str) -> None:
        """Refuse a NaN or an infinity in the rows of `batch` that the mask marks."""
        if batch.dtype.kind == "f" and 0 in np.isfinite(batch).tobytes():  # Several times as fast as `all`.
            for row in np.flatnonzero(rows).tolist():
                self._check_row(batch[row], row, name)

    def _check_row(self, values: Any, row: int, name: str) -> None:
        if len(bad := np.extract(~np.isfinite(values), values)):
            raise self._refusal(row, f"its {name} holds {bad[0]}")

    @np.errstate(over="ignore", invalid="ignore")
    def _learn(self, observations: Any, rows: np.ndarray, counted: np.ndarray, paid: tuple[Any, Any] | None) -> None:
        """Check what the envs in the mask `rows` returned, and add it to the statistics: all of it, or on error none.

        Only the observations of `counted` rows enter. `paid` has a step's rewards and the mask of real transitions.
        """
        samples = []
        for path, name in self.names.items():
            batch = np.asarray(pick(observations, path))
            if batch.shape[1:] != (shape := self.moments[name].mean.shape):
                raise self._refusal(0, f"its {name} has shape {batch.shape[1:]}, but its space says {shape}")
            self._check_finite(batch, rows, name)
            samples.append((name, batch, counted))
        returns = self._returns
        if paid is not None and RETURNS in self.moments:
            rewards, moved = _as_stored(paid[0]), paid[1]
            self._check_finite(rewards, moved, "reward")
            advanced = returns * self._gamma + rewards
            returns = np.where(moved, advanced, returns) if 0 in moved.tobytes() else advanced
            samples.append((RETURNS, returns, moved))
        if not self._updating:
            return
        learned = []
        for name, batch, mask in samples:
            merged = statistics.merged(self.moments[name], batch[mask] if 0 in mask.tobytes() else batch)
            if merged is None:
                sizes = np.where(mask, np.abs(batch).reshape(len(mask), -1).max(axis=1), 0)
                raise self._refusal(int(sizes.argmax()), f"its {name} reaches {sizes.max():g}, whose square overflows")
            learned.append((self.moments[name], merged))
        self._learned_only_resets = paid is None and self.untrained
        for moments, merged in learned:
            moments.mean, moments.var, moments.count = merged
        self._returns = returns

    def _divided(self, values: Any, moments: Moments) -> np.ndarray:
        scaled = values / np.sqrt(moments.var + EPSILON)
        return np.asarray(np.minimum(np.maximum(scaled, -self._clip), self._clip), np.float32)

    def _scaled(self, observations: Any) -> Any:
        self.raw_observations = observations.copy() if type(observations) is np.ndarray else deepcopy(observations)
        return self.normalize_observation(observations)


def _check_shapes(subject: str, *arrays: Mapping[str, Any]) -> None:
    given, needed = ({name: np.shape(array) for name, array in held.items()} for held in arrays)
    if given != needed:
        raise ValueError(f"{subject} have the shapes {given}, but this env needs {needed}.")


def _as_stored(rewards: Any) -> np.ndarray:
    """Rewards rounded to float32, as Stable-Baselines3's DummyVecEnv holds them, but in float64 for the arithmetic."""
    return np.asarray(rewards, np.float32).astype(np.float64)


def _chosen(space: Space[Any], obs: Any) -> dict[Path, str]:
    """The parts of `space` to normalise, and their names."""
    boxes = [path for path, part in leaves(space) if isinstance(part, spaces.Box)]
    if isinstance(obs, (bool, np.bool_)):
        if obs and not boxes:
            raise TypeError(
                f"Only Box observations can be normalised, alone or in a Dict or Tuple, but the space is {space}. "
                "Pass obs=False to normalise rewards alone."
            )
        return {path: describe("observation", path) for path in boxes if obs}
    if not isinstance(obs, (list, tuple, set)) or not isinstance(space, spaces.Dict):
        raise TypeError(f"obs must be True, False or, for a Dict space, a list of its keys, not {obs!r}.")
    keys = list(dict.fromkeys(path[0] for path in boxes))
    if unknown := [key for key in obs if key not in keys]:
        raise ValueError(f"obs names {unknown[0]!r}, but the keys that hold a Box are {keys}.")
    return {path: describe("observation", path) for path in boxes if path[0] in obs}
