"""Keeping workers off the CPU on which the caller steps its own share.

After a policy has run, torch's idle threads poll on the other CPUs. Linux then wakes a worker on the caller's CPU,
where the two take turns instead of stepping side by side. Other systems are left to themselves.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable

NOWHERE = -1

current_cpu: Callable[[], int] = getattr(
    ctypes.PyDLL(None) if sys.platform == "linux" else None, "sched_getcpu", lambda: NOWHERE
)


class Placement:
    """Where this worker may run.

    Attributes:
        avoided: The CPU that was last given to `avoid`.
    """

    def __init__(self) -> None:
        self.avoided = NOWHERE
        self._allowed: set[int] = set()
        self._chosen: set[int] = set()

    def avoid(self, cpu: int) -> None:
        """Use every allowed CPU but this one, unless it is the only one."""
        self.avoided = cpu
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                if (now := os.sched_getaffinity(0)) != self._chosen:  # Someone else has set it, so it is the limit.
                    self._allowed = now
                self._chosen = self._allowed - {cpu} or self._allowed
                os.sched_setaffinity(0, self._chosen)
