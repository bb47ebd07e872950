"""From two raw screens to one pooled, grey, resized frame, redoing only the tiles that changed.

`setup.py` builds `kernel.c`, a compiled twin of that, where the install finds a C compiler.
OpenCV starts no threads for frames this small, so its global settings are left alone.
"""

import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.extras import opencv
from envkit.snapshots.stella import Probe

Size = tuple[int, int]  # Rows and columns.
Kernel = Callable[..., None]

_SCREEN, _FRAME, _TILES = (210, 160), (84, 84), (42, 4)  # The usual sizes. A tile of 5x40 makes 2x21 of the frame.
_TABLES: dict[tuple[str, str], np.ndarray] = {}  # At most 64 KiB for each game played in this process.


def grey_table(ale: Any, game: str, grayscale: str) -> np.ndarray:
    """Return the grey of each palette index ("ale"), or of each pooled pair of indices ("opencv").

    ALE has no call for its palette, so the console is made to show each colour once. That spoils the screen, so a
    reset must follow.
    """
    if (game, grayscale) not in _TABLES:
        palette = _palette(ale, ale.getScreenGrayscale if grayscale == "ale" else ale.getScreenRGB)
        if grayscale == "opencv":
            cv2 = opencv()
            palette = cv2.cvtColor(np.maximum(palette[:, None], palette[None]), cv2.COLOR_RGB2GRAY).ravel()
        _TABLES[game, grayscale] = palette
    return _TABLES[game, grayscale]


def _palette(ale: Any, screen: Any) -> np.ndarray:
    state, probe = ale.cloneState(include_rng=True), Probe(ale)
    indices, picture, colours = ale.getScreen(), screen(), []
    try:
        probe.finish_frame()
        for index in range(256):
            probe.fill(index)
            ale.getScreen(indices)
            if indices[0, 0] != index:
                raise SnapshotError("the console did not show the colour that it was given")
            screen(picture)
            colours.append(picture[0, 0].copy())
    finally:
        if probe.mid_frame:
            probe.hang_frame(indices[:0])
        ale.restoreState(state)
    return np.array(colours)


@cache
def _tiling(screen: Size, frame: Size, down: int, across: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tile of each 8-pixel word of two screens, each tile's strips in them, and its places in the frame.

    A strip is a row of a tile. They are listed by screen, then by tile.
    """
    tiles, height = np.arange(down * across).reshape(down, 1, across, 1), screen[0] // down
    owner = np.broadcast_to(tiles, (2, down, height, across, screen[1] // across // 8))
    strips = np.arange(2 * screen[0] * across).reshape(2, down, height, across).swapaxes(2, 3)
    pixels = np.arange(frame[0] * frame[1]).reshape(down, -1, across, frame[1] // across).swapaxes(1, 2)
    return owner.ravel(), strips.reshape(2, tiles.size, -1), pixels.reshape(tiles.size, -1)


@cache
class _Scratch(threading.local):
    """The two newest screens. A thread's envs share them, which keeps them in the CPU's cache."""

    def __init__(self, screen: Size) -> None:
        self.memory, pair = aligned(2 * screen[0] * screen[1])
        self.screens = tuple(each.data for each in pair.reshape(2, *screen))
        self.arrays = pair, pair.view(np.uint64), aligned(pair.size // 8)[1].view(bool)


class Shrinker:
    """Turns pairs of raw screens into frames. It remembers the last pair only to save work.

    `table` is from `grey_table`. Fill the two `scratch.screens` with palette indices, in either order, just before
    each call of `shrink`.
    """

    def __init__(self, table: np.ndarray, screen: Size, frame: Size, tiles: Size, kernel: Kernel | None = None) -> None:
        self.scratch, self._tiling = _Scratch(screen), _tiling(screen, frame, *tiles)
        self._widths = screen[1] // tiles[1], frame[1] // tiles[1]  # A tile's, before and after.
        self._cv2, self._table, self._kernel = opencv(), table, kernel
        self._greys = _for_pairs(table.tobytes()) if kernel else None
        self._last_memory, last = aligned(2 * screen[0] * screen[1])
        self._frame_memory, self._flat = aligned(frame[0] * frame[1])
        self._last, self._frame = last.view(np.uint64), self._flat.reshape(frame)
        self._frame.fill(table[0])  # What two blank screens give.

    def shrink(self) -> np.ndarray:
        """Return the frame for the two screens, as a fresh array."""
        if self._kernel:
            self._kernel(self.scratch.memory, self._last_memory, self._greys, self._frame_memory)
            return self._frame.copy()
        pair, words, differs = self.scratch.arrays
        changed = np.not_equal(words, self._last, differs).nonzero()[0]
        if len(changed):
            cv2, (owner, strips, pixels), (before, after) = self._cv2, self._tiling, self._widths
            tiles = np.bincount(owner[changed]).nonzero()[0]
            # The changed tiles of one screen, one above another, and then those of the other screen.
            both = pair.reshape(-1, before).take(strips.take(tiles, 1).ravel(), 0)
            half = len(both) // 2
            if len(self._table) == 256:
                both = cv2.LUT(both, self._table)
                grey = np.maximum(both[:half], both[half:])
            else:
                grey = self._table.take(cv2.merge((both[:half], both[half:])).view(np.uint16)[..., 0])
            places = pixels.take(tiles, 0).ravel()
            self._flat[places] = cv2.resize(grey, (after, len(places) // after), None, 0, 0, cv2.INTER_AREA).ravel()
            where = changed if len(changed) < 500 else ...  # Beyond that, copying all is quicker than picking.
            self._last[where] = words[where]
        return self._frame.copy()


def shrinker_for(table: np.ndarray, screen: Size, frame: Size) -> Shrinker:
    """Return the quickest exact shrinker. Unusual sizes stay in one piece."""
    if (screen, frame) == (_SCREEN, _FRAME) and is_exact(kernel := installed_kernel()):
        return Shrinker(table, screen, frame, _TILES, kernel)
    return Shrinker(table, screen, frame, (1, 1))


@cache
def installed_kernel() -> Kernel | None:
    """Return the kernel that came with this install, if there is one and it is exact here."""
    try:
        kernel = import_module("envkit.atari._kernel").shrink
        return kernel if is_exact(kernel) else None
    except (ImportError, TypeError):  # The second comes from a build of another commit's source.
        return None


@cache
def is_exact(kernel: Kernel | None) -> bool:
    """Whether tiles, redone by `kernel` or else by NumPy, round as a whole picture does in this build of OpenCV."""
    cv2, shrinker = opencv(), Shrinker(np.arange(256, dtype=np.uint8), _SCREEN, _FRAME, _TILES, kernel)
    # In noise, one average in 200 falls on a half.
    for picture in np.random.default_rng(0).integers(256, size=(16, *_SCREEN), dtype=np.uint8):
        for screen in shrinker.scratch.screens:
            np.asarray(screen)[:] = picture
        if not np.array_equal(shrinker.shrink(), cv2.resize(picture, _FRAME, interpolation=cv2.INTER_AREA)):
            return False
    return True


@cache
def _for_pairs(table: bytes) -> bytearray:
    greys, (memory, pairs) = np.frombuffer(table, np.uint8), aligned(256 * 256)
    pairs[:] = np.maximum.outer(greys, greys).ravel() if len(greys) == 256 else greys
    return memory


def aligned(size: int) -> tuple[bytearray, np.ndarray]:
    """Return zeroed memory, and `size` bytes of it that start on a cache line, which NumPy's own arrays need not."""
    memory = bytearray(size + 64)
    array = np.frombuffer(memory, np.uint8)
    return memory, array[-array.ctypes.data % 64 :][:size]
