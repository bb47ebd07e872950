"""A step with no message: the caller flags every worker in shared memory, and each clears its own flag.

It takes Linux, to wake all the workers with one call, and x86, where stores become visible in the order they were
made. Elsewhere a step is one small message for each worker, which `ENVKIT_PORTABLE=1` asks for on any machine.

`Lock().acquire()` is a memory fence here: x86 may otherwise do a load before an earlier store.
"""

from __future__ import annotations

import contextlib
import os
import platform
import select
import sys
from threading import Lock
from typing import Any

from envkit.vec.backends.channel import Channel, spinner

DONE, GO, SENT = range(3)  # A worker's flag. SENT means that it is done, and is sending a result as well.
TICKET, SLAB, SPIN_MICROSECONDS, CALLER_CPU, DTYPES, CALLER_POLLS = range(6)  # The words of the control block.
MOST_DTYPES, STACK_BYTES = 1024, 16384
_GLANCES = range(400)  # Where everyone has a CPU, this many looks at a flag come before any system call: some 10 µs.
_LINE = 128  # What different processes write stays this far apart, so that they do not fight over a cache line.


def is_supported() -> bool:
    wanted = os.environ.get("ENVKIT_PORTABLE", "0") == "0"
    return wanted and hasattr(os, "eventfd") and platform.machine().lower() in ("x86_64", "amd64")


class ControlBlock:
    """The shared memory that says what workers are to do and what they are doing. Every platform has it.

    Attributes:
        words: Written by the caller. `DTYPES` is the length of the text in `dtypes`.
        flags: A byte for each worker.
        asleep: Another, which it sets while it needs waking.
        activities: Two words for each worker. See `Shard`.
        stack: Where a stuck worker writes its traceback. It is last, because that write knows no bound.
    """

    def __init__(self, memory: Any, workers: int) -> None:
        view, flags, activities = memoryview(memory), _LINE + MOST_DTYPES, self.size(workers) - STACK_BYTES
        self.words, self.dtypes = view[:_LINE].cast("q"), view[_LINE:flags]
        self.flags, self.asleep = view[flags:][:workers], view[flags + workers :][:workers]
        self.activities = [view[activities - _LINE * (n + 1) :][:16].cast("q") for n in range(workers)]
        self.stack = view[activities:]

    @staticmethod
    def size(workers: int) -> int:
        return _LINE + MOST_DTYPES + _LINE * (2 * workers // _LINE + 1) + _LINE * workers + STACK_BYTES


class SharedMemoryChannel:
    """The caller's end.

    Each of its two events is an eventfd that is watched edge-triggered, so one write wakes everybody who sleeps on it.

    Args:
        control: The block.
        first: The number of the first shard that is in a worker.

    Attributes:
        events: The descriptors of "go" and "all done", for `WorkerEnd`.
    """

    def __init__(self, control: ControlBlock, first: int) -> None:
        self._words, self._dtypes, self._flags = control.words, control.dtypes, control.flags[first:]
        self._all_go, self._all_done = bytes([GO]) * len(self._flags), bytes([DONE]) * len(self._flags)
        self._asleep, self._last_dtypes = control.asleep, ""
        with contextlib.ExitStack() as stack:
            self.events: list[int] = []
            for _ in range(2):
                self.events.append(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
                stack.callback(os.close, self.events[-1])
            self._all_done_event = stack.enter_context(select.epoll())
            self._all_done_event.register(self.events[1], select.EPOLLIN | select.EPOLLET)
            self.close = stack.pop_all().close

    def start(self, ticket: int, dtypes: str, slab: int) -> None:
        words = self._words
        if dtypes != self._last_dtypes:
            self._last_dtypes = ""
            self._dtypes[: len(dtypes)], words[DTYPES] = dtypes.encode(), len(dtypes)
            self._last_dtypes = dtypes
        words[TICKET], words[SLAB] = ticket, slab
        self._flags[:] = self._all_go
        Lock().acquire()  # Either we see that a worker sleeps, or it sees its flag.
        if 1 in self._asleep.tobytes():
            os.eventfd_write(self.events[0], 1)

    def join(self, seconds: float, spin: float) -> bool:
        """Whether all are done, with no message. It returns early if one is sending a result."""
        if spin:
            self._words[CALLER_POLLS] = True
            if self._flags != self._all_done:
                spinner.spin(self._nobody_runs, spin)
            if self._flags == self._all_done:
                return True
        self._stop_polling()
        while (flags := self._flags.tobytes()) != self._all_done:
            if SENT in flags or not self._all_done_event.poll(seconds, 1):
                return False
        return True

    def rearm(self) -> int:
        """A descriptor that will be readable when all are done. Look at the flags between this and the wait."""
        self._stop_polling()
        self._all_done_event.poll(0, 1)
        return self._all_done_event.fileno()

    def _nobody_runs(self) -> bool:
        flags, all_done = self._flags, self._all_done
        for _ in _GLANCES:
            if flags == all_done:
                return True
        return GO not in flags.tobytes()

    def _stop_polling(self) -> None:
        self._words[CALLER_POLLS] = False
        Lock().acquire()


class WorkerEnd:
    """A worker's end. It also watches the worker's socket, so that one wait serves for both."""

    def __init__(self, control: ControlBlock, number: int, events: list[int], channel: Channel) -> None:
        assert sys.platform == "linux"
        self._flags, self._number, self._all_done = control.flags, number, events[1]
        self._words, self._asleep = control.words, control.asleep
        self._socket = channel.socket.fileno()
        self._events = select.epoll()
        self._events.register(events[0], select.EPOLLIN | select.EPOLLET)
        self._events.register(self._socket, select.EPOLLIN)
        self._has_message = False

    def wait(self, spin: float) -> bool:
        """Wait for a step or a message, and return whether there is a message."""
        self._has_message = False
        if not spinner.spin(self._look, spin):
            self._asleep[self._number] = True
            Lock().acquire()
            while not self._look(-1):
                pass
            self._asleep[self._number] = False
        return self._has_message

    def finish(self, flag: int) -> None:
        self._flags[self._number] = flag
        Lock().acquire()  # So the last to finish knows that it is.
        if not self._words[CALLER_POLLS] and (flag == SENT or GO not in self._flags.tobytes()):
            os.eventfd_write(self._all_done, 1)

    def _look(self, seconds: float = 0) -> bool:
        flags, number = self._flags, self._number
        for _ in _GLANCES if self._words[CALLER_POLLS] else _GLANCES[:1]:
            if flags[number] == GO:
                return True
        for descriptor, _ in self._events.poll(seconds, 2):
            self._has_message |= descriptor == self._socket
        return self._has_message or flags[number] == GO
