"""The optional compiled shrinker. `hatch_build.py` builds it from `kernel.c` where the install finds a C compiler."""

from __future__ import annotations

import ctypes
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from envkit.atari.screens import Shrinker
from envkit.extras import opencv

_SCREEN, _FRAME = (210, 160), (84, 84)
_SOURCE = Path(__file__).with_suffix(".c")


class CompiledShrinker(Shrinker):
    """A `Shrinker` for the usual sizes that does its work in one call of `kernel`."""

    def __init__(self, table: np.ndarray, kernel: Callable[..., None]) -> None:
        super().__init__(_for_pairs(table.tobytes()), _SCREEN, _FRAME)
        self._kernel = kernel
        self._addresses = [ctypes.c_void_p(array.ctypes.data) for array in (self._last, self._table, self._frame)]

    def shrink(self) -> np.ndarray:
        self._kernel(self.scratch.address, *self._addresses)
        return self._frame.copy()


def shrinker_for(table: np.ndarray, screen: tuple[int, int], frame: tuple[int, int]) -> Shrinker:
    """Return the quickest exact shrinker. The arguments are those of `Shrinker`."""
    kernel = installed_kernel() if (screen, frame) == (_SCREEN, _FRAME) else None
    return Shrinker(table, screen, frame) if kernel is None else CompiledShrinker(table, kernel)


@cache
def installed_kernel() -> Callable[..., None] | None:
    """Return the kernel that came with this install, if there is one and it is exact here."""
    try:
        # With its source's checksum in the name, a library left from another commit of a checkout is never loaded.
        return load(_SOURCE.with_name(f"kernel-{zlib.crc32(_SOURCE.read_bytes()):08x}.so"))
    except OSError:
        return None


def load(library: Path) -> Callable[..., None] | None:
    """Return a library's kernel, or None if it rounds otherwise than this build of OpenCV."""
    kernel, cv2 = ctypes.PyDLL(str(library)).shrink, opencv()
    kernel.restype = None
    shrinker = CompiledShrinker(np.arange(256, dtype=np.uint8), kernel)
    # In noise, one average in 200 falls on a half.
    for picture in np.random.default_rng(0).integers(256, size=(16, *_SCREEN), dtype=np.uint8):
        for screen in shrinker.scratch.screens:
            np.asarray(screen)[:] = picture
        if not np.array_equal(shrinker.shrink(), cv2.resize(picture, _FRAME, interpolation=cv2.INTER_AREA)):
            return None
    return kernel


@cache
def _for_pairs(table: bytes) -> np.ndarray:
    greys = np.frombuffer(table, np.uint8)
    return np.maximum.outer(greys, greys).ravel() if len(greys) == 256 else greys
