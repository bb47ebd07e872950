"""Record some of one env's episodes while it trains."""

import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from envkit.checks import whole_number
from envkit.vec.wrappers.base import Options, VecWrapper
from envkit.video.camera import Camera
from envkit.video.file import check_video_path, free_path


class VecVideo(VecWrapper):
    """Writes a video of every `every`-th episode of one env, starting with its first. Needs the `video` extra.

    Only that env is rendered, and only in those episodes. Frames are encoded as they come, so memory stays flat. The
    files are `env0-episode000000.mp4` and so on, and play in real time. Each appears when its episode ends, or at
    `close()`. No file is overwritten: a name that is taken gets `-2`. Where lives are episodes and the env has a
    Monitor, a video is a whole game. It ends with the episode's last frame, except over Gymnasium's `AsyncVectorEnv` in
    same-step mode.

    Args:
        envs: A vector env in any autoreset mode, whose env `index` has `render_mode="rgb_array"`.
        folder: Where the files go. It is created.
        index: The env to record. With several agents, it counts envs and not rows.
        every: Episodes of that env from one video to the next.
    """

    def __init__(self, envs: VectorEnv, folder: str | os.PathLike[str], index: int = 0, every: int = 1) -> None:
        super().__init__(envs)
        self._every, self._camera = whole_number("every", every), Camera(envs, index)
        self._stem = Path(folder).expanduser().absolute() / f"env{index}-episode"
        check_video_path(self._stem.with_suffix(".mp4"))
        self._stem.parent.mkdir(parents=True, exist_ok=True)
        self._number, self._steps, self._game_goes_on = 0, 0, False
        weakref.finalize(self, self._camera.stop)  # A script that never closes its envs still gets its last video.

    def close(self, **kwargs: Any) -> None:
        """Finish the video under way, and close the envs."""
        try:
            self._next_episode()
        finally:
            super().close(**kwargs)

    def envkit_snapshot(self) -> dict[str, Any]:
        """The count of episodes. The files stay with this object."""
        self._camera.collect()
        return {"number": self._number, "steps": self._steps, "goes_on": self._game_goes_on}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Finish the video under way, and go on counting from the snapshot. Recording starts with the next episode."""
        self._next_episode()
        self._number, self._steps, self._game_goes_on = state["number"], state["steps"], state["goes_on"]

    def _before_step(self, actions: Any) -> Any:
        self._camera.before_step()
        return actions

    def _before_reset(self, seed: Any, options: Options) -> tuple[Options, np.ndarray]:
        options, mask = super()._before_reset(seed, options)
        own = dict(enumerate(seed)).get(self._camera.row) if np.iterable(seed) else seed
        if own is not None and mask[self._camera.row]:  # A seed starts a new game.
            self._game_goes_on = False
        return options, mask

    def _after_either(self, *result: Any) -> Any:
        """Finish the video where a game ends, and start one where a game begins."""
        outcome, row = self._outcome(result), self._camera.row
        self._camera.after_step(outcome)
        self._steps += int(outcome.moved[row])
        if outcome.ended[row]:
            self._game_goes_on = row in outcome.goes_on
            if not self._game_goes_on:
                self._next_episode()
        if outcome.began[row]:
            if not self._game_goes_on or row in outcome.reports or outcome.restarted[row]:
                self._next_episode()
                if self._number % self._every == 0:
                    self._camera.start(free_path(Path(f"{self._stem}{self._number:06}.mp4")))
            self._game_goes_on = False
            self._camera.shoot()
        return result

    def _next_episode(self) -> None:
        """Finish the episode under way. One without a step does not count."""
        self._number, self._steps = self._number + (self._steps > 0), 0
        self._camera.stop()
