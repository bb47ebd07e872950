"""Changing each array of an observation or an action by itself, in Dicts and Tuples too."""

from collections.abc import Callable
from typing import Any, ClassVar

import gymnasium
from gymnasium import Space

from envkit.spaces import assemble, assemble_space, leaves, pick
from envkit.wrappers._base import Wrapper

# The space that a leaf becomes, and the function that converts its values. None leaves it alone.
Conversion = tuple[Space[Any], Callable[[Any], Any]] | None


class LeafMap:
    """Converts values of `space` as `choose` says for each leaf. The attribute `space` is made of the new leaves."""

    def __init__(self, space: Space[Any], choose: Callable[[Space[Any]], Conversion]) -> None:
        found = [(path, leaf, choose(leaf)) for path, leaf in leaves(space)]
        self._parts = [(path, None if new is None else new[1]) for path, _, new in found]
        self.converts = any(new for _, _, new in found)
        self.space = assemble_space(space, [leaf if new is None else new[0] for _, leaf, new in found])

    def __call__(self, value: Any) -> Any:
        parts = [convert(pick(value, path)) if convert else pick(value, path) for path, convert in self._parts]
        return assemble(self.space, parts)


class Leafwise(Wrapper, gymnasium.ObservationWrapper):
    """Converts the parts of an observation that a subclass chooses, and passes on the rest."""

    needs: ClassVar[str | None] = None  # What the subclass converts, in words, if an env without it is refused.
    envkit_ignores = ("_parts",)  # It follows from the spaces.

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._parts = LeafMap(space := env.observation_space, self._conversion)
        if self.needs is not None and not self._parts.converts:
            raise TypeError(f"{type(self).__name__} needs {self.needs} in the observation, but its space is {space}.")
        self.observation_space = self._parts.space

    def observation(self, observation: Any) -> Any:
        return self._parts(observation)

    def _conversion(self, leaf: Space[Any]) -> Conversion:
        raise NotImplementedError
