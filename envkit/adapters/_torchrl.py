"""TorchRL."""

from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, NonTensor, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from envkit.adapters._source import ManualSource
from envkit.spaces import Path, assemble, bounds, detached, is_array, pick

_FLAGS = ("done", "terminated", "truncated")
_TAKEN = frozenset((*_FLAGS, "action", "reward", "next"))


class TorchRLEnv(EnvBase):
    """A batched env that leaves every reset to TorchRL."""

    def __init__(self, envs: VectorEnv) -> None:
        source = ManualSource(envs, "to_torchrl")
        n = source.n
        super().__init__(batch_size=(n,))
        self.vector_env, self._source = envs, source
        self._observed, space = _observation_fields(source.observation_space), source.action_space
        taken = {*_TAKEN, *(field.key[0] for field in self._observed)}
        self._acted = _fields(space, () if isinstance(space, spaces.Dict) and taken.isdisjoint(space) else ("action",))
        self.observation_spec, self.full_action_spec = (
            Composite({field.key: _spec(field.space, n) for field in fields}, shape=(n,))
            for fields in (self._observed, self._acted)
        )
        self.reward_spec = Unbounded((n, 1))
        self.done_spec = Composite({flag: Categorical(2, (n, 1), dtype=torch.bool) for flag in _FLAGS}, shape=(n,))
        self.is_closed = False
        self._seeds: list[int | None] = []

    def set_seed(self, seed: int | None = None, static_seed: bool = False) -> int | None:
        """Seed and reset each env as `SerialEnv` does, and return the next seed of TorchRL's sequence."""
        self._seeds = []
        for _ in range(self._source.n):
            seed = super().set_seed(seed, static_seed)
        self._reset(None, seed=self._seeds)
        return seed

    def close(self, *, raise_if_closed: bool = True) -> None:
        self.vector_env.close()
        self.is_closed = True

    def __del__(self) -> None:
        """Leave the envs open for whoever else holds them. TorchRL would close them."""

    def _set_seed(self, seed: int | None) -> None:
        self._seeds.append(seed)

    def _reset(self, tensordict: TensorDictBase | None, seed: Any = None, options: Any = None) -> TensorDictBase:  # type: ignore[override]
        n = self._source.n
        self._source.start(_mask(tensordict, "_reset", n), seed, options)
        return self._result({}, np.zeros(n, bool), np.zeros(n, bool))

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        source = self._source
        asked = _mask(tensordict, "_step", source.n)
        parts = (part for field in self._acted for part in field.arrays(tensordict.get(field.key)))
        outcome = source.advance(assemble(source.action_space, parts), asked)
        result = self._result(outcome.hidden_observations, outcome.terminated, outcome.truncated)
        result["reward"] = torch.tensor(outcome.rewards, dtype=self.reward_spec.dtype)[:, None]
        if not asked.all():  # Envs that stay still repeat what they were given.
            held = torch.from_numpy(np.flatnonzero(~asked))
            result[held] = tensordict.select(*result.keys(), strict=False)[held]
        return result

    def _result(self, lasts: dict[int, Any], terminated: np.ndarray, truncated: np.ndarray) -> TensorDict:
        """The latest observations, with `lasts` in their rows, and the flags."""
        result: dict[Any, Any] = {field.key: field.tensor(self._source.observations, lasts) for field in self._observed}
        for flag, values in zip(_FLAGS, (terminated | truncated, terminated, truncated), strict=True):
            result[flag] = torch.from_numpy(values[:, None].copy())
        return TensorDict(result, self.batch_size)


class _Field(NamedTuple):
    """One tensor: TorchRL's key for it, and its path and space. If `stacks`, it holds a Tuple of like parts."""

    key: tuple[str, ...]
    path: Path
    space: Any
    stacks: bool

    def tensor(self, batch: Any, lasts: dict[int, Any]) -> Any:
        """A copy of this part of `batch`, with that of `lasts` in their rows."""
        part = np.stack(pick(batch, self.path), 1) if self.stacks else pick(batch, self.path)
        rows = np.array(part, self.space.dtype) if is_array(self.space) else list(part)
        for i, last in lasts.items():
            rows[i] = pick(last, self.path)
        if isinstance(rows, list):
            return NonTensorStack(*map(NonTensorData, rows))
        return torch.from_numpy(rows[:, None] if isinstance(self.space, spaces.Box) and not self.space.shape else rows)

    def arrays(self, tensor: Any) -> list[Any]:
        """The reverse: a batch for each leaf."""
        if not is_array(self.space):
            return [tuple(tensor.tolist())]
        array = detached(tensor).reshape(-1, *self.space.shape)
        return list(array.swapaxes(0, 1)) if self.stacks else [array]


def _fields(space: Any, key: tuple[str, ...], path: Path = ()) -> list[_Field]:
    if (whole := _stacked(space)) is not None or not isinstance(space, spaces.Dict | spaces.Tuple):
        return [_Field(key, path, space if whole is None else whole, whole is not None)]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [field for name, part in parts for field in _fields(part, (*key, str(name)), (*path, name))]


def _observation_fields(space: Any) -> list[_Field]:
    """With the keys that TorchRL's `GymWrapper` chooses."""
    if isinstance(space, spaces.Dict) and _TAKEN.isdisjoint(space):
        names = {key: "observation" if key == "state" and "observation" not in space.spaces else key for key in space}
        return [field for key, name in names.items() for field in _fields(space[key], (name,), (key,))]
    is_rgb = isinstance(space, spaces.Box) and space.shape[2:] == (3,)
    is_pixels = is_rgb and (space.low == 0).all() and (space.high == 255).all()
    return _fields(space, ("pixels" if is_pixels else "observation",))


def _mask(tensordict: TensorDictBase | None, key: str, n: int) -> np.ndarray:
    mask = None if tensordict is None else tensordict.get(key, None)
    return np.ones(n, bool) if mask is None else np.broadcast_to(detached(mask).reshape(-1), n)


def _stacked(space: Any) -> spaces.Space[Any] | None:
    """For a Tuple of like parts, which TorchRL holds in one tensor, the space of that tensor."""
    parts: Any = space.spaces if isinstance(space, spaces.Tuple) else ()
    if len({(type(part), part.shape, part.dtype) for part in parts}) != 1:
        return None
    if isinstance(parts[0], spaces.Discrete):
        return spaces.MultiDiscrete([part.n for part in parts], start=[part.start for part in parts])
    if isinstance(parts[0], spaces.Box):
        return spaces.Box(*np.stack([bounds(part) for part in parts], 1), dtype=parts[0].dtype.type)
    return None


def _spec(space: Any, n: int) -> TensorSpec:
    if not is_array(space):
        return NonTensor(shape=(n,), example_data="text" if isinstance(space, spaces.Text) else None)
    shape, dtype = (n, *space.shape), torch.from_numpy(np.zeros(0, space.dtype)).dtype
    if isinstance(space, spaces.MultiBinary):
        return Binary(shape=shape, dtype=dtype)
    low, high = bounds(space)
    if isinstance(space, spaces.Box):
        shape = (n, *(space.shape or (1,)))
        if np.isinf(low).all() and np.isinf(high).all():
            return Unbounded(shape, dtype=dtype)
    elif not low.any() and high.min() == high.max():
        return Categorical(int(high.max()) + 1, shape, dtype=dtype)
    elif not low.any() and high.ndim == 1:
        return MultiCategorical(space.nvec.tolist(), dtype=dtype).expand(shape)
    return Bounded(*(torch.tensor(np.broadcast_to(b, shape), dtype=dtype) for b in (low, high)), shape, dtype=dtype)
