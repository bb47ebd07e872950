"""A video of one env of a vector env."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from envkit.checks import whole_number
from envkit.introspection.layers import layers
from envkit.introspection.sub_envs import rows_per_env, sub_envs
from envkit.outcomes.record import Outcome
from envkit.video.file import VideoFile
from envkit.video.screens import as_rgb, fps_in, frame_rate, screen

Frame = np.ndarray | str  # A picture, or why there is none.


class Camera:
    """Films env `index` of a vector env, whose first row is `row`. Between videos, its methods do nothing.

    Call `shoot` where an episode begins, and `before_step` and `after_step` around each step. Where the envs cannot
    `apply` a function, a same-step autoreset hides the last frame, and Atari plays at its metadata's rate.
    """

    def __init__(self, envs: Any, index: int) -> None:
        self._inside, rows = sub_envs(envs), rows_per_env(envs)
        index = whole_number("index", index, 0, envs.num_envs // rows - 1)
        self._chosen, self.row = [index], index * rows
        if (mode := self._inside.get_attr("render_mode", self._chosen)[0]) != "rgb_array":
            raise ValueError(
                f"Cannot record a video: env {index} has render_mode={mode!r}. "
                "Build the envs with render_mode='rgb_array'."
            )
        try:
            (self._fps,), self._applies = self._inside.apply(frame_rate, self._chosen), True
        except NotImplementedError:
            self._fps, self._applies = fps_in(self._inside.get_attr("metadata", self._chosen)), False
        self._file: VideoFile | None = None
        self._tapped = self._has_steps = False

    def start(self, path: str | os.PathLike[str]) -> None:
        """Begin a video."""
        self._file, self._has_steps = VideoFile(path, self._fps), False

    def stop(self, keep: bool = True) -> None:
        """End the video. One without a step is not kept."""
        file, self._file = self._file, None
        with suppress(RuntimeError):  # The envs may be closed, or in the middle of a step.
            self.collect()  # After a step that failed, the env would go on rendering.
        if file is not None:
            file.close(keep and self._has_steps)

    def shoot(self) -> None:
        """Add what the env shows. Raises ValueError if it cannot draw."""
        if self._file is not None and self._applies:
            self._add(self._inside.apply(screen, self._chosen))
        elif self._file is not None:
            self._add(map(as_rgb, self._inside.call("render", indices=self._chosen)))

    def before_step(self) -> None:
        """Have the env rendered inside its next step, before an autoreset can follow."""
        if self._file is not None and self._applies:
            self._tapped = True
            self._inside.apply(_Tap.attach, self._chosen)

    def after_step(self, outcome: Outcome) -> None:
        """Add the step's frames: none if the env did not make one, and one for each action of an `ActionChunk`."""
        self._has_steps |= (moved := bool(outcome.moved[self.row]))
        if outcome.is_step:
            self._add(self.collect())
        if moved and not (self._applies or outcome.began[self.row] or outcome.failed[self.row]):
            self.shoot()

    def collect(self) -> list[Frame]:
        """Undo `before_step`, and return what was rendered since."""
        tapped, self._tapped = self._tapped, False
        return self._inside.apply(_Tap.collect, self._chosen)[0] if tapped else []

    def _add(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if isinstance(frame, str):
                raise ValueError(f"Cannot record a video. {frame}")
            if self._file is not None:
                self._file.add(frame)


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
