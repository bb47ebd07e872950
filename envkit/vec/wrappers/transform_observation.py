"""Pass every observation of a vector env through a function."""

from collections.abc import Callable
from typing import Any

from gymnasium import Space
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from envkit.checks import switch
from envkit.spaces import assemble, batch_of, cast, is_array, named_leaves, numbers, row, split
from envkit.vec.wrappers.base import VecWrapper


class VecTransformObservation(VecWrapper, RecordConstructorArgs):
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

    def _after_either(self, *result: Any) -> Any:
        outcome = self._outcome(result)
        if finals := outcome.hidden_observations:
            batch = batch_of(self.env.single_observation_space, list(finals.values()), "final_obs")
            batch = self._transformed(batch, len(finals))
            finals = {index: row(self.single_observation_space, batch, i) for i, index in enumerate(finals)}
        return outcome.changed(self._transformed(outcome.observations, self.num_envs), finals)

    def _transformed(self, batch: Any, size: int) -> Any:
        space, inner, name = self.single_observation_space, self.env.single_observation_space, "func's results"
        results = self._func(batch) if self._batched else [self._func(row(inner, batch, i)) for i in range(size)]
        try:
            parts = split(space, results if self._batched else batch_of(space, results, name), name)
            fitted = [
                cast(numbers(part, (size, *leaf.shape), at), leaf.dtype, at) if is_array(leaf) else part
                for (at, leaf), part in zip(named_leaves(space, name), parts, strict=True)
            ]
        except ValueError as error:
            raise ValueError(f"{error} Give the observation_space of what func returns for one env.") from None
        return assemble(space, fitted)
