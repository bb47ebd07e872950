from dataclasses import replace

import gymnasium
from gymnasium.envs.registration import EnvSpec

from envkit.introspection.layers import layers
from envkit.wrappers._base import Wrapper


class RemoveTimeLimit(Wrapper):
    """Takes every step limit out of the stack inside it, however deep.

    The stack is changed in place, so use only the env that comes back. Other wrappers stay, as do limits in
    seconds and truncations by the env itself. `spec.max_episode_steps` becomes None; the registry is untouched.
    """

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        outer: gymnasium.Env = self
        while isinstance(outer, gymnasium.Wrapper):
            inner = outer.env
            if not isinstance(inner, gymnasium.wrappers.TimeLimit):
                outer = inner
            elif getattr(inner, "_max_episode_seconds", None) is None:
                outer.env = inner.env
            else:
                vars(inner)["_max_episode_steps"] = inner._saved_kwargs["max_episode_steps"] = None
                outer = inner
        for layer in layers(self):
            if hasattr(layer, "remove_step_limit"):  # An Atari protocol counts the steps of a game itself.
                layer.remove_step_limit()
            if isinstance(layer, gymnasium.Wrapper):
                layer._cached_spec = None

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The inner spec with this wrapper added and no step limit."""
        spec = super().spec
        if spec is not None and spec.max_episode_steps is not None:
            spec = self._cached_spec = replace(spec, max_episode_steps=None)
        return spec
