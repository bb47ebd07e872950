"""Keeping arrays and tensors that share memory together, which a plain pickle would copy apart."""

import ctypes
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

_ALIGNMENT = 64


@dataclass
class Block:
    """A stretch of memory, and the arrays, tensors and buffers that lie in it."""

    start: int
    end: int
    place: Any  # For a simulator's memory, which is restored in place: how to find it again.
    members: list[Any] = field(default_factory=list)

    @cached_property
    def owner(self) -> Any:
        """What is stored for the whole block. A member that covers it, or else a copy of its bytes."""
        root = next((member for member in self.members if isinstance(member, np.ndarray)), None)
        if root is not None and root.dtype.hasobject:  # Its bytes are pointers, so it must be stored as an array.
            while isinstance(root.base, np.ndarray):
                root = root.base
            self.start = span(root)[0]
            return root
        for member in self.members:
            if type(member) is np.ndarray and member.flags.forc and span(member) == (self.start, self.end):
                return member
        padding = self.start % _ALIGNMENT
        data = bytes(padding) + ctypes.string_at(self.start, self.end - self.start)
        self.start -= padding
        return np.frombuffer(data, np.uint8).copy()


class Sharing:
    """Finds the blocks that more than one of `objects` lies in. `fixed` has simulators' arrays, with their places."""

    def __init__(self, objects: Iterable[Any], fixed: Iterable[tuple[Any, np.ndarray]]) -> None:
        things = [*fixed, *((None, thing) for thing in _holders(objects))]
        spans = [(*span(thing), thing, place) for place, thing in things]
        blocks: list[Block] = []
        for start, end, thing, place in sorted((s for s in spans if s[0] < s[1]), key=lambda s: (s[0], -s[1])):
            if not blocks or start >= blocks[-1].end:
                blocks.append(Block(start, end, place))
            blocks[-1].end = max(blocks[-1].end, end)
            blocks[-1].members.append(thing)
        self.blocks = [block for block in blocks if len(block.members) > 1 and any(map(_is_writable, block.members))]
        self._starts = [block.start for block in self.blocks]
        for member in (member for block in self.blocks for member in block.members):
            if not _can_be_view(member):
                raise TypeError(f"a {type(member).__name__} shares memory with another array, and would be cut off")

    def block_of(self, thing: Any) -> Block | None:
        start, end = span(thing)
        index = bisect_right(self._starts, start) - 1
        return self.blocks[index] if index >= 0 and start < end <= self.blocks[index].end else None


def view(owner: Any, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int, strides: Any) -> np.ndarray:
    """An array in the memory of `owner`."""
    if dtype.hasobject:
        return as_strided(owner.ravel("K")[offset // owner.itemsize :], shape, strides)
    return np.ndarray(shape, dtype, owner, offset, strides)


def is_tensor(thing: Any) -> bool:
    """Whether `thing` is a dense PyTorch tensor. A Parameter is not: it pickles as the tensor inside it."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(thing, torch.Tensor) or isinstance(thing, torch.nn.Parameter):
        return False
    return thing.layout is torch.strided and not thing.is_nested and not thing.is_meta


def span(thing: Any) -> tuple[int, int]:
    """The first address that `thing` uses, and the one after its last."""
    if is_tensor(thing):
        start, size = thing.data_ptr(), thing.element_size()
        strides = [stride * size for stride in thing.stride()]
    else:
        thing = thing if isinstance(thing, np.ndarray) else np.frombuffer(thing, np.uint8)
        start, size, strides = address(thing), thing.itemsize, thing.strides
    if 0 in thing.shape:
        return start, start
    reaches = [(length - 1) * stride for length, stride in zip(thing.shape, strides, strict=True)]
    return start + sum(r for r in reaches if r < 0), start + sum(r for r in reaches if r > 0) + size


def address(array: np.ndarray) -> int:
    """Where an array's first element is."""
    return array.__array_interface__["data"][0]


def _holders(objects: Iterable[Any]) -> Iterator[Any]:
    """The arrays, the tensors, and whatever else lends its memory to be written, such as a bytearray."""
    lends: dict[type, bool] = {}
    for thing in objects:
        if isinstance(thing, np.ndarray) or is_tensor(thing):
            yield thing
        elif lends.get(type(thing), True):
            try:
                with memoryview(thing) as buffer:
                    usable = buffer.c_contiguous and not buffer.readonly and buffer.nbytes > 0
            except Exception:
                usable = lends[type(thing)] = False
            if usable:
                yield thing


def _is_writable(thing: Any) -> bool:
    return not isinstance(thing, np.ndarray) or thing.flags.writeable


def _can_be_view(thing: Any) -> bool:
    if isinstance(thing, np.ndarray):
        return type(thing).__reduce__ is np.ndarray.__reduce__  # A masked array has more to it.
    with suppress(TypeError, RuntimeError):  # It is on a GPU, needs gradients, or has a dtype that NumPy lacks.
        return is_tensor(thing) and type(thing).__name__ == "Tensor" and not vars(thing) and thing.numpy() is not None
    return False


def arrays(struct: Any) -> dict[str, np.ndarray]:
    """The public arrays of one of MuJoCo's structs."""
    names = [name for name, kind in vars(type(struct)).items() if isinstance(kind, property) and name[0] != "_"]
    return {name: value for name in names if isinstance(value := getattr(struct, name), np.ndarray)}
