"""Returning a large batch of observations without copying it in the caller.

Each shard copies its own rows into a spare *slab* of shared memory, and the caller returns views of that. A slab is
used again only when no view of it is left, so the batch is as good as a copy: it never changes, it may be written to,
and it outlives `close()`. While every slab is held, the caller copies.
"""

import ctypes
import mmap
import os
import weakref
from typing import Any

import numpy as np

from envkit.vec.memory.buffers import Buffers

SLABS = 3
LEND_FROM_BYTES = 100_000  # A smaller batch is copied faster than it is lent.

# By slab, a weak reference to the array that every view of it keeps alive. A callback would swallow Ctrl-C.
_Loans = dict[int, Any]
_all_loans: list[tuple[weakref.ref[Any], _Loans]] = []  # With their lenders, which they may outlive.


class Lender:
    """The slabs of one vector env. They are numbered from 1, and 0 means none."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._loans: _Loans = {number + 1: lambda: None for number in range(len(buffers.slabs))}
        _all_loans[:] = [(lender, loans) for lender, loans in _all_loans if lender() or _lent(loans)]
        _all_loans.append((weakref.ref(self), self._loans))

    def free_slab(self) -> int:
        for number, loan in self._loans.copy().items():  # A fork in another thread may retire some.
            if loan() is None:
                return number
        return 0

    def lend(self, number: int) -> Any:
        """The batch that the shards have put in a slab."""
        loan = np.frombuffer(self._buffers.slabs[number - 1].data, np.uint8)
        self._loans[number] = weakref.ref(loan)
        return self._buffers.observations.nest(self._buffers.slab_arrays(loan))


def _lent(loans: _Loans) -> dict[int, np.ndarray]:
    return {number: array for number, loan in loans.items() if (array := loan()) is not None}


def _make_loans_private() -> None:
    """Swap the pages of each lent slab for private ones, so that a forked child's batch is its own, as a copy is."""
    for _, loans in _all_loans:
        for number, loan in _lent(loans).items():
            del loans[number]  # The shards can no longer reach it.
            libc, size = ctypes.CDLL(None), ctypes.c_size_t(loan.nbytes)
            libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
            flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            private = ctypes.c_void_p(libc.mmap(None, size, *flags, -1, ctypes.c_long(0)))
            if private.value != ctypes.c_void_p(-1).value:
                ctypes.memmove(private, loan.ctypes.data, loan.nbytes)
                libc.mremap(private, size, size, 3, ctypes.c_void_p(loan.ctypes.data))  # MAYMOVE | FIXED


if hasattr(os, "register_at_fork"):  # Only Linux lends, so only there is there ever a loan.
    os.register_at_fork(before=_make_loans_private)
