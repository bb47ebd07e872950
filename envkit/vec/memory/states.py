"""One state for each env, which says whose turn it is. Lock-step, masked steps and the pool all go by it."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import numpy as np

Envs = Sequence[int] | np.ndarray  # Indices. A range is quickest.

HELD = 0  # The caller has the env's last result.
GO = 1  # Its action is in place, and its shard is to step it.
SENT = 2  # Its order or its result travels in a message. The caller sets DONE when the result arrives.
DONE = 3  # Its result is in place.

WANTED, FIRST, STOP, SLAB = range(4)  # The entries of `States.words`.
NEVER = 2**62  # As `WANTED`, while the caller waits for messages alone.
_ONE = [bytes([state]) for state in range(4)]
_LINE = 128


class States:
    """The states of `n` envs, in `memory` or else in this process alone.

    Attributes:
        bytes: The states, then the words. A slice of this is much quicker to make and search than one of `array`.
        array: The states.
        words: The caller waits for `WANTED` of the envs from `FIRST` to `STOP`. `SLAB` is for `lending`.
    """

    def __init__(self, n: int, memory: mmap.mmap | None = None) -> None:
        self.everyone = range(n)
        self.bytes = bytearray(self.size(n)) if memory is None else memory
        self.array = np.frombuffer(self.bytes, np.uint8, n)
        self.words = memoryview(self.bytes)[self.size(n) - _LINE : self.size(n)].cast("q")

    @staticmethod
    def size(n: int) -> int:
        return (n // _LINE + 2) * _LINE

    def set(self, envs: Envs, state: int) -> None:
        if type(envs) is range:
            self.bytes[envs.start : envs.stop : envs.step] = _ONE[state] * len(envs)
        else:
            self.array[envs] = state

    def of(self, envs: range) -> bytes | bytearray:
        return self.bytes[envs.start : envs.stop : envs.step]

    def flagged(self, envs: range) -> Sequence[int]:
        """Those of `envs` that are to step."""
        found = self.bytes[envs.start : envs.stop : envs.step]
        count = found.count(GO)
        if count == len(found):
            return envs
        if count and found.count(GO, first := found.find(GO), first + count) == count:
            return envs[first : first + count]
        return [index for index, state in zip(envs, found, strict=True) if state == GO] if count else ()

    def running(self, envs: range) -> list[int]:
        """Those of `envs` that owe a result."""
        return [index for index, state in zip(envs, self.of(envs), strict=True) if state in (GO, SENT)]

    def finish(self, envs: Sequence[int]) -> None:
        """Set DONE from a shard. The last env goes apart: a copy may store a byte twice, once after the next GO."""
        if type(envs) is range:
            self.bytes[envs.start : envs[-1] : envs.step] = _ONE[DONE] * (len(envs) - 1)
            envs = envs[-1:]
        for index in envs:
            self.bytes[index] = DONE

    def want(self, count: int, among: range) -> None:
        """Say what the caller waits for."""
        words = self.words
        if words[WANTED] != count or words[FIRST] != among.start or words[STOP] != among.stop:
            words[WANTED], words[FIRST], words[STOP] = count, among.start, among.stop

    def enough(self) -> bool:
        """Whether the caller has what it waits for."""
        words = self.words
        return self.bytes[words[FIRST] : words[STOP]].count(DONE) >= words[WANTED]

    def news(self) -> int:
        """SENT if a message is due, else DONE if the caller has what it waits for, else 0."""
        words, states = self.words, self.bytes[: self.everyone.stop]
        if SENT in states:
            return SENT
        return DONE if states.count(DONE, words[FIRST], words[STOP]) >= words[WANTED] else 0
