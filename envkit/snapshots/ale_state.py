"""The bytes of ALE's saved states.

A state is a row of little-endian words and length-prefixed strings. ALE trusts what it is given, and may abort the
interpreter on anything else, so `known_outline` must pass before an edited state is restored.
"""

import re
import struct
import sys
from typing import Any

from envkit.errors import SnapshotError
from envkit.snapshots import twister

TRUE, FALSE = b"\xb2\xfa\xb1\xfa", b"\xd2\xba\xd1\xba"
_HEADER, _FOOTER = 28, 8
_LANDMARK = re.compile(b"System|M6502Low|M6532|TIASound|\3\0\0\0TIA|Cartridge|" + TRUE + b"|" + FALSE)
# Where the chips' names and their flags stand in ale-py 0.10 to 0.12, up to the cartridge, whose part varies by game.
_CONSOLE = (
    *(68, 86, *range(118, 143, 4), 154, 691),
    *(703, 786, 790, *range(814, 827, 4), *range(850, 867, 4), 906, 910, 918, 930, 970),
)
_OUTLINES: dict[bytes, tuple[int, ...]] = {}


def serialized(state: Any) -> bytes:
    """Return the bytes of an `ALEState`."""
    try:
        return state.serialize()
    except UnicodeDecodeError:  # Before 0.12, ale-py takes them for text.
        return state.__getstate__()[0]


def deserialized(state: bytes) -> Any:
    """The reverse of `serialized`."""
    return sys.modules["ale_py"].ALEState(state)


def cartridge(state: bytes) -> bytes:
    """Return the checksum of the game that a state is of."""
    return state[_HEADER : _HEADER + 36]


def known_outline(state: bytes) -> tuple[int, ...]:
    """Return the `outline` of a state that this process cloned, or raise `SnapshotError` if it cannot be edited."""
    if cartridge(state) not in _OUTLINES:
        if (found := outline(state))[: len(_CONSOLE)] != _CONSOLE:
            raise SnapshotError("envkit does not know how this version of ale-py lays out its states.")
        _OUTLINES[cartridge(state)] = found
    return _OUTLINES[cartridge(state)]


def outline(state: bytes) -> tuple[int, ...]:
    """Return the places of a state's names and flags, and its length. All states of one game and ale-py agree in them.

    The result is empty for bytes that are not a whole state.
    """
    try:
        bare, sticky = without_generator(state)
        generators = [console_generator(state), *([] if sticky is None else [sticky])]
        if _sized(state) != state or not all(map(twister.is_readable, generators)):
            return ()
        bare = with_console_generator(bare, b"")
    except (ValueError, struct.error):
        return ()
    return *(match.start() for match in _LANDMARK.finditer(bare)), len(bare)


def for_this_system(state: bytes, local: bytes) -> bytes:
    """Return a whole state with its generators in a form that the system which wrote `local` reads."""
    console = console_generator(state)
    if twister.has_position(console) == twister.has_position(console_generator(local)):
        return state
    bare, sticky = without_generator(with_console_generator(state, twister.portable(console)))
    return bare if sticky is None else with_generator(bare, twister.portable(sticky))


def with_generator(state: bytes, generator: bytes) -> bytes:
    """Add the text of the sticky-action generator to a state that was cloned without it."""
    return _sized(state[: -_FOOTER - 4] + TRUE + _string(generator) + state[-_FOOTER:])


def with_frame_number(state: bytes, number: int) -> bytes:
    """Return a state with another count of the frames since the cartridge was loaded."""
    return state[:8] + struct.pack("<I", number & 0xFFFFFFFF) + state[12:]


def comparable(state: bytes) -> bytes:
    """Return a state less what only counts the past: the frames so far, and the console's generator."""
    return with_console_generator(with_frame_number(state, 0), b"")


def console_generator(state: bytes) -> bytes:
    """Return the text of the generator from which a reset draws the console's timer."""
    start = after(state, b"System") + 4
    (length,) = struct.unpack_from("<i", state, start)
    return state[start + 4 : start + 4 + length]


def with_console_generator(state: bytes, generator: bytes) -> bytes:
    """Replace the text that `console_generator` returns."""
    start = after(state, b"System") + 4
    return _sized(state[:start] + _string(generator) + state[start + 4 + len(console_generator(state)) :])


def after(state: bytes, name: bytes) -> int:
    """Return where the part of the chip called `name` starts."""
    return state.index(_string(name)) + 4 + len(name)


def without_generator(state: bytes) -> tuple[bytes, bytes | None]:
    """Split a state into what is cloned without the sticky-action generator, and the text of that, if it has it."""
    body = state[:-_FOOTER]
    if body.endswith(FALSE):
        return state, None
    flag = body.rindex(TRUE)
    if body[flag + 4 :] != _string(body[flag + 8 :]):
        raise ValueError("The generator is cut short.")
    return _sized(body[:flag] + FALSE + state[-_FOOTER:]), body[flag + 8 :]


def _string(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text


def _sized(state: bytes) -> bytes:
    """Correct the length of the string that holds everything between the header and the footer."""
    return state[: _HEADER - 4] + _string(state[_HEADER:-_FOOTER]) + state[-_FOOTER:]
