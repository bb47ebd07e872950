"""TorchRL."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torchrl.data import Binary, Bounded, Categorical, Composite, MultiCategorical, NonTensor, TensorSpec, Unbounded
from torchrl.envs import EnvBase

from envkit.adapters._source import ManualSource
from envkit.spaces import bounds, detached, is_array

_FLAGS = ("done", "terminated", "truncated")
_TAKEN = frozenset((*_FLAGS, "action", "reward", "next"))


class TorchRLEnv(EnvBase):
    """A batched env that leaves every reset to TorchRL."""

    def __init__(self, envs: VectorEnv) -> None:
        source = ManualSource(envs, "to_torchrl")
        n = source.n
        super().__init__(batch_size=(n,))
        self.vector_env, self._source = envs, source
        self._observation_keys = _observation_keys(source.observation_space)
        observations = {key: _spec(part, n) for key, part in self._by_key(source.observation_space).items()}
        actions = _spec(source.action_space, n)
        self._action_at_top = isinstance(source.action_space, spaces.Dict) and not (
            source.action_space.spaces.keys() & {*observations, *_TAKEN}
        )
        self.observation_spec = Composite(observations, shape=(n,))
        self.full_action_spec = actions if self._action_at_top else Composite(action=actions, shape=(n,))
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
        actions = _arrays(source.action_space, tensordict if self._action_at_top else tensordict.get("action"))
        outcome = source.advance(actions, asked)
        result = self._result(outcome.hidden_observations, outcome.terminated, outcome.truncated)
        result["reward"] = torch.tensor(outcome.rewards, dtype=self.reward_spec.dtype)[:, None]
        if not asked.all():  # Envs that stay still repeat what they were given.
            held = torch.from_numpy(np.flatnonzero(~asked))
            result[held] = tensordict.select(*result.keys(), strict=False)[held]
        return result

    def _result(self, lasts: dict[int, Any], terminated: np.ndarray, truncated: np.ndarray) -> TensorDict:
        """The latest observations, with `lasts` in their rows, and the flags."""
        batches, lasts = self._by_key(self._source.observations), {i: self._by_key(last) for i, last in lasts.items()}
        result = {
            key: _tensors(part, batches[key], {i: last[key] for i, last in lasts.items()}, len(terminated))
            for key, part in self._by_key(self._source.observation_space).items()
        }
        for flag, values in zip(_FLAGS, (terminated | truncated, terminated, truncated), strict=True):
            result[flag] = torch.from_numpy(values[:, None].copy())
        return TensorDict(result, self.batch_size)

    def _by_key(self, value: Any) -> dict[str, Any]:
        """The parts of an observation, a batch or their space, under TorchRL's keys."""
        return {key: value if ours is None else value[ours] for key, ours in self._observation_keys.items()}


def _observation_keys(space: Any) -> dict[str, Any]:
    """From TorchRL's keys, as its `GymWrapper` chooses them, to those of a Dict, or to None for the whole."""
    if isinstance(space, spaces.Dict) and _TAKEN.isdisjoint(space.spaces):
        return {"observation" if key == "state" and "observation" not in space.spaces else key: key for key in space}
    is_rgb = isinstance(space, spaces.Box) and space.shape[2:] == (3,)
    return {"pixels" if is_rgb and (space.low == 0).all() and (space.high == 255).all() else "observation": None}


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


def _parts(space: Any) -> dict[Any, spaces.Space[Any]] | None:
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return space.spaces if isinstance(space, spaces.Dict) else None


def _spec(space: Any, n: int) -> TensorSpec:
    space = space if (whole := _stacked(space)) is None else whole
    if (parts := _parts(space)) is not None:
        return Composite({str(key): _spec(part, n) for key, part in parts.items()}, shape=(n,))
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


def _tensors(space: Any, batch: Any, lasts: dict[int, Any], n: int) -> Any:
    """A copy of `batch` in the form of `_spec(space)`, with `lasts` in their rows."""
    if (parts := _parts(space)) is not None:
        found = {
            str(key): _tensors(part, batch[key], {i: last[key] for i, last in lasts.items()}, n)
            for key, part in parts.items()
        }
        if (whole := _stacked(space)) is not None:
            return torch.stack(list(found.values()), 1).reshape(n, *whole.shape or ())
        return TensorDict(found, (n,))
    rows = np.array(batch, space.dtype) if is_array(space) else list(batch)
    for i, last in lasts.items():
        rows[i] = last
    if isinstance(rows, list):
        return NonTensorStack(*map(NonTensorData, rows))
    return torch.from_numpy(rows[:, None] if isinstance(space, spaces.Box) and not space.shape else rows)


def _arrays(space: Any, value: Any) -> Any:
    """The inverse of `_tensors`."""
    if (parts := _parts(space)) is None:
        return detached(value).reshape(-1, *space.shape) if is_array(space) else tuple(value.tolist())
    stacked = _stacked(space) is not None
    found = {key: _arrays(part, value[:, key] if stacked else value.get(str(key))) for key, part in parts.items()}
    return found if isinstance(space, spaces.Dict) else tuple(found.values())
