"""Recording all that one env does to a single file, for `--video`."""

import os
from typing import Any

from gymnasium.vector import VectorEnv

from envkit.vec.wrappers.base import VecWrapper
from envkit.video.camera import Camera


class RecordVideo(VecWrapper):
    """Records every reset and step of env `index`, at the speed of real time. `close` finishes the file."""

    def __init__(self, envs: VectorEnv, path: str | os.PathLike[str], index: int = 0) -> None:
        super().__init__(envs)
        self._film = Camera(envs, index)
        self._film.start(path)

    def _after_either(self, *result: Any) -> Any:
        self._film.after_step(outcome := self._outcome(result))
        if outcome.began[self._film.row]:
            self._film.shoot()
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self._film.stop()
        finally:
            super().close(**kwargs)

    def _before_step(self, actions: Any) -> Any:
        self._film.before_step()
        return actions
