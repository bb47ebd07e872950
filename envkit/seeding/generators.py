"""One interface to the random generators of Python, NumPy and torch. NumPy's `Generator` counts as its bit generator.

A generator's *cell* is an object whose attribute `raw` reads and writes its state as fast as possible, in a form that
holds only for that generator in this process. It is the generator's own memory if a check on a spare generator finds
the expected layout. Otherwise it goes through the public methods, with the same results.
"""

import ctypes
import functools
import hashlib
import importlib
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.random import BitGenerator, RandomState, SeedSequence

PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]
KINDS = (np.random.Generator, RandomState, random.Random)  # Those that an env's code draws from.

_TWISTER = struct.Struct("<625I")  # CPython's: the position, then the words.
_LEGACY = struct.Struct("6Pid")  # A RandomState's: pointers to its state and functions, then the deviate that it keeps.
_TORCH_BYTES = 2544  # The seed, the position, the words, then the two deviates that it keeps.


class Cell(Protocol):
    raw: Any


class _Accessors:
    """A cell made of two functions."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
        self._read, self._write = read, write

    raw = property(lambda self: self._read(), lambda self, state: self._write(state))


def global_generators() -> dict[str, Any]:
    """The generators behind `np.random`, `random` and, if it is loaded, torch."""
    torch = getattr(sys.modules.get("torch"), "default_generator", None)
    return {"numpy": NUMPY, "python": PYTHON} | ({} if torch is None else {"torch": torch})


def global_generator(name: str) -> Any:
    """One of those. Pickles refer to them through this."""
    return importlib.import_module(name).default_generator if name == "torch" else global_generators()[name]


def is_generator(kind: type) -> bool:
    """Whether `kind` is a class of generator that has a state."""
    kinds = (random.Random, RandomState, BitGenerator, getattr(sys.modules.get("torch"), "Generator", ()))
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def get_state(generator: Any) -> Any:
    """The state as plain data, which any system reads."""
    if isinstance(generator, random.Random):
        return twister_cell(generator).raw, getattr(generator, "gauss_next", None)
    if isinstance(generator, RandomState):
        if _legacy_offset() is None or (raw := words(generator._bit_generator)) is None:
            return generator.get_state(legacy=False)
        *_, has_gauss, gauss = _LEGACY.unpack(legacy_cell(generator).raw)
        state = {"key": np.frombuffer(raw, "<u4", 624), "pos": int.from_bytes(raw[-4:], "little")}
        return {"bit_generator": "MT19937", "state": state, "has_gauss": has_gauss, "gauss": gauss}
    if isinstance(generator, BitGenerator):
        return generator.state, getattr(generator.seed_seq, "state", None)
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    """Go on from what `get_state` returned."""
    if isinstance(generator, random.Random):
        twister_cell(generator).raw, generator.gauss_next = state  # type: ignore[attr-defined]
    elif isinstance(generator, RandomState):
        if type(generator._bit_generator).__name__ != state["bit_generator"]:
            RandomState.__init__(generator, getattr(np.random, state["bit_generator"])(0))
        generator.set_state(_listed(state))  # NumPy reads a list six times as fast as an array.
    elif isinstance(generator, BitGenerator):
        reseed(generator, SeedSequence(**state[1] or {"entropy": 0}))  # That decides what it spawns.
        generator.state = state[0]
    elif isinstance(state, int):  # It was saved before torch was loaded.
        generator.manual_seed(state)
    else:
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def reseed(generator: Any, seed: SeedSequence) -> None:
    """Start `generator` on the stream of `seed`."""
    if isinstance(generator, random.Random):
        random.Random.seed(generator, seed.generate_state(4).astype("<u4").tobytes())
    elif isinstance(generator, RandomState):
        RandomState.__init__(generator, type(generator._bit_generator)(seed))
    elif isinstance(generator, BitGenerator):
        cell(generator).raw = cell(type(generator)(seed)).raw
    else:
        generator.manual_seed(int(seed.generate_state(1, np.uint64)[0]))


def digest(*values: object) -> int:
    """128 bits that depend on these numbers, texts, arrays and containers, in the same way in every process."""
    return int.from_bytes(hashlib.sha256(repr(_listed(values)).encode()).digest()[:16], "little")


def origin(generator: Any) -> int:
    """A digest of the generator's state, which its copies have too."""
    return digest(generator.state if isinstance(generator, BitGenerator) else get_state(generator))


def words(bits: BitGenerator) -> bytes | None:
    """The words and then the position of a Mersenne Twister, or None for another kind."""
    if type(bits) is not np.random.MT19937:
        return None
    return _public_words(bits) if _legacy_offset() is None else _memory(bits.ctypes.state_address, _TWISTER.size).raw


def cell(generator: Any) -> Cell:
    """The cell of a generator's whole state."""
    if isinstance(generator, BitGenerator):
        return _Accessors(generator.__getstate__, generator.__setstate__)  # type: ignore[attr-defined]
    if isinstance(generator, random.Random):
        return _with_attribute(generator, "gauss_next", twister_cell(generator))
    if isinstance(generator, RandomState):
        return _with_attribute(generator, "_bit_generator", legacy_cell(generator))
    if generator.device.type == "cpu" and (offset := _torch_offset()) is not None:
        return _memory(generator._cdata + offset, _TORCH_BYTES)
    return _Accessors(lambda: get_state(generator), lambda state: set_state(generator, state))


def twister_cell(generator: random.Random, size: int = _TWISTER.size) -> Cell:
    """The cell of all but `gauss_next`, or at least its first `size` bytes. They are the same on any system."""
    offset = _twister_offset()
    return _public_twister(generator) if offset is None else _memory(id(generator) + offset, size)


def legacy_cell(generator: RandomState) -> Cell:
    """The cell of all but `_bit_generator`, which must be set just before it, and which it points into."""
    if (offset := _legacy_offset()) is not None:
        return _memory(id(generator) + offset, _LEGACY.size)

    def write(deviate: dict[str, Any]) -> None:
        RandomState.__init__(generator, generator._bit_generator)
        if deviate["has_gauss"]:
            generator.set_state({**generator.get_state(legacy=False), **deviate})

    return _Accessors(lambda: {k: v for k, v in generator.get_state(legacy=False).items() if "gauss" in k}, write)


def legacy_raw(generator: RandomState, bits: BitGenerator) -> Any:
    """What `legacy_cell(generator)` would hold if the generator had just been made of `bits`."""
    spare = RandomState(bits)
    raw, offset = legacy_cell(spare).raw, _legacy_offset()
    if offset is None:
        return raw
    return _LEGACY.pack(*_LEGACY.unpack(raw)[:5], id(generator) + offset, 0, 0.0)  # It also points to itself.


def _with_attribute(generator: Any, name: str, rest: Cell) -> Cell:
    def write(state: tuple[Any, Any]) -> None:
        try:
            setattr(generator, name, state[0])
        finally:  # Ctrl-C must not come between the two.
            rest.raw = state[1]

    return _Accessors(lambda: (getattr(generator, name, None), rest.raw), write)


def _public_twister(generator: random.Random) -> Cell:
    base: Any = random.Random.__base__  # Its methods leave `gauss_next` alone.

    def read() -> bytes:
        *words, position = base.getstate(generator)
        return _TWISTER.pack(position, *words)

    def write(state: bytes) -> None:
        position, *words = _TWISTER.unpack(state)
        base.setstate(generator, (*words, position))

    return _Accessors(read, write)


def _public_words(bits: Any) -> bytes:
    state = bits.state["state"]
    return _TWISTER.pack(*state["key"].tolist(), state["pos"])


def _memory(address: int, size: int) -> Cell:
    return (ctypes.c_char * size).from_address(address)


def _offset_in(thing: object, expected: bytes) -> int | None:
    if sys.implementation.name != "cpython":  # Elsewhere, an id is no address.
        return None
    offset = ctypes.string_at(id(thing), type(thing).__basicsize__).find(expected)
    return offset if offset > 0 else None


@functools.cache
def _twister_offset() -> int | None:
    spare = random.Random(0)
    spare.random()
    return _offset_in(spare, _public_twister(spare).raw)


@functools.cache
def _legacy_offset() -> int | None:
    bits = np.random.MT19937(0)
    spare, address = RandomState(bits), bits.ctypes.state_address
    spare.standard_normal()
    offset = _offset_in(spare, struct.pack("P", address))
    if offset is None or offset + _LEGACY.size > RandomState.__basicsize__:
        return None
    if _memory(address, _TWISTER.size).raw != _public_words(bits):
        return None
    found = _LEGACY.unpack(_memory(id(spare) + offset, _LEGACY.size).raw)
    return offset if found[-3:] == (id(spare) + offset, 1, spare.standard_normal()) else None


@functools.cache
def _torch_offset() -> int | None:
    torch, seed = sys.modules["torch"], 0x0123456789ABCDEF
    spare, other = torch.Generator().manual_seed(seed), torch.Generator()
    if not hasattr(spare, "_cdata") or (offset := ctypes.string_at(spare._cdata, 512).find(struct.pack("Q", seed))) < 0:
        return None
    torch.randn(1, generator=spare, dtype=torch.float64, device="cpu")  # This leaves a deviate behind.
    state, memory = get_state(spare), _memory(spare._cdata + offset, _TORCH_BYTES).raw
    words, deviate = np.frombuffer(state, np.uint64, 624, 24).astype(np.uint32).tobytes(), state[5024:5032]
    if memory[20:2516] != words or memory[-16:-8] != deviate or not any(deviate):
        return None  # Write nothing until the last bytes are known to be the generator's.
    _memory(other._cdata + offset, _TORCH_BYTES).raw = memory
    return offset if get_state(other) == state else None


def _listed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _listed(item) for key, item in sorted(value.items())}
    if isinstance(value, tuple | list):
        return [_listed(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
