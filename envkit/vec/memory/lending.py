"""Returning a large batch of observations without copying it in the caller.

Each shard copies its own rows into a spare *slab* of shared memory, and the caller returns views of that. A slab is
used again only when no view of it is left, so the batch is as good as a copy: it never changes, it may be written to,
and it outlives `close()`. While every slab is held, the caller copies.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from envkit.vec.memory.buffers import Buffers

SLABS = 3
LEND_FROM_BYTES = 100_000  # A smaller batch is copied faster than it is lent.


class _Slab:
    """`loan` gives the array that every view of the slab keeps alive. It has no callback: that would swallow Ctrl-C."""

    def __init__(self) -> None:
        self.retired = False
        self.loan: Callable[[], np.ndarray | None] = lambda: None


_slabs: list[tuple[weakref.ref[Lender], _Slab]] = []  # Those that are lent or could be, in the whole process.


class Lender:
    """The slabs of one vector env. They are numbered from 1, and 0 means none."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._slabs = {number + 1: _Slab() for number in range(len(buffers.slabs))}
        _slabs[:] = [(owner, slab) for owner, slab in _slabs if owner() is not None or slab.loan() is not None]
        _slabs.extend((weakref.ref(self), slab) for slab in self._slabs.values())

    def free_slab(self) -> int:
        for number, slab in self._slabs.items():
            if not slab.retired and slab.loan() is None:
                return number
        return 0

    def lend(self, number: int) -> Any:
        """The batch that the shards have put in a slab."""
        loan = np.frombuffer(self._buffers.slabs[number - 1].data, np.uint8)
        self._slabs[number].loan = weakref.ref(loan)
        return self._buffers.observations.nest(self._buffers.slab_arrays(loan))


def _make_loans_private() -> None:
    """Swap the pages of each lent slab for private ones, so that a forked child's batch is its own, as a copy is."""
    for _, slab in _slabs:
        if not slab.retired and (loan := slab.loan()) is not None:
            slab.retired = True
            libc, size = ctypes.CDLL(None), ctypes.c_size_t(loan.nbytes)
            libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
            flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            private = ctypes.c_void_p(libc.mmap(None, size, *flags, -1, ctypes.c_long(0)))
            if private.value != ctypes.c_void_p(-1).value:
                ctypes.memmove(private, loan.ctypes.data, loan.nbytes)
                libc.mremap(private, size, size, 3, ctypes.c_void_p(loan.ctypes.data))  # MAYMOVE | FIXED


if hasattr(os, "register_at_fork"):  # Only Linux lends, so only there is there ever a loan.
    os.register_at_fork(before=_make_loans_private)
