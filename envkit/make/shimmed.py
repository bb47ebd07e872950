"""Shimmy's converter for old Gym envs, fitted to what such envs are really like."""

from types import SimpleNamespace
from typing import Any

import gym
import gymnasium
from gymnasium.utils.step_api_compatibility import convert_to_terminated_truncated_step_api
from shimmy import GymV21CompatibilityV0

from envkit.checks import takes

_FROM_GYM_MAKE = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker", "StepAPICompatibility")


def convert(env: Any, render_mode: str | None) -> gymnasium.Env[Any, Any]:
    """A Gymnasium env for an old one, with its id and its time limit."""
    old_spec, limits = getattr(env, "spec", None), []
    # Gym's own outer wrappers suit only one of its two APIs, and `max_episode_steps=` could not replace their limit.
    while type(env).__module__.startswith("gym.wrappers") and type(env).__name__ in _FROM_GYM_MAKE:
        limits.append(vars(env).get("_max_episode_steps"))
        env = env.env
    layer = env
    while isinstance(layer, gym.Wrapper):
        if type(layer).__name__ == "PassiveEnvChecker":
            vars(layer)["checked_step"] = True  # Its check fails on NumPy 2.
        layer = layer.env
    converted = OldGymEnv(env, render_mode)
    converted.spec = None if old_spec is None else gymnasium.envs.registration.EnvSpec(old_spec.id)
    limit = min(filter(None, limits), default=None)
    return converted if limit is None else gymnasium.wrappers.TimeLimit(converted, limit)


class OldGymEnv(GymV21CompatibilityV0):
    """An env of any release of Gym. Its API changed in several steps, so each method is judged on its own."""

    def __init__(self, env: Any, render_mode: str | None) -> None:
        spaces = {name: getattr(env, name) for name in ("observation_space", "action_space")}
        modern = {name: space for name, space in spaces.items() if isinstance(space, gymnasium.Space)}
        # Shimmy refuses a space that needs no converting.
        super().__init__(env=SimpleNamespace(**spaces | dict.fromkeys(modern, gym.spaces.Discrete(1))))
        self.__dict__.update(modern)
        self.gym_env, self.render_mode = env, render_mode or getattr(env, "render_mode", None)
        metadata = getattr(env, "metadata", None) or {}
        self.metadata = {**metadata, "render_modes": metadata.get("render_modes") or metadata.get("render.modes", [])}
        if "video.frames_per_second" in metadata:
            self.metadata.setdefault("render_fps", metadata["video.frames_per_second"])

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        gymnasium.Env.reset(self, seed=seed)
        bare = self._bare()
        given = {name: value for name, value in (("seed", seed), ("options", options or None)) if value is not None}
        if options and not takes(bare.reset, "options", or_any=True):
            raise TypeError(f"{type(bare).__name__}.reset() has the old Gym API, and takes no options.")
        if seed is not None and not takes(bare.reset, "seed"):
            if callable(getattr(bare, "seed", None)):
                self.gym_env.seed(given.pop("seed"))
            elif not takes(bare.reset, "seed", or_any=True):
                del given["seed"]
                bare.np_random = self.np_random
        result = self.gym_env.reset(**given)
        self._show()
        return result if self._has_info(result) else (result, {})

    def step(self, action: Any) -> Any:
        *result, info = self.gym_env.step(action)
        self._show()
        # The conversion takes a key out of the info, which the env may use again.
        return convert_to_terminated_truncated_step_api((*result, dict(info)))  # type: ignore[arg-type]

    def render(self) -> Any:
        return super().render() if takes(self._bare().render, "mode") else self.gym_env.render()

    def close(self) -> None:
        if hasattr(self.gym_env, "close"):
            self.gym_env.close()

    def __getattr__(self, name: str) -> Any:
        if name == "gym_env" or name.startswith("_"):  # Asked for while the env is being copied.
            raise AttributeError(name)
        return getattr(self.gym_env, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """Write an attribute where it is read from."""
        owner = self.gym_env
        while isinstance(owner, gym.Wrapper) and name not in vars(owner):
            owner = owner.env
        if name in vars(self) or not hasattr(owner, name):
            return super().set_wrapper_attr(name, value, force=force)
        setattr(owner, name, value)
        return True

    def _has_info(self, result: Any) -> bool:
        """Whether a reset gave an observation and an info, and not an observation that ends in a dict."""
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            return False
        return not (isinstance(self.observation_space, gymnasium.spaces.Tuple) and result in self.observation_space)

    def _bare(self) -> Any:
        return getattr(self.gym_env, "unwrapped", self.gym_env)

    def _show(self) -> None:
        """Shimmy would draw a picture at every step in the other modes too."""
        if self.render_mode == "human" and takes(getattr(self._bare(), "render", None), "mode"):
            self.render()
