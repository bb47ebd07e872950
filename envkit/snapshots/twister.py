"""The text in which C++ stores a Mersenne Twister, as it stands in ALE's saved states.

The C++ standard's form, used on Windows and macOS, is the last 624 words generated. GNU's form, used on Linux, is a
block of 624 words and then the position in it. The standard form followed by position 624 is read rightly by all.
"""

import random
from collections.abc import Iterable

import numpy as np

_WORDS, _SHIFT, _MATRIX, _TOP_BIT = 624, 397, 0x9908B0DF, 0x80000000


def is_readable(text: bytes) -> bool:
    """Whether `text` has one of the two forms."""
    return text.translate(None, b"0123456789") in (b" " * (_WORDS - 1), b" " * _WORDS)


def has_position(text: bytes) -> bool:
    """Whether `text` has GNU's form."""
    return text.count(b" ") == _WORDS


def portable(text: bytes) -> bytes:
    """Return the same generator in the form that every system reads."""
    *words, position = _parse(text)
    # The words that the block has replaced follow from running the recurrence backwards.
    stream = [0] * (_WORDS + 1) + words
    for index in range(_WORDS, position - 1, -1) if position < _WORDS else ():
        mixed = stream[index + _WORDS] ^ stream[index + _SHIFT]
        joined = (mixed ^ _MATRIX) << 1 | 1 if mixed & _TOP_BIT else mixed << 1
        stream[index] = joined & _TOP_BIT
        if index < _WORDS:
            stream[index + 1] |= joined & (_TOP_BIT - 1)
    return _text([*stream[position + 1 :][:_WORDS], _WORDS])


def advanced(text: bytes, draws: int = 1) -> bytes:
    """Return the generator after more draws, in a form that the system which wrote `text` reads."""
    generator = _generator(text)
    generator.randbytes(4 * draws)
    result = _text(generator.getstate()[1])
    return result if has_position(text) else portable(result)


def draws_between(earlier: bytes, later: bytes) -> int | None:
    """Return how many draws lead from one generator to the other, or None if a few thousand do not."""
    place = _generator(earlier).randbytes(4 * 8192).find(_generator(later).randbytes(32))
    return None if place < 0 else place // 4


def seeded(seed: int) -> bytes:
    """Return the generator just after seeding. NumPy's old generator seeds the same way."""
    return _text([*np.random.RandomState(seed % 2**32).get_state()[1].tolist(), _WORDS])  # type: ignore[index]


def _generator(text: bytes) -> random.Random:
    generator = random.Random(0)
    generator.setstate((3, tuple(_parse(text)), None))
    return generator


def _parse(text: bytes) -> list[int]:
    return [*map(int, text.split()), _WORDS][: _WORDS + 1]


def _text(numbers: Iterable[int]) -> bytes:
    return " ".join(map(str, numbers)).encode()


# Generators whose next draws are 0 and 2**32 - 1. Tempering turns these words into them.
DRAWS_LEAST, DRAWS_GREATEST = (_text([0] * _SHIFT + [w] * (_WORDS - _SHIFT) + [_WORDS]) for w in (0, 0x12DD9BB3))
