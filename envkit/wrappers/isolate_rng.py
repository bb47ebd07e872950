"""Give an env its own `np.random`, `random` and torch generator."""

from collections.abc import Container
from functools import partial
from numbers import Integral
from types import MethodType
from typing import Any, SupportsFloat

import gymnasium

from envkit.seeding import Streams, undoing_draws
from envkit.seeding.attributes import seed_attributes, unseeded_attributes
from envkit.wrappers._base import Wrapper


class IsolateRNG(Wrapper):
    """Once there is a seed, the layers inside draw from `streams` in place of the process's generators.

    This holds in `reset`, `step`, `render` and `close`, and in the methods and properties that are reached through
    `get_wrapper_attr` and `set_wrapper_attr`. A reset with a seed starts the streams again, and seeds the env's
    spaces. What `render` draws is put back, so that rendering changes no result.

    Args:
        env: Any env.
        streams: Those that the env was built with.
        given: The ids of the bit generators that the env was given, which it did not make itself.
    """

    def __init__(self, env: gymnasium.Env, streams: Streams | None = None, given: Container[int] = ()) -> None:
        super().__init__(env)
        self.streams = Streams() if streams is None else streams
        self._unseeded = unseeded_attributes(env, given)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and isinstance(seed, Integral) and seed >= 0:  # Any other seed is the env's to refuse.
            self.streams.seed(int(seed))
            self.streams.call(seed_attributes, self.env, int(seed), self._unseeded, self._seeds_actions(seed))
        return self.streams.call(self.env.reset, seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        return self.streams.call_with(self.env.step, action)

    def render(self) -> Any:
        return self.streams.call_with(undoing_draws, self.env.render)

    def close(self) -> None:
        self.streams.call(self.env.close)

    def has_wrapper_attr(self, name: str) -> bool:
        return self.streams.call_with(self.env.has_wrapper_attr, name)

    def get_wrapper_attr(self, name: str) -> Any:
        if name in ("reset", "render"):
            return getattr(self, name)
        value = self.streams.call_with(self.env.get_wrapper_attr, name)
        return partial(self.streams.call, value) if isinstance(value, MethodType) else value

    def set_wrapper_attr(self, name: str, value: Any, **options: bool) -> Any:
        return self.streams.call(self.env.set_wrapper_attr, name, value, **options)

    def _seeds_actions(self, seed: int) -> bool:
        """The caller samples from the action space, and would repeat its actions after each reset with one seed."""
        return False


class IsolateInVector(IsolateRNG):
    """The same for one env of a vector env, which hides this layer. Only the env samples from its action space.

    Attributes:
        from_factory: Whether the action space has the seed that `make_env` gives it, and keeps it at the first reset.
    """

    from_factory = False

    def _seeds_actions(self, seed: int) -> bool:
        return not (self.from_factory and seed == self.streams.first_seed)
