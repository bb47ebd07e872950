"""Recording all that one env does to a single file, for `--video`."""

import os
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.vec.wrappers.base import Infos, Step, VecWrapper
from envkit.vec.wrappers.video import camera_for
from envkit.video.camera import Film


class RecordVideo(VecWrapper):
    """Records every reset and step of env `index`, at the speed of real time. `close` finishes the file."""

    def __init__(self, envs: VectorEnv, path: str | os.PathLike[str], index: int = 0) -> None:
        super().__init__(envs)
        camera, self._row = camera_for(self, index)
        self._film = Film(camera, path)

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        if mask[self._row]:
            self._film.shoot()
        return observations, infos

    def after_step(self, *step: Any) -> Step:  # type: ignore[override]
        outcome = self.outcome(*step[:5])
        self._film.after_step(outcome)
        if outcome.began[self._row]:
            self._film.shoot()
        return step[:5]

    def close(self, **kwargs: Any) -> None:
        try:
            self._film.close()
        finally:
            super().close(**kwargs)

    def _before_step(self, actions: Any) -> Any:
        self._film.before_step()
        return actions
