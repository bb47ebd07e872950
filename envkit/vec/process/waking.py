"""Steps with no message: the caller flags envs in shared memory, and wakes only the workers that sleep.

It takes Linux, to wake them all with one call, and x86, where stores become visible in the order they were made.
Elsewhere a small message names the envs, which `ENVKIT_PORTABLE=1` asks for on any machine.

Each of the two events is an eventfd that is watched edge-triggered, so one write wakes everybody who sleeps on it.
"""

import contextlib
import mmap
import os
import platform
import select
import sys
from collections.abc import Sequence
from threading import Lock

from envkit.vec.memory.states import GO, SENT, Envs, Share, States
from envkit.vec.process.channel import Channel
from envkit.vec.process.polling import Spinner

ROUND, SPIN_MICROSECONDS, CALLER_CPU, CALLER_SPINS = range(4)  # The entries of `ControlBlock.words`.
_SPIN_CHECKS = range(200)  # Where everyone has a CPU, this many looks come before any system call: some 10 µs.
_HANDOVERS = 3  # A caller that shares a worker's CPU offers it only this often, as a scheduler may refuse.
_LINE = 128  # What different processes write stays this far apart, so that they do not fight over a cache line.


def is_supported() -> bool:
    wanted = os.environ.get("ENVKIT_PORTABLE", "0") == "0"
    return wanted and hasattr(os, "eventfd") and platform.machine().lower() in ("x86_64", "amd64")


def memory_fence() -> None:
    """x86 may otherwise do a later load before an earlier store."""
    Lock().acquire()


class ControlBlock:
    """The shared memory that says what workers are to do and what they are doing. Every platform has it.

    Attributes:
        words: Written by the caller. `ROUND` grows each time that it flags envs, and is odd meanwhile.
        asleep: A byte for each worker, and last one for the caller, which it sets while it needs waking.
        activities: Three words for each worker. See `Shard`.
    """

    def __init__(self, memory: mmap.mmap, n: int, workers: int) -> None:
        self.states = States(n, memory)
        view = memoryview(memory)[States.size(n) :]
        self.words = view[:_LINE].cast("q")
        self.activities = [view[_LINE * (number + 1) :][:24].cast("q") for number in range(workers)]
        self.asleep = view[_LINE * (workers + 1) :][: workers + 1]

    @staticmethod
    def size(n: int, workers: int) -> int:
        return States.size(n) + _LINE * (workers + 1) + workers + 1


class CallerEnd:
    """The caller's end.

    Attributes:
        events: The descriptors of "go" and "done", for `WorkerEnd`.
    """

    def __init__(self, control: ControlBlock) -> None:
        self._states, self._words, self._asleep = control.states, control.words, control.asleep
        self._spinner, self._all_awake = Spinner(), False
        with contextlib.ExitStack() as stack:
            self.events: list[int] = []
            for _ in range(2):
                self.events.append(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))
                stack.callback(os.close, self.events[-1])
            self._done = stack.enter_context(select.epoll())
            self._done.register(self.events[1], select.EPOLLIN | select.EPOLLET)
            self._rung = [(self.events[1], select.EPOLLIN)]
            self.close = stack.pop_all().close

    def flag(self, envs: Envs) -> bytes:
        """Returns which workers need waking, with a byte for each, or nothing if none does."""
        words = self._words
        words[ROUND] = odd = words[ROUND] | 1
        self._states.set(envs, GO)
        words[ROUND] = odd + 1
        memory_fence()  # Either we see that a worker sleeps, or it sees the new round.
        self._all_awake = 1 not in (asleep := self._asleep.tobytes()[:-1])
        return b"" if self._all_awake else asleep

    def watch(self, channel: Channel) -> None:
        """Have `join` return when this worker's end closes."""
        self._done.register(channel.socket, select.EPOLLRDHUP | select.EPOLLET)

    def wake_all(self) -> None:
        os.eventfd_write(self.events[0], 1)

    def join(self, seconds: float, spin: float) -> int:
        """Wait for `States.news`, and return it. On a CPU of its own, the caller may `spin` for some seconds."""
        news = self._states.news
        if (found := news()) or (spin and (found := self._spinner.spin(self._glance, spin))):
            return found
        if not spin and self._all_awake and (found := self._spinner.spin(news, seconds, _HANDOVERS)):
            return found
        while True:
            self._asleep[-1] = True
            memory_fence()
            if (found := news()) or self._done.poll(seconds, 1) != self._rung or (found := news()):
                self._asleep[-1] = False
                return found

    def arm(self) -> int:
        """A descriptor that will be readable when there is news. Look at the states between this and the wait."""
        self._done.poll(0, 1)
        self._asleep[-1] = True
        memory_fence()
        return self._done.fileno()

    def _glance(self) -> int:
        news = self._states.news
        for _ in _SPIN_CHECKS[::4]:
            if found := news():
                return found
        return 0


class WorkerEnd:
    """A worker's end. It also watches the worker's socket, so that one wait serves for both."""

    def __init__(
        self, control: ControlBlock, number: int, indices: range, events: Sequence[int], channel: Channel
    ) -> None:
        assert sys.platform == "linux"
        self._states, self._words, self._asleep = control.states, control.words, control.asleep
        self._number, self._share, self._done = number, Share(control.states, indices), events[1]
        self._socket = channel.socket.fileno()
        self._events = select.epoll()
        self._events.register(events[0], select.EPOLLIN | select.EPOLLET)
        self._events.register(self._socket, select.EPOLLIN)
        self._checks = _SPIN_CHECKS if control.words[CALLER_SPINS] else range(1)
        self._spinner, self._round, self._has_message = Spinner(), -1, False

    def wait(self, spin: float) -> bool:
        """Wait for flagged envs or a message, and return whether there may be a message."""
        self._has_message = False
        if not (self._is_flagged() or self._spinner.spin(self._look, spin)):
            self._asleep[self._number] = True
            memory_fence()
            while not self._look(-1):
                pass
            self._asleep[self._number] = False
        return self._has_message

    def flagged(self) -> Sequence[int]:
        """The envs to step. None while the caller is flagging, so that each round is seen whole."""
        if (now := self._words[ROUND]) != self._round and not now & 1:
            envs = self._share.flagged()
            if self._words[ROUND] == now:
                self._round = now
                return envs
        return ()

    def finish(self, envs: Sequence[int]) -> None:
        """Mark envs DONE, and wake the caller if it waits for them."""
        self._share.finish(envs)
        Lock().acquire()  # A `memory_fence`: either we see that the caller sleeps, or it sees this state.
        if self._asleep[-1] and self._states.news():
            self.wake_caller()

    def wake_caller(self) -> None:
        self._asleep[-1] = False
        os.eventfd_write(self._done, 1)

    def _is_flagged(self) -> bool:
        if (now := self._words[ROUND]) == self._round or now & 1:
            return False
        if GO in (states := self._states.bytes[self._share.own]):
            self._has_message |= SENT in states  # A pool's worker that always has flags must still read its socket.
            return True
        self._round = now
        return False

    def _look(self, seconds: float = 0) -> bool:
        words, seen = self._words, self._round
        for _ in self._checks:
            if words[ROUND] != seen:
                break
        if self._is_flagged():
            return True
        for descriptor, _ in self._events.poll(seconds, 2):
            self._has_message |= descriptor == self._socket
        return self._has_message or self._is_flagged()
