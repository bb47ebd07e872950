"""ALE's saved states, taken apart.

A state is a row of little-endian words and length-prefixed strings. ALE trusts what it is given, and may abort the
interpreter on anything else, so `layout` must pass before an edited state is restored.
"""

import re
import struct
import sys
from typing import Any, NamedTuple

from envkit.errors import SnapshotError
from envkit.snapshots import twister

TRUE, FALSE = b"\xb2\xfa\xb1\xfa", b"\xd2\xba\xd1\xba"
START = struct.Struct("<2iI3i i 46s i i")  # Six words, a length, the cartridge, the cycles, and another length.
_LANDMARK = re.compile(b"M6502Low|M6532|TIASound|\3\0\0\0TIA|Cartridge|" + TRUE + b"|" + FALSE)
# Where the chips' names and their flags stand in ale-py 0.10 to 0.12, up to the cartridge, whose part varies by game.
_CHIPS = (
    *(4, *range(36, 61, 4), 72, 609),
    *(621, 704, 708, *range(732, 745, 4), *range(768, 785, 4), 824, 828, 836, 848, 888),
)
_LAYOUTS: dict[bytes, tuple[tuple[int, ...], bool]] = {}


class State(NamedTuple):
    """The parts of a state, in their order. `bytes` joins them."""

    left_paddle: int
    right_paddle: int
    frame_number: int  # Since the cartridge was loaded.
    episode_frame_number: int
    mode: int
    difficulty: int
    cartridge: bytes  # The game's checksum.
    cycles: int
    console: bytes  # The text of the generator from which a reset draws the console's timer.
    chips: bytes
    sticky: bytes  # That of the generator of sticky actions. If it is empty, a restore leaves the emulator's as it is.
    paddle_range: bytes

    def __bytes__(self) -> bytes:
        sticky = TRUE + struct.pack("<i", len(self.sticky)) + self.sticky if self.sticky else FALSE
        rest = self.console + self.chips + sticky
        length = len(self.cartridge) + 8 + len(rest)
        return START.pack(*self[:6], length, self.cartridge, self.cycles, len(self.console)) + rest + self.paddle_range

    def comparable(self) -> "State":
        """Return the state less what only counts the past."""
        return self._replace(frame_number=0, console=b"")

    def outline(self) -> tuple[int, ...]:
        """Return where the chips' names and flags stand, and where they end. A bad generator gives nothing."""
        if not (twister.is_readable(self.console) and twister.is_readable(self.sticky)):
            return ()
        return *(match.start() for match in _LANDMARK.finditer(self.chips)), len(self.chips)


def parse(data: bytes) -> State:
    """The reverse of `bytes(state)`. Other data gives a state with a wrong outline."""
    *words, _, cartridge, cycles, length = START.unpack_from(data.ljust(START.size))
    console, rest = data[START.size : START.size + length], data[START.size + length : -8]
    chips, _, sticky = rest.rpartition(FALSE if rest.endswith(FALSE) else TRUE)
    return State._make((*words, cartridge, cycles, console, chips, sticky[4:], data[-8:]))


def clone(ale: Any, sticky: bool = False) -> State:
    """Return the emulator's state. The generator of sticky actions is slow to write and to read."""
    state = ale.cloneState(include_rng=sticky)
    try:
        return parse(state.serialize())
    except UnicodeDecodeError:  # Before 0.12, ale-py takes the bytes for text.
        return parse(state.__getstate__()[0])


def restore(ale: Any, state: State | bytearray) -> None:
    ale.restoreState(sys.modules["ale_py"].ALEState(bytes(state)))


def layout(ale: Any, cartridge: bytes) -> tuple[tuple[int, ...], bool]:
    """Return the outline of all states of the game in `ale`, and whether this system's generators have GNU's form."""
    if cartridge not in _LAYOUTS:
        state = clone(ale, sticky=True)
        if state.outline()[: len(_CHIPS)] != _CHIPS:
            raise SnapshotError("envkit does not know how this version of ale-py lays out its states.")
        _LAYOUTS[cartridge] = state.outline(), twister.has_position(state.console)
    return _LAYOUTS[cartridge]
