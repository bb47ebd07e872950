"""Writing a video file that a browser plays."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from envkit.extras import require
from envkit.system.files import atomic_write

# For each extension: the container's options, the codec, and the codec's options.
_FORMATS = {
    ".mp4": ({"movflags": "+faststart"}, "libx264", {"preset": "veryfast", "crf": "20"}),
    ".webm": ({}, "libvpx-vp9", {"deadline": "realtime", "cpu-used": "6", "crf": "28", "b": "0"}),
}
_SMALLEST_SIDE = 320  # Of the longer one.


def check_video_path(path: str | os.PathLike[str]) -> None:
    """Raise if this kind of file cannot be written, before any time is spent on envs."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"Cannot write a video to '{path}': its name must end in {' or '.join(_FORMATS)}.")
    if Path(path).is_dir():
        raise ValueError(f"Cannot write a video to '{path}': it is a folder.")
    require("av", "video")


def free_path(path: Path) -> Path:
    """`path`, or, if that is taken, the first that is free with -2, -3 and so on before its extension."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not name.exists())


class VideoFile:
    """Encodes RGB frames as they come, so memory does not hold them. `close` puts the file in place.

    Small frames are enlarged by a whole factor, which keeps pixels sharp. With no frames, no file is written.
    In a forked child it does nothing, since the file is the parent's.
    """

    def __init__(self, path: str | os.PathLike[str], fps: float) -> None:
        from fractions import Fraction  # Slow to import, and every worker imports this module.

        check_video_path(path)
        self._av, self._path, self._stack = require("av", "video"), path, ExitStack()
        self._frames, self._inherited = 0, False
        _ALL.add(self)
        suffix = Path(path).suffix.lower()
        container_options, codec, codec_options = _FORMATS[suffix]
        with self._failing_cleanly():
            # FFmpeg needs the name, because it reads the file again to move the index to the front.
            partial = os.path.abspath(self._stack.enter_context(atomic_write(path)).name)
            self._container = self._stack.enter_context(self._av.open(partial, "w", suffix[1:], container_options))
            self._stream = self._container.add_stream(codec, Fraction(fps).limit_denominator(1001), codec_options)
            self._stream.codec_context.pix_fmt = "yuv420p"  # The only one that every browser decodes.

    def add(self, frame: np.ndarray) -> None:
        """Append a uint8 frame of shape (height, width, 3). One of another size is stretched to the first's."""
        if self._inherited:
            return
        scale = -(-_SMALLEST_SIDE // max(frame.shape[:2]))
        frame = frame.repeat(scale, axis=0).repeat(scale, axis=1)
        frame = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], "edge")  # yuv420p is even.
        if not self._frames:
            self._stream.codec_context.height, self._stream.codec_context.width = frame.shape[:2]
        picture = self._av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")
        picture.pts = self._frames
        with self._failing_cleanly():
            self._container.mux(self._stream.encode(picture))
        self._frames += 1

    def close(self, keep: bool = True) -> None:
        """Finish the file, or else write none and leave an older one of this name as it is. Only once."""
        frames, self._frames = self._frames, 0
        if self._inherited:
            return
        if keep and frames:
            with self._failing_cleanly():
                self._container.mux(self._stream.encode())
                self._stack.close()
        self._stack.__exit__(GeneratorExit, GeneratorExit(), None)  # Any exception makes atomic_write discard.

    @contextmanager
    def _failing_cleanly(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, self._av.FFmpegError) as error:
            self.close(keep=False)
            cause = getattr(error, "strerror", None) or error
            raise OSError(f"Cannot write the video {self._path}: {cause}") from error


_ALL: weakref.WeakSet[VideoFile] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """Keep a forked child from ever freeing an encoder: that waits for threads which only the parent has."""
    for video in _ALL:
        video._inherited = True
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(video))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)
