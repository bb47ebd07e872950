"""Pass every observation of a vector env through a function."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envkit.checks import switch
from envkit.outcomes import Outcome
from envkit.spaces import assemble, describe, leaves, pick, row
from envkit.vec.wrappers.base import Infos, OutcomeWrapper

_ADVICE = "Give VecTransformObservation the observation_space of what func returns for one env."


class VecTransformObservation(OutcomeWrapper, RecordConstructorArgs):
    """Observes `func(observation)`, in `final_obs` too.

    Args:
        envs: Any vector env.
        func: Maps one env's observation to a new one.
        observation_space: One env's new space, if it differs. Results take its dtype; a wrong shape, or a value
            that an integer dtype cannot hold, is a `ValueError`.
        batched: `func` maps a batch of any size to a batch, which is faster. It must not change its argument.
    """

    _needs_arrays = True

    def __init__(
        self,
        envs: VectorEnv,
        func: Callable[[Any], Any],
        observation_space: Space[Any] | None = None,
        *,
        batched: bool = False,
    ) -> None:
        if not callable(func):
            raise TypeError(f"func must be a function from an observation to an observation, not {func!r}.")
        if not isinstance(observation_space, Space | None):
            raise TypeError(f"observation_space must be a Gymnasium space or None, not {observation_space!r}.")
        batched = switch("batched", batched)
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, func=func, batched=batched)
        super().__init__(envs)
        self._func, self._batched = func, batched
        if observation_space is not None:
            self.single_observation_space = observation_space
            self.observation_space = batch_space(observation_space, self.num_envs)

    def _change(self, outcome: Outcome, mask: np.ndarray) -> tuple[Any, np.ndarray, Infos]:
        finals = outcome.hidden_observations
        if finals:
            batch = self._transformed(_batch(self.env.single_observation_space, list(finals.values())), len(finals))
            finals = {index: row(self.single_observation_space, batch, i) for i, index in enumerate(finals)}
        return self._transformed(outcome.observations, self.num_envs), outcome.rewards, outcome.infos_with(finals)

    def _transformed(self, batch: Any, size: int) -> Any:
        space = self.single_observation_space
        if self._batched:
            results = self._func(batch)
        else:
            inner = self.env.single_observation_space
            results = _batch(space, [self._func(row(inner, batch, index)) for index in range(size)])
        return assemble(space, (_fitted(results, path, part, size) for path, part in leaves(space)))


def _batch(space: Space[Any], values: list[Any]) -> Any:
    """Batch values of `space`. Those with no fixed shape, such as text, go in a tuple."""
    columns = [(part, _column(values, path)) for path, part in leaves(space)]
    return assemble(space, (tuple(column) if part.shape is None else np.array(column) for part, column in columns))


def _column(values: list[Any], path: tuple[Any, ...]) -> list[Any]:
    try:
        return [pick(value, path) for value in values]
    except (LookupError, TypeError):
        raise ValueError(f"func returned no {describe('observation', path)}. {_ADVICE}") from None


def _fitted(batch: Any, path: tuple[Any, ...], space: Space[Any], size: int) -> Any:
    (values,) = _column([batch], path)
    if space.shape is None:
        return values
    values, name = np.asarray(values), describe("observation", path)
    if values.shape != (size, *space.shape):
        raise ValueError(f"func gave {name} the shape {values.shape[1:]}, but the space is {space}. {_ADVICE}")
    with np.errstate(invalid="ignore"):
        cast = values.astype(space.dtype, copy=False)
    if cast is not values and cast.dtype.kind != "f" and not np.array_equal(cast, values):
        raise ValueError(f"func gave {name} values that {cast.dtype} cannot hold. {_ADVICE}")
    return cast
