"""The base of wrappers that change each array of an observation by itself."""

from typing import Any, ClassVar

import gymnasium
from gymnasium import Space

from envkit.spaces import assemble, assemble_space, leaves, pick
from envkit.wrappers._base import Wrapper


class Leafwise(Wrapper, gymnasium.ObservationWrapper):
    """Converts the parts of an observation that a subclass chooses, in Dicts and Tuples too, and passes on the rest.

    Attributes:
        needs: What the subclass converts, in words. An env with no such part is refused, unless this is None.
    """

    needs: ClassVar[str | None] = None
    envkit_ignores = ("_parts",)  # It follows from the spaces.

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        space = env.observation_space
        found = [(path, leaf, self._convert_space(leaf)) for path, leaf in leaves(space)]
        if self.needs is not None and all(new is None for _, _, new in found):
            raise TypeError(f"{type(self).__name__} needs {self.needs} in the observation, but its space is {space}.")
        self._parts = [(path, None if new is None else self._prepare(old)) for path, old, new in found]
        self.observation_space = assemble_space(space, [old if new is None else new for _, old, new in found])

    def observation(self, observation: Any) -> Any:
        parts = [
            pick(observation, path) if plan is None else self._convert(pick(observation, path), plan)
            for path, plan in self._parts
        ]
        return assemble(self.observation_space, parts)

    def _convert_space(self, leaf: Space[Any]) -> Space[Any] | None:
        """Return the space that `leaf` becomes, or None to leave that part alone."""
        raise NotImplementedError

    def _prepare(self, leaf: Any) -> Any:
        """Work out, once, what `_convert` needs to know about a part. By default, that is its inner space."""
        return leaf

    def _convert(self, value: Any, plan: Any, /) -> Any:
        """Convert one part's `value`, given what `_prepare` returned for that part."""
        raise NotImplementedError
