"""The optional compiled shrinker. `setup.py` builds it from `kernel.c` where the install finds a C compiler."""

from collections.abc import Callable
from functools import cache
from importlib import import_module

import numpy as np

from envkit.atari.screens import Shrinker, aligned
from envkit.extras import opencv

_SCREEN, _FRAME = (210, 160), (84, 84)


class CompiledShrinker(Shrinker):
    """A `Shrinker` for the usual sizes that does its work in one call of `kernel`."""

    def __init__(self, table: np.ndarray, kernel: Callable[..., None]) -> None:
        super().__init__(table, _SCREEN, _FRAME)
        self._kernel, self._greys = kernel, _for_pairs(table.tobytes())

    def shrink(self) -> np.ndarray:
        self._kernel(self.scratch.memory, self._last_memory, self._greys, self._frame_memory)
        return self._frame.copy()


def shrinker_for(table: np.ndarray, screen: tuple[int, int], frame: tuple[int, int]) -> Shrinker:
    """Return the quickest exact shrinker. The arguments are those of `Shrinker`."""
    kernel = installed_kernel() if (screen, frame) == (_SCREEN, _FRAME) else None
    return Shrinker(table, screen, frame) if kernel is None else CompiledShrinker(table, kernel)


@cache
def installed_kernel() -> Callable[..., None] | None:
    """Return the kernel that came with this install, if there is one and it is exact here."""
    try:
        return checked(import_module("envkit.atari._kernel").shrink)
    except (ImportError, TypeError):  # The second comes from a build of another commit's source.
        return None


def checked(kernel: Callable[..., None]) -> Callable[..., None] | None:
    """Return `kernel`, or None if it rounds otherwise than this build of OpenCV."""
    cv2 = opencv()
    shrinker = CompiledShrinker(np.arange(256, dtype=np.uint8), kernel)
    # In noise, one average in 200 falls on a half.
    for picture in np.random.default_rng(0).integers(256, size=(16, *_SCREEN), dtype=np.uint8):
        for screen in shrinker.scratch.screens:
            np.asarray(screen)[:] = picture
        if not np.array_equal(shrinker.shrink(), cv2.resize(picture, _FRAME, interpolation=cv2.INTER_AREA)):
            return None
    return kernel


@cache
def _for_pairs(table: bytes) -> bytearray:
    greys, (memory, pairs) = np.frombuffer(table, np.uint8), aligned(256 * 256)
    pairs[:] = np.maximum.outer(greys, greys).ravel() if len(greys) == 256 else greys
    return memory
