"""A video of one env of a vector env."""

import os
from contextlib import suppress
from typing import Any

import numpy as np

from envkit.introspection.layers import layers
from envkit.outcomes.record import Outcome
from envkit.video.file import VideoFile
from envkit.video.screens import as_rgb, fps_in, frame_rate, screen

Frame = np.ndarray | str  # A picture, or why there is none.


class Camera:
    """Renders env `index` of a vector env, and no other.

    `inside` has envkit's `call`, `get_attr` and `apply`. Where `apply` is not implemented, `render` is called by name,
    so that a same-step autoreset hides the last frame, and Atari plays at its metadata's rate.

    Attributes:
        fps: The env's steps in a second of its own time.
        row: The env's first row.
    """

    def __init__(self, inside: Any, index: int, rows_per_env: int = 1) -> None:
        self._inside, self._chosen, self.row, self._tapped = inside, [index], index * rows_per_env, False
        if (mode := inside.get_attr("render_mode", self._chosen)[0]) != "rgb_array":
            raise ValueError(
                f"Cannot record a video: env {index} has render_mode={mode!r}. "
                "Build the envs with render_mode='rgb_array'."
            )
        try:
            (self.fps,), self._applies = inside.apply(frame_rate, self._chosen), True
        except NotImplementedError:
            self.fps, self._applies = fps_in(inside.get_attr("metadata", self._chosen)), False

    def frame(self) -> np.ndarray:
        """What the env shows now. Raises ValueError if it cannot draw."""
        if self._applies:
            return _checked(*self._inside.apply(screen, self._chosen))
        return _checked(as_rgb(*self._inside.call("render", indices=self._chosen)))

    def before_step(self) -> None:
        """Have the env rendered inside its next step, before an autoreset can follow."""
        if self._applies:
            self._tapped = True
            self._inside.apply(_Tap.attach, self._chosen)

    def after_step(self, outcome: Outcome) -> list[np.ndarray]:
        """The frames of that step: none if the env did not make one, and one for each action of an `ActionChunk`."""
        if self._applies:
            return [_checked(frame) for frame in self.collect()]
        shows_it = outcome.moved[self.row] and not (outcome.began[self.row] or outcome.failed[self.row])
        return [self.frame()] if shows_it else []

    def collect(self) -> list[Frame]:
        """Undo `before_step`, and return what was rendered since."""
        tapped, self._tapped = self._tapped, False
        return self._inside.apply(_Tap.collect, self._chosen)[0] if tapped else []


class Film(VideoFile):
    """A video file of what `camera` sees. Call `before_step` and `after_step` around each step."""

    def __init__(self, camera: Camera, path: str | os.PathLike[str]) -> None:
        self._camera, self.before_step, self.has_steps = camera, camera.before_step, False
        super().__init__(path, camera.fps)

    def shoot(self) -> None:
        """Add what the env shows now, as after a reset."""
        self.add(self._camera.frame())

    def after_step(self, outcome: Outcome) -> None:
        """Add the frames of the step, which never belong to the next episode."""
        self.has_steps |= bool(outcome.moved[self._camera.row])
        for frame in self._camera.after_step(outcome):
            self.add(frame)

    def discard(self) -> None:
        with suppress(RuntimeError):  # The envs may be closed, or in the middle of a step.
            self._camera.collect()  # After a step that failed, the env would go on rendering.
        super().discard()


class _Tap:
    """Stands in for a layer's `step` until it is collected, so that snapshots never meet it."""

    def __init__(self, env: Any, layer: Any) -> None:
        self._env, self._step, self.replaced = env, layer.step, vars(layer).get("step")
        self.frames: list[Frame] = []

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        self.frames.append(screen(self._env))
        return result

    @staticmethod
    def attach(env: Any) -> None:
        _Tap.collect(env)
        layer = _filmed(env)
        layer.step = _Tap(env, layer)

    @staticmethod
    def collect(env: Any) -> list[Frame]:
        own = vars(_filmed(env))
        if not isinstance(tap := own.get("step"), _Tap):
            return []
        del own["step"]
        if tap.replaced is not None:
            own["step"] = tap.replaced
        return tap.frames


def _filmed(env: Any) -> Any:
    """The layer whose every step gives a frame: the one inside an `ActionChunk`, or else the outermost."""
    return next((layer.env for layer in layers(env)[::-1] if getattr(type(layer), "filmed_inside", False)), env)


def _checked(frame: Frame) -> np.ndarray:
    if isinstance(frame, str):
        raise ValueError(f"Cannot record a video. {frame}")
    return frame
