"""Waiting without sleeping, and on which CPU."""

import contextlib
import ctypes
import math
import os
import sys
import time
from collections.abc import Callable
from typing import Any

if sys.platform == "linux":
    import resource

NOWHERE = -1
_TAKEN_SECONDS, _SHORTEST_REST, _LONGEST_REST = 0.0005, 0.005, 1.0
_yield_cpu = getattr(os, "sched_yield", lambda: time.sleep(0))
current_cpu: Callable[[], int] = getattr(
    ctypes.PyDLL(None) if sys.platform == "linux" else None, "sched_getcpu", lambda: NOWHERE
)


class Spinner:
    """Polls instead of sleeping, because waking a process takes longer than many envs take to step.

    That pays only on a CPU that nobody else wants for long. So it offers the CPU before each poll, and when someone
    keeps it, it stops spinning for a while: a sleeper is woken at once, whereas a spinner waits for a whole time slice.
    A pause in which no other thread ran is a virtual machine's host at work, and sleeping would only make that worse.
    """

    def __init__(self) -> None:
        self._rest, self._rest_until = _SHORTEST_REST, 0.0
        self._successes = 0  # Since the last rest.

    def spin(self, ready: Callable[[], Any], seconds: float, polls: float = math.inf) -> Any:
        """Poll within both limits until `ready()`, and return its value. None means that it is time to sleep."""
        now = time.perf_counter()
        until, switches = now + seconds, None
        while self._rest_until < now < until and (polls := polls - 1) >= 0:
            _yield_cpu()
            before, now = now, time.perf_counter()
            if now - before > _TAKEN_SECONDS and _switches() != switches:
                crowded, self._successes = self._rest_until and self._successes < 10, 0
                self._rest = min(self._rest * 4, _LONGEST_REST) if crowded else _SHORTEST_REST
                self._rest_until = now + self._rest
            if found := ready():
                self._successes += 1
                return found
            switches = _switches() if switches is None else switches
        return None


def _switches() -> float:
    """How often this thread has lost its CPU to another. Where that is not known, it seems to have just done so."""
    if sys.platform == "linux":
        return resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw
    return time.perf_counter()


class Placement:
    """Keeps this worker off the CPU on which the caller steps its own share.

    After a policy has run, torch's idle threads poll on the other CPUs. Linux then wakes a worker on the caller's CPU,
    where the two take turns instead of stepping side by side. Other systems are left to themselves.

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
