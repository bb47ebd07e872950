"""Reading and setting the parts of an Atari console that ALE's saved states leave out.

`cloneState` omits the action that sticky actions repeat, both frame buffers, the video chip's object masks, and
whether a frame is half done. No call reaches them, but a program that runs on the console does. So a `Probe` edits a
saved state to hold a few 6502 instructions in RAM, restores it, and lets the emulator run them as one frame.

The probe leaves the registers and RAM in a mess. Its user ends by restoring a real state, which puts those right and
does not touch the hidden parts.
"""

import struct
from itertools import zip_longest
from typing import Any

import numpy as np

from envkit.errors import SnapshotError
from envkit.snapshots import ale_state, twister
from envkit.snapshots.ale_state import FALSE, State

_CPU, _MEMORY, _TIA = 12, 81, 628  # Where the processor, the RAM and the video chip start in a state's `chips`.
# Words in the processor's part, and then in the video chip's.
_A, _X, _Y, _PC = 0, 1, 2, 5
_FRAME_START, _DISPLAY_START, _DISPLAY_STOP, _DRAWN_UNTIL, _LEFT_IN_LINE = range(5)
_LINES_LAST_FRAME, _LINES_SO_FAR, _VSYNC_ENDS, _OBJECTS, _VBLANK, _BACKGROUND, _CTRLPF = 5, 6, 7, 8, 10, 16, 17
_MOTIONS, _HMOVE_BLANK = range(30, 35), 49

_RAM = 0x80
_END = b"\x85\x00"  # STA VSYNC, with A = 0: the frame ends here.
_HANG = b"\x85\x2c\x4c\x82\x00"  # STA CXCLR; JMP to itself: the emulator gives up and leaves the frame half done.
_SET_MASKS = b"\x86\x0a\x85\x2a" + _END  # STX CTRLPF; STA HMOVE
# LDY SWCHA (the sticks); LDX INPT4 and LDA INPT5 (the buttons); AND #$80, which clears the bit that VSYNC looks at.
_READ_CONTROLS = b"\xac\x80\x02\xa6\x3c\xa5\x3d\x29\x80" + _END
_WAIT = b"\x3e\xff\x00" * 15 + b"\x88\xd0\xd0" + _END  # 15 times ROL $00FF,X; DEY; BNE: 110 cycles a turn

_WIDTH, _LINE_CLOCKS, _BLANK_CLOCKS = 160, 228, 68
_PADDLE_MIDDLE, _PADDLE_STRIDE = 300_000, 23_000

# After the least draw the old action sticks, and after the greatest it cannot.
_STICK, _OBEY = twister.DRAWS_LEAST, twister.DRAWS_GREATEST

Controls = tuple[int, ...]  # The stick, the two buttons, and the paddle's turn.
_LAST_READ_AS: dict[Controls, int] = {}  # The action to try first for some controls.


class Probe:
    """Runs small programs on the emulator `ale`, starting from the state that it is in now, or from `state`.

    The game must not be over, because the emulator then refuses to run. Unless it says otherwise, a method leaves
    the hidden parts as it found them. That includes the last action only if `sticky`, since keeping it takes time.
    """

    def __init__(self, ale: Any, state: State | None = None, sticky: bool = True) -> None:
        self._ale, self._keep = ale, _STICK if sticky else b""
        state = state or ale_state.clone(ale)
        _, is_gnu = ale_state.layout(ale, state.cartridge)
        # The console's own generator is slow to parse, and no program here draws from it. GNU's C++ accepts none.
        console = b"" if is_gnu else _STICK
        self._state = state._replace(left_paddle=_PADDLE_MIDDLE, cycles=0, console=console, sticky=b"")
        self._cpu, self._ram, self._tia = (ale_state.START.size + len(console) + at for at in (_CPU, _MEMORY, _TIA))
        self._display_start = self._word(_DISPLAY_START) - self._word(_FRAME_START)

    @classmethod
    def ready(cls, ale: Any, state: State) -> "Probe":
        """Return a probe for a state that is to be restored, between two frames. The last action is lost."""
        probe = cls(ale, state, sticky=False)
        ale_state.restore(ale, probe._state)
        if ale.game_over():  # It would refuse to run. The reset draws from the console's generator, so it needs that.
            ale_state.restore(ale, state)
            ale.reset_game()
            probe = cls(ale, sticky=False)
        probe.finish_frame()
        return probe

    @property
    def drawn(self) -> int:
        """How many pixels the last frame has drawn, from the top left."""
        rows, clocks = divmod(self._word(_DRAWN_UNTIL) - self._word(_DISPLAY_START), _LINE_CLOCKS)
        return max(rows * _WIDTH + max(clocks - _BLANK_CLOCKS, 0), 0)

    @property
    def mid_frame(self) -> bool:
        """Whether the last frame was left half done, as happens while some games think."""
        return self._word(_LINES_SO_FAR) != self._word(_LINES_LAST_FRAME)

    def finish_frame(self) -> None:
        """End a half-done frame. Otherwise this is an empty frame, which swaps the two frame buffers."""
        self._run(self._loaded(_END, self._keep))

    def hang_frame(self, screen: np.ndarray) -> None:
        """Start a frame, which swaps the buffers, and leave it half done: `screen` drawn as far as in the state."""
        state = self._canvas(_HANG, self._keep)
        self._run(self._loaded(_HANG, self._keep))
        drawn = self.drawn
        if 0 < drawn < screen.size:  # The chip keeps its place in the buffer, and only drawing moves that.
            for row in np.split(screen.ravel()[:drawn], range(_WIDTH, drawn, _WIDTH)):
                start = 0
                for colour, end in _runs(row):
                    # The program touches the chip at clock 9, and it catches up by drawing the clocks since.
                    place = {_DRAWN_UNTIL: 9 - (end - start), _DISPLAY_START: -_WIDTH, _LEFT_IN_LINE: _WIDTH}
                    _put(state, self._tia, {**place, _BACKGROUND: colour * 0x01010101})
                    self._run(state)
                    start = end

    def held_controls(self) -> Controls:
        """Return what the console reads when the last action sticks, or () if none can. This swaps the buffers."""
        if self._keep:
            return self._controls(_STICK)
        self.finish_frame()
        return ()

    def hold(self, controls: Controls) -> int:
        """Make the last action one that reads as `controls`, keep it, and return how often that swapped the buffers."""
        strength = (abs(controls[3]) + 0.5) / _PADDLE_STRIDE
        key, self._keep = (*controls[:3], (controls[3] > 0) - (controls[3] < 0)), _STICK
        for swaps, action in enumerate((_LAST_READ_AS.get(key, 0), *range(18)), 1):
            if self._controls(_OBEY, action, strength) == controls:
                _LAST_READ_AS[key] = action
                return swaps
        raise SnapshotError("The emulator did not take the snapshot's last action.")

    def set_masks(self) -> None:
        """Work out the object masks from the positions and sizes in the state. This swaps the buffers."""
        state = self._loaded(_SET_MASKS, self._keep)
        _put(state, self._cpu, {_X: self._word(_CTRLPF)})
        _put(state, self._tia, dict.fromkeys(_MOTIONS, 0))
        self._run(state)

    def paint(self, first: np.ndarray, second: np.ndarray) -> None:
        """Draw two screens of palette indices into the frame buffers. The second ends up on show.

        A frame always draws from the top left, so each run of one colour is drawn as a frame that stops where the
        run ends, last run first. The buffers take turns. This changes the masks and may change the last action.
        """
        state, empty = self._canvas(_WAIT), self._loaded(_END)
        for pair in reversed(list(zip_longest(_runs(first), _runs(second)))):
            for run in pair:
                self._run(empty) if run is None else self._draw(state, *run)

    def fill(self, colour: int) -> None:
        """Show a screen whose first line has one palette index, and change whatever `paint` changes."""
        self._draw(self._canvas(_WAIT), colour, _WIDTH)

    def _canvas(self, program: bytes, generator: bytes = b"") -> bytearray:
        """Return the state with `program` about to run, and only the background on show."""
        state = self._loaded(program, generator)
        _put(state, self._tia, {_OBJECTS: 0, _VBLANK: 0})
        flag = self._tia + 4 * _HMOVE_BLANK
        state[flag : flag + 8] = FALSE * 2  # It, and the Cosmic Ark effect after it.
        return state

    def _draw(self, state: bytearray, colour: int, pixels: int) -> None:
        row, column = divmod(pixels - 1, _WIDTH)
        clock = self._display_start + row * _LINE_CLOCKS + _BLANK_CLOCKS + column + 1
        # A cycle is 3 clocks. The loop spends most of them; the rest come from starting the frame in mid-line.
        turns, late = divmod(clock - 6, 330)
        entry = _RAM
        if late >= _LINE_CLOCKS:  # One turn more, entered 10 instructions in.
            turns, late, entry = turns + 1, late - 120, _RAM + 30
        _put(state, self._cpu, {_Y: turns, _PC: entry})
        # A PAL console takes the colour's lowest bit from the count of lines.
        _put(state, self._tia, {_FRAME_START: -late, _BACKGROUND: colour * 0x01010101, _LINES_LAST_FRAME: colour})
        self._run(state)

    def _controls(self, generator: bytes, action: int = 0, strength: float = 1.0) -> Controls:
        self._run(self._loaded(_READ_CONTROLS, generator), action, strength)
        result = ale_state.clone(self._ale)
        right_button, left_button, stick = struct.unpack_from("<3i", result.chips, _CPU)
        return stick, left_button >> 7, right_button >> 7, result.left_paddle - _PADDLE_MIDDLE

    def _loaded(self, program: bytes, generator: bytes = b"") -> bytearray:
        """Return the state with `program` about to run, at the start of a line, with nothing left to draw."""
        state = bytearray(bytes(self._state._replace(sticky=generator) if generator else self._state))
        struct.pack_into(f"<{len(program)}i", state, self._ram, *program)
        _put(state, self._cpu, {_A: 0, _X: 0, _PC: _RAM})
        _put(state, self._tia, {_FRAME_START: 0, _DRAWN_UNTIL: self._word(_DISPLAY_STOP), _VSYNC_ENDS: -1})
        return state

    def _run(self, state: bytearray, action: int = 0, strength: float = 1.0) -> None:
        ale_state.restore(self._ale, state)
        self._ale.act(action, strength)

    def _word(self, index: int) -> int:
        return struct.unpack_from("<i", self._state.chips, _TIA + 4 * index)[0]


def _put(state: bytearray, start: int, words: dict[int, int]) -> None:
    for index, value in words.items():
        struct.pack_into("<I", state, start + 4 * index, value & 0xFFFFFFFF)


def _runs(screen: np.ndarray) -> list[tuple[int, int]]:
    """Return each run of one colour, in drawing order, as (colour, pixels up to its end)."""
    pixels = screen.ravel()
    ends = np.append(np.flatnonzero(pixels[1:] != pixels[:-1]) + 1, pixels.size)
    return list(zip(pixels[ends - 1].tolist(), ends.tolist(), strict=True))
