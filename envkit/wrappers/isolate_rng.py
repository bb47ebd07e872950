"""Give an env its own `np.random` and `random`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, ClassVar, SupportsFloat

import gymnasium

from envkit.snapshots.streams import Streams
from envkit.wrappers._base import Wrapper


class IsolateRNG(Wrapper):
    """Whatever the layers inside draw from `np.random` and `random` comes from a state of their own.

    This holds in `reset`, `step`, `render` and `close`, and in the methods and properties that are reached through
    `get_wrapper_attr` and `set_wrapper_attr`. A reset with a seed seeds that state too. What `render` draws is put
    back, so that rendering changes no result. `build_isolated` also covers the constructors.

    Args:
        env: Any env.
        seed: Seeds the state until a reset brings a seed. None takes fresh entropy.
    """

    _envkit_state: ClassVar[dict[str, str]] = {"generators": "_generator_states"}

    def __init__(self, env: gymnasium.Env, seed: int | None = None) -> None:
        super().__init__(env, seed=seed)
        self._streams = Streams(seed)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._streams.seed(seed)
        with self._streams:
            return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        with self._streams:
            return self.env.step(action)

    def render(self) -> Any:
        with self._streams:
            before = self._streams.get_state()
            try:
                return self.env.render()
            finally:
                self._streams.set_state(before)

    def close(self) -> None:
        with self._streams:
            self.env.close()

    def has_wrapper_attr(self, name: str) -> bool:
        with self._streams:
            return super().has_wrapper_attr(name)

    def get_wrapper_attr(self, name: str) -> Any:
        with self._streams:
            value = super().get_wrapper_attr(name)
        is_method = isinstance(value, MethodType) and value.__self__ is not self
        return partial(self._call, value) if is_method else value

    def set_wrapper_attr(self, name: str, value: Any, **options: bool) -> Any:
        with self._streams:
            return super().set_wrapper_attr(name, value, **options)

    def _call(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self._streams:
            return method(*args, **kwargs)

    @property
    def _generator_states(self) -> dict[str, Any]:
        return self._streams.get_state()

    @_generator_states.setter
    def _generator_states(self, state: dict[str, Any]) -> None:
        self._streams.set_state(state)


def build_isolated(build: Callable[[], gymnasium.Env], seed: int | None) -> IsolateRNG:
    """Return `build()` inside `IsolateRNG`. The constructors already draw from the env's own state."""
    streams = Streams(seed)
    with streams:
        env = IsolateRNG(build(), seed)
    env._streams = streams
    return env
