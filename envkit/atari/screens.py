"""From two raw screens to one pooled, grey, resized frame, redoing only the tiles that changed.

OpenCV starts no threads for frames this small, so its global settings are left alone.
"""

import threading
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from envkit.errors import SnapshotError
from envkit.extras import opencv
from envkit.snapshots.stella import Probe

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


class _Tiling(NamedTuple):
    """Equal tiles of a screen that resize on their own, one above another, to just what the whole screen gives."""

    strip: int  # A tile's width on the screen.
    result: tuple[int, int]  # Its rows and columns in the frame.
    owner: np.ndarray  # The tile of each 8-pixel word of two screens.
    strips: np.ndarray  # For each screen and tile, its rows in two screens that are reshaped to a tile's width.
    pixels: np.ndarray  # For each tile, its places in the flat frame.


@cache
def _tiling(screen: tuple[int, int], frame: tuple[int, int]) -> _Tiling:
    """Cut 210x160 into tiles of 5x40, each of which makes 2x21 of an 84x84 frame. Other sizes stay in one piece."""
    if (screen, frame) == ((210, 160), (84, 84)):
        tiling, cv2 = _cut(screen, frame, 42, 4), opencv()
        # Rounding is up to the OpenCV build. In noise, many averages fall on a half and would show a difference.
        noise = np.random.default_rng(0).integers(256, size=(8, *screen), dtype=np.uint8)
        stacks = noise.reshape(8, -1, 40)[:, tiling.strips[0].ravel()]
        wholes = (cv2.resize(picture, (84, 84), interpolation=cv2.INTER_AREA) for picture in noise)
        parts = (cv2.resize(stack, (21, 336), interpolation=cv2.INTER_AREA) for stack in stacks)
        if all(np.array_equal(a.take(tiling.pixels.ravel()), b.ravel()) for a, b in zip(wholes, parts, strict=True)):
            return tiling
    return _cut(screen, frame, 1, 1)


def _cut(screen: tuple[int, int], frame: tuple[int, int], down: int, across: int) -> _Tiling:
    size, result = ((rows // down, columns // across) for rows, columns in (screen, frame))
    tiles = np.arange(down * across).reshape(down, 1, across, 1)
    owner = np.broadcast_to(tiles, (2, down, size[0], across, size[1] // 8)).ravel()
    strips = np.arange(2 * screen[0] * across).reshape(2, down, size[0], across).swapaxes(2, 3)
    pixels = np.arange(frame[0] * frame[1]).reshape(down, result[0], across, result[1]).swapaxes(1, 2)
    return _Tiling(size[1], result, owner, strips.reshape(2, tiles.size, -1), pixels.reshape(tiles.size, -1))


class _Scratch(threading.local):
    """The two newest screens. A thread's envs share them, which keeps them in the CPU's cache."""

    def __init__(self, screen: tuple[int, int]) -> None:
        self.memory, pair = aligned(2 * screen[0] * screen[1])
        self.screens = tuple(each.data for each in pair.reshape(2, *screen))
        self.arrays = pair, pair.view(np.uint64), aligned(pair.size // 8)[1].view(bool)


_scratch = cache(_Scratch)


class Shrinker:
    """Turns pairs of raw screens into frames. It remembers the last pair only to save work.

    `table` is from `grey_table`, and the sizes are rows and columns. Fill the two `scratch.screens` with palette
    indices, in either order, just before each call of `shrink`.
    """

    def __init__(self, table: np.ndarray, screen: tuple[int, int], frame: tuple[int, int]) -> None:
        self.scratch = _scratch(screen)
        self._cv2, self._table, self._tiling = opencv(), table, _tiling(screen, frame)
        self._last_memory, last = aligned(2 * screen[0] * screen[1])
        self._frame_memory, self._flat = aligned(frame[0] * frame[1])
        self._last, self._frame = last.view(np.uint64), self._flat.reshape(frame)
        self._frame.fill(table[0])  # What two blank screens give.

    def shrink(self) -> np.ndarray:
        """Return the frame for the two screens, as a fresh array."""
        pair, words, differs = self.scratch.arrays
        changed = np.not_equal(words, self._last, differs).nonzero()[0]
        if len(changed):
            cv2, (strip, (rows, columns), owner, strips, pixels) = self._cv2, self._tiling
            tiles = np.bincount(owner[changed]).nonzero()[0]
            # The changed tiles of one screen, one above another, and then those of the other screen.
            both = pair.reshape(-1, strip).take(strips.take(tiles, 1).ravel(), 0)
            half = len(both) // 2
            if len(self._table) == 256:
                both = cv2.LUT(both, self._table)
                grey = np.maximum(both[:half], both[half:])
            else:
                grey = self._table.take(cv2.merge((both[:half], both[half:])).view(np.uint16)[..., 0])
            small = cv2.resize(grey, (columns, rows * len(tiles)), None, 0, 0, cv2.INTER_AREA)
            self._flat[pixels.take(tiles, 0).ravel()] = small.ravel()
            where = changed if len(changed) < 500 else ...  # Beyond that, copying all is quicker than picking.
            self._last[where] = words[where]
        return self._frame.copy()


def aligned(size: int) -> tuple[bytearray, np.ndarray]:
    """Return zeroed memory, and `size` bytes of it that start on a cache line, which NumPy's own arrays need not."""
    memory = bytearray(size + 64)
    array = np.frombuffer(memory, np.uint8)
    return memory, array[-array.ctypes.data % 64 :][:size]
