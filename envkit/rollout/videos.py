"""Which episodes of an evaluation are filmed, and which films are kept."""

import mimetypes
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from envkit.checks import one_of, whole_number
from envkit.outcomes import Outcome, Stepper
from envkit.rollout.schedule import Episode
from envkit.video.camera import Camera
from envkit.video.file import check_video_path, free_path
from envkit.wrappers.record_trajectory import success_in


class Videos:
    """Films episodes of the stepper's envs. `video` and `record` are `evaluate`'s."""

    def __init__(self, stepper: Stepper, video: str | os.PathLike[str] | None = None, record: str | int = "all"):
        if not isinstance(video, str | os.PathLike | None) or video == "":
            raise ValueError(f"video must name a folder, or a .mp4 or .webm file, not {video!r}.")
        self._stepper, self._path = stepper, Path(video or "").expanduser().absolute()
        self._cameras: dict[int, Camera] = {}
        self._only_failures, self._knows_success = record == "failures", False
        if isinstance(record, str):
            one_of("record, if it is not a count,", record, ("all", "failures"))
        self._count = np.inf if isinstance(record, str) else whole_number("record", record, 0)
        kind = mimetypes.guess_type(self._path.name)[0] or ""
        self._is_file = self._path.suffix.lower() == ".webm" or kind.startswith(("video/", "image/"))
        if (video is None or self._is_file) and record != "all":
            raise ValueError(f"record={record!r} needs a folder for its videos, but video={video!r} was given.")
        if video is None:
            self._count = 0
        elif self._is_file:
            self._count = 1
            check_video_path(self._path)
        else:
            check_video_path(self._path / "episode.mp4")
            self._path.mkdir(parents=True, exist_ok=True)

    def before_step(self, episodes: Mapping[int, Episode], playing: np.ndarray, beginning: np.ndarray) -> None:
        """Start the films that are due. `beginning` marks the rows that show an episode's first observation."""
        for env in np.flatnonzero((playing & beginning)[:: self._stepper.rows_per_env]).tolist() if self._count else ():
            if env not in self._cameras and (episode := episodes[env]).number < self._count:
                name = f"episode{episode.number:06}{'' if episode.seed is None else f'-seed{episode.seed}'}.mp4"
                episode.video = self._path if self._is_file else free_path(self._path / name)
                camera = self._cameras[env] = Camera(self._stepper.envs, env)
                camera.start(episode.video)
                camera.shoot()
        for camera in self._cameras.values():
            camera.before_step()

    def after_step(self, outcome: Outcome) -> None:
        for camera in self._cameras.values():
            camera.after_step(outcome)

    def finish(self, env: int, episode: Episode) -> None:
        """Keep or drop the film of an episode that has ended."""
        if self._only_failures:
            successes = [success_in(result.info) for result in episode.results]
            self._knows_success |= any(success is not None for success in successes)
            if not (self._knows_success or all(result.capped for result in episode.results)):
                raise ValueError(
                    "record='failures' needs is_success or success in each episode's last info, but this env's has "
                    f"only {list(episode.results[0].info)}. Add it in a wrapper, or use record='all'."
                )
            episode.video = None if all(successes) else episode.video
        self.stop(env, keep=episode.video is not None)

    def stop(self, env: int, keep: bool) -> None:
        if env in self._cameras:
            self._cameras.pop(env).stop(keep)

    def close(self) -> None:
        for env in list(self._cameras):
            self.stop(env, keep=False)
