"""Record some of one env's episodes while it trains."""

from __future__ import annotations

import itertools
import math
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from envkit.checks import whole_number
from envkit.infos import info_row
from envkit.introspection.monitors import Resumes, lives_in, scoring
from envkit.introspection.screens import Camera
from envkit.introspection.sub_envs import rows_per_env
from envkit.system.video import VideoFile, check_video_path
from envkit.vec.wrappers.base import Infos, Options, Step, VecWrapper

_MOST_EPISODES = 10**12


class VecVideo(VecWrapper):
    """Writes a video of every `every`-th episode of one env, starting with its first. Needs the `video` extra.

    Only that env is rendered, and only in those episodes. Frames are encoded as they come, so memory stays flat. The
    files are `env0-episode000000.mp4` and so on, and play in real time. Each appears when its episode ends, or at
    `close()`. No file is overwritten: a name that is taken gets `-2`. Where lives are episodes and the env has a
    Monitor, a video is a whole game. In same-step mode it lacks the last frame, since the env has been reset by then.

    Args:
        envs: A vector env in any autoreset mode, whose env `index` has `render_mode="rgb_array"`.
        folder: Where the files go. It is created.
        index: The env to record. With several agents, it counts envs and not rows.
        every: Episodes of that env from one video to the next.
    """

    def __init__(self, envs: VectorEnv, folder: str | os.PathLike[str], index: int = 0, every: int = 1) -> None:
        super().__init__(envs)
        self._every = whole_number("every", every, 1, _MOST_EPISODES)
        self._camera, self._row = camera_for(self, index)
        self._camera.check()
        self._stem = Path(folder).expanduser().absolute() / f"env{index}-episode"
        check_video_path(self._stem.with_suffix(".mp4"))
        try:
            self._stem.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(error.errno, f"Cannot make a folder for videos: {error.strerror}", str(folder)) from None
        self._scoring = scoring(envs)[self._row]
        self._has_lives = self._scoring.monitor is not None and self._scoring.resumes is not Resumes.NEVER
        self._number, self._steps, self._lives, self._game_goes_on = 0, 0, math.inf, False
        self._open: list[VideoFile] = []  # The one being written, if any.
        weakref.finalize(self, _close, self._open)  # A script that never closes its envs still gets its last video.

    def after_reset(self, observations: Any, infos: Infos, mask: np.ndarray) -> tuple[Any, Infos]:
        if mask[self._row]:
            self._begin(infos)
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
        row = self._row
        if mask[row] and self.ended[row]:
            self._begin(infos)
        elif mask[row]:
            self._steps += 1
            if terminations[row] or truncations[row]:
                self._end(infos, bool(truncations[row]))
            else:
                self._watch(infos)
        return observations, rewards, terminations, truncations, infos

    def close(self, **kwargs: Any) -> None:
        """Finish the video under way, and close the envs."""
        try:
            self._next_episode()
        finally:
            super().close(**kwargs)

    def envkit_snapshot(self) -> dict[str, Any]:
        """The count of episodes. The files stay with this object."""
        return {"number": self._number, "steps": self._steps, "lives": self._lives, "goes_on": self._game_goes_on}

    def envkit_restore(self, state: dict[str, Any]) -> None:
        """Finish the video under way, and go on counting from the snapshot. Recording starts with the next episode."""
        self._next_episode()
        self._number, self._steps = state["number"], state["steps"]
        self._lives, self._game_goes_on = state["lives"], state["goes_on"]

    def _before_reset(self, seed: Any, options: Options) -> tuple[Options, np.ndarray]:
        options, mask = super()._before_reset(seed, options)
        if seed is not None and mask[self._row]:
            self._game_goes_on = False
        return options, mask

    def _begin(self, infos: Infos) -> None:
        """The env has been reset, to a new game or to the next life."""
        if not self._game_goes_on or self._scoring.report(info_row(infos, self._row), None) is not None:
            self._next_episode()
            if self._number % self._every == 0:
                self._open.append(VideoFile(self._free_name(), self._camera.fps))
        self._game_goes_on = False
        self._watch(infos)

    def _end(self, infos: Infos, truncated: bool) -> None:
        same_step = self._autoreset_mode is AutoresetMode.SAME_STEP
        if self._has_lives and not truncated:
            info = info_row(infos, self._row)
            last = info.get("final_info", {}) if same_step else info
            unreported = self._scoring.report(info, last) is None
            self._game_goes_on = unreported and self._scoring.lost_a_life(last, self._lives)
        if same_step:
            self._begin(infos)
            return
        restarts = self.restarts
        if restarts is None or not restarts.placeholder[self._row]:
            self._watch(infos)
        if not self._game_goes_on:
            self._next_episode()

    def _watch(self, infos: Infos) -> None:
        if self._has_lives:
            self._lives = float(lives_in(infos, np.full(self.num_envs, self._lives))[self._row])
        for video in self._open:
            video.add(self._camera.frame())

    def _next_episode(self) -> None:
        """Finish the episode under way. One without a step does not count."""
        played, self._steps = self._steps > 0, 0
        self._number += played
        if played:
            _close(self._open)
        elif self._open:
            self._open.pop().discard()

    def _free_name(self) -> Path:
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        names = (Path(f"{self._stem}{self._number:06}{ending}.mp4") for ending in endings)
        return next(name for name in names if not name.exists())


def camera_for(envs: VecWrapper, index: int) -> tuple[Camera, int]:
    """Return a camera on env `index`, and that env's first row."""
    rows = rows_per_env(envs)
    index = whole_number("index", index, 0, envs.num_envs // rows - 1)
    return Camera(envs, index), index * rows


def _close(videos: list[VideoFile]) -> None:
    while videos:
        videos.pop().close()
