"""Tianshou 2."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from tianshou.data import Batch
from tianshou.env import BaseVectorEnv

from envkit.adapters._source import ManualSource
from envkit.infos import info_rows
from envkit.introspection.layers import layers
from envkit.logs.episodes import set_aside
from envkit.spaces import assemble, detached, is_array, leaves, pick, row

Ids = int | list[int] | np.ndarray | None


class TianshouVectorEnv(BaseVectorEnv):
    """A vector env that moves only the envs it is told to, and leaves every reset to its caller.

    An autoreset cannot know the options that a collector will give, so a reset of all envs with options disables it.
    """

    def __init__(self, envs: VectorEnv) -> None:  # The base class's own would start workers.
        self.vector_env: Any = envs
        self._source = ManualSource(envs, "to_tianshou")
        for layer in layers(envs):
            if not hasattr(layer, "step_masked"):
                raise TypeError(
                    f"Tianshou steps some envs without the others, which {type(layer).__name__} cannot do. "
                    "Use envkit.make_vec and the vector wrappers of envkit.vec."
                )
        if isinstance(envs.single_observation_space, spaces.Tuple):
            raise TypeError("Tianshou takes no Tuple observations. Wrap each env in FlattenObservation, or use a Dict.")
        self.env_num = self.wait_num = envs.num_envs
        self.is_async = self.is_closed = False
        self.timeout = None
        self.waiting_id, self.ready_id = [], list(range(self.env_num))
        # The collector samples random actions from one space per env.
        self._action_spaces = [deepcopy(envs.single_action_space) for _ in range(self.env_num)]
        seeds = deepcopy(envs.action_space.np_random).integers(2**31, size=self.env_num)
        for space, seed in zip(self._action_spaces, seeds.tolist(), strict=True):
            space.seed(seed)
        self._manual = ExitStack()
        self._first_infos: dict[int, dict[str, Any]] = {}

    def reset(  # type: ignore[override]
        self, env_id: Ids = None, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        ids, mask = self._ids(env_id)
        if options and len(ids) == self.env_num and self.vector_env.autoreset_mode is AutoresetMode.SAME_STEP:
            self._manual.enter_context(self.vector_env.unwrapped.manual_resets())
        for outcome in self._source.start(mask, seed, options):
            rows = info_rows(outcome.infos, self.env_num)
            self._first_infos.update({i: rows[i] for i in np.flatnonzero(outcome.reset).tolist()})
        observations = [row(self._source.observation_space, self._source.observations, i) for i in ids]
        return _stack(observations), np.array([set_aside(self._first_infos[i], "env_id") for i in ids])

    def step(self, action: Any, id: Ids = None) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        ids, mask = self._ids(id)
        if action is None or len(action) != len(ids):
            raise ValueError(f"Give one action for each of the {len(ids)} envs in id.")
        order, actions = np.zeros(self.env_num, int), self._source.action_space
        order[ids] = np.arange(len(ids))  # Envs that stay still repeat the first action.
        if is_array(actions):
            batch = np.asarray(detached(action))[order]
        else:
            batch = self._source.batch_actions([_plain(actions, action[k]) for k in order])
        outcome = self._source.advance(batch, mask)
        rows, resets = self._source.infos_by_row(outcome)
        self._first_infos.update(resets)
        space, lasts = self._source.observation_space, outcome.last_observations
        observations = [lasts[i] if i in lasts else row(space, outcome.observations, i) for i in ids]
        infos = np.array([set_aside(rows[i], "env_id") | {"env_id": i} for i in ids])
        return _stack(observations), outcome.rewards[ids], outcome.terminated[ids], outcome.truncated[ids], infos

    def seed(self, seed: Any = None) -> list[Any]:
        n = self.env_num
        seeds: list[Any] = [None] * n if seed is None else list(seed) if np.iterable(seed) else [*range(seed, seed + n)]
        self._source.start(np.ones(n, bool), seeds)
        for space, one in zip(self._action_spaces, seeds, strict=True):
            space.seed(one)
        return [[one] for one in seeds]

    def get_env_attr(self, key: str, id: Ids = None) -> list[Any]:
        """Return an attribute of each given env. The spaces are those outside any vector wrappers."""
        ids = self._source.indices(id)
        if key == "action_space":
            return [self._action_spaces[i] for i in ids]
        if key == "observation_space":
            return [self._source.observation_space] * len(ids)
        return self._source.get(key, ids)

    def set_env_attr(self, key: str, value: Any, id: Ids = None) -> None:
        self._source.write(key, value, self._source.indices(id))

    def render(self, **kwargs: Any) -> list[Any]:
        return list(self._source.inside.call("render", **kwargs))

    def close(self) -> None:
        self.vector_env.close()
        self._manual.close()
        self.is_closed = True

    def _ids(self, chosen: Ids) -> tuple[list[int], np.ndarray]:
        ids = self._source.indices(chosen)
        if not ids or len(set(ids)) < len(ids):
            raise ValueError(f"Name at least one env, and none twice, not {chosen!r}.")
        return ids, np.bincount(ids, minlength=self.env_num) > 0


def _plain(space: spaces.Space, action: Any) -> Any:
    """Policies give a Dict's action as a `Batch`, and may give tensors."""
    if isinstance(action, Batch):
        return assemble(space, (detached(pick(action, path)) for path, _ in leaves(space)))
    return detached(action)


def _stack(observations: Sequence[Any]) -> np.ndarray:
    """One array, or an array of objects if their shapes differ."""
    try:
        return np.stack(observations)
    except ValueError:
        return np.fromiter(observations, object, len(observations))
