"""Recording all that one env does to a single file, for `--video`."""

import os
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.vec.wrappers.base import Infos, Step, VecWrapper
from envkit.vec.wrappers.video import camera_for
from envkit.video.file import VideoFile, check_video_path

__all__ = ["RecordVideo", "VideoFile", "check_video_path"]


class RecordVideo(VecWrapper):
    """Records env `index` after each of its resets and steps, at the speed of real time. `close` finishes the file.

    The envs must be built with `render_mode="rgb_array"`.
    """

    def __init__(self, envs: VectorEnv, path: str | os.PathLike[str], index: int = 0) -> None:
        super().__init__(envs)
        self._camera, self._row = camera_for(self, index)
        self._video = VideoFile(path, self._camera.fps)

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        self._capture(mask)
        return observations, infos

    def after_step(
        self,
        observations: Any,
        rewards: np.ndarray,
        terminations: np.ndarray,
        truncations: np.ndarray,
        infos: Infos,
        mask: np.ndarray,
    ) -> Step:
        self._capture(mask)
        return observations, rewards, terminations, truncations, infos

    def close(self, **kwargs: Any) -> None:
        try:
            self._video.close()
        finally:
            super().close(**kwargs)

    def _capture(self, mask: np.ndarray) -> None:
        if mask[self._row]:
            self._video.add(self._camera.frame())
