"""Default reset options for a single env. A vector env keeps its envs' options itself."""

import copy
from collections.abc import Mapping
from typing import Any

import gymnasium

from envkit.wrappers._base import Wrapper


class ResetOptions(Wrapper):
    """Gives a copy of `reset_options` to every `reset()` that brings no options of its own."""

    envkit_ignores = ("options",)  # They are state, so a snapshot fits whatever they were at the start.

    def __init__(self, env: gymnasium.Env, options: Mapping[str, Any] | None = None) -> None:
        self.set_reset_options(options)
        super().__init__(env, options=self._options)

    def set_reset_options(self, options: Mapping[str, Any] | None) -> None:
        """Use `options` from the next reset on."""
        self._options = None if options is None else copy.deepcopy(dict(options))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) if options is None else options)
