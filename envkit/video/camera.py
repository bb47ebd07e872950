"""A video of one env of a vector env."""

from __future__ import annotations

import os
from typing import Any

import gymnasium
import numpy as np

from envkit.introspection.layers import layers
from envkit.outcomes.record import Outcome
from envkit.video.file import VideoFile
from envkit.video.screens import as_rgb, fps_in, frame_rate, screen

Frame = np.ndarray | str  # A picture, or why there is none.
_TAKEN: dict[int, list[Frame]] = {}  # By the `id` of an env in this process, the frames of its latest step.


class Camera:
    """Renders one env of a vector env, and no other.

    Args:
        inside: An object with envkit's `call` and `apply`. Where `apply` is not implemented, the env's `render` is
            called by name, so that a same-step autoreset hides the last frame, and Atari plays at its metadata's rate.
        index: The env.
        rows_per_env: How many agents an env has.

    Attributes:
        fps: The env's steps in a second of its own time.
        row: The env's first row.

    Raises:
        ValueError: The env was not built to return pictures.
    """

    def __init__(self, inside: Any, index: int, rows_per_env: int = 1) -> None:
        self._inside, self._chosen, self.row = inside, [index], index * rows_per_env
        if (mode := self._attribute("render_mode")) != "rgb_array":
            raise ValueError(
                f"Cannot record a video: env {index} has render_mode={mode!r}. "
                "Build the envs with render_mode='rgb_array'."
            )
        try:
            (self.fps,), self._applies = inside.apply(frame_rate, self._chosen), True
        except NotImplementedError:
            self.fps, self._applies = fps_in([self._attribute("metadata")]), False

    def frame(self) -> np.ndarray:
        """What the env shows now. Raises ValueError if it cannot draw."""
        if self._applies:
            return _checked(*self._inside.apply(screen, self._chosen))
        return _checked(as_rgb(*self._inside.call("render", indices=self._chosen)))

    def before_step(self) -> None:
        """Have the env rendered inside its next step, before an autoreset can follow."""
        if self._applies:
            self._inside.apply(_Tap.attach, self._chosen)

    def after_step(self, outcome: Outcome) -> list[np.ndarray]:
        """The frames of that step: none if the env did not make one, and one for each action of an `ActionChunk`."""
        if self._applies:
            return [_checked(frame) for frame in self._inside.apply(_Tap.collect, self._chosen)[0]]
        shows_it = outcome.moved[self.row] and not (outcome.began[self.row] or outcome.failed[self.row])
        return [self.frame()] if shows_it else []

    def cancel(self) -> None:
        """Undo `before_step`, if the step never came."""
        if self._applies:
            self._inside.apply(_Tap.collect, self._chosen)

    def _attribute(self, name: str) -> Any:
        try:
            return self._inside.call("get_wrapper_attr", name, indices=self._chosen)[0]
        except NotImplementedError:
            raise NotImplementedError(
                "Cannot record a video: this vector env holds no separate envs, so one cannot be rendered alone. "
                "Build the envs with envkit.make_vec."
            ) from None


class Film(VideoFile):
    """A video file of what `camera` sees. Call `before_step` and `after_step` around each step."""

    def __init__(self, camera: Camera, path: str | os.PathLike[str]) -> None:
        super().__init__(path, camera.fps)
        self._camera, self.before_step, self.has_steps = camera, camera.before_step, False

    def shoot(self) -> None:
        """Add what the env shows now, as after a reset."""
        self.add(self._camera.frame())

    def after_step(self, outcome: Outcome) -> None:
        """Add the frames of the step, which never belong to the next episode."""
        self.has_steps |= bool(outcome.moved[self._camera.row])
        for frame in self._camera.after_step(outcome):
            self.add(frame)


class _Tap:
    """Stands in for an env's `step` for one call. Between steps the env is as it was, so snapshots never meet this."""

    def __init__(self, env: Any) -> None:
        self._env, self._own_step = env, vars(env).get("step")

    @staticmethod
    def attach(env: Any) -> None:
        _Tap.collect(env)
        vars(env)["step"] = _Tap(env)

    @staticmethod
    def collect(env: Any) -> list[Frame]:
        if isinstance(tap := vars(env).get("step"), _Tap):
            tap._detach()
        return _TAKEN.pop(id(env), [])

    def __call__(self, action: Any) -> Any:
        self._detach()
        env = self._env
        frames = _TAKEN[id(env)] = []
        chunks = [layer for layer in layers(env) if getattr(type(layer), "filmed_inside", False)]
        if not chunks:
            result = env.step(action)
            frames.append(screen(env))
            return result
        chunk, inner = chunks[-1], chunks[-1].env
        try:
            chunk.env = _Filmed(inner, env, frames)
            return env.step(action)
        finally:
            chunk.env = inner

    def _detach(self) -> None:
        del vars(self._env)["step"]
        if self._own_step is not None:
            self._env.step = self._own_step


class _Filmed(gymnasium.Wrapper):
    """Renders the whole stack after each step of the layer that it wraps."""

    def __init__(self, env: gymnasium.Env, whole: gymnasium.Env, frames: list[Frame]) -> None:
        super().__init__(env)
        self._whole, self._frames = whole, frames

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._frames.append(screen(self._whole))
        return result


def _checked(frame: Frame) -> np.ndarray:
    if isinstance(frame, str):
        raise ValueError(f"Cannot record a video. {frame}")
    return frame
