"""One state for each env, which says whose turn it is. Lock-step, masked steps and the pool all go by it."""

import mmap
from collections.abc import Sequence

import numpy as np

Envs = Sequence[int] | np.ndarray  # Indices. A range is quickest.

HELD = 0  # The caller has the env's last result.
GO = 1  # Its action is in place, and its shard is to step it.
SENT = 2  # Its order or its result travels in a message. The caller sets DONE when the result arrives.
DONE = 3  # Its result is in place.

WANTED, FIRST, STOP, SLAB, CALL = range(5)  # The entries of `States.words`.
NEVER = 2**62  # As `WANTED`, while the caller waits for messages alone.
_ONE = [bytes([state]) for state in range(4)]
_LINE, CALL_BYTES = 128, 512


class States:
    """The states of `n` envs, in `memory` or else in this process alone.

    Attributes:
        bytes: The states, then the words. A slice of this is much quicker to make and search than one of `array`.
        array: The states.
        words: The caller waits for `WANTED` of the envs from `FIRST` to `STOP` to be DONE. `SLAB` is for `lending`.
        call: While the word `CALL` is not 0, GO means a call in place of a step. That many bytes of this say which.
    """

    def __init__(self, n: int, memory: mmap.mmap | None = None) -> None:
        self.everyone = range(n)
        self.bytes = bytearray(self.size(n)) if memory is None else memory
        self.array = np.frombuffer(self.bytes, np.uint8, n)
        rest = memoryview(self.bytes)[self.size(n) - CALL_BYTES - _LINE : self.size(n)]
        self.words, self.call = rest[:_LINE].cast("q"), rest[_LINE:]
        self._all, self._filled = slice(n), [one * n for one in _ONE]

    @staticmethod
    def size(n: int) -> int:
        return (n // _LINE + 2) * _LINE + CALL_BYTES

    def set(self, envs: Envs, state: int) -> None:
        if envs is self.everyone:
            self.bytes[self._all] = self._filled[state]
        elif type(envs) is range:
            self.bytes[envs.start : envs.stop : envs.step] = _ONE[state] * len(envs)
        else:
            self.array[envs] = state

    def of(self, envs: range) -> bytes | bytearray:
        return self.bytes[envs.start : envs.stop : envs.step]

    def running(self, envs: range) -> list[int]:
        """Those of `envs` that owe a result."""
        return [index for index, state in zip(envs, self.of(envs), strict=True) if state in (GO, SENT)]

    def count_among(self, envs: range) -> None:
        """Say which envs count towards `WANTED`."""
        self.words[FIRST], self.words[STOP] = envs.start, envs.stop

    def enough(self) -> bool:
        """Whether the caller has what it waits for."""
        words = self.words
        return self.bytes[words[FIRST] : words[STOP]].count(DONE) >= words[WANTED]

    def news(self) -> int:
        """SENT if a message is due, else DONE if the caller has what it waits for, else 0."""
        words, states = self.words, self.bytes[self._all]
        if SENT in states:
            return SENT
        return DONE if states.count(DONE, words[FIRST], words[STOP]) >= words[WANTED] else 0


class Share:
    """The states of one shard's envs, as that shard uses them."""

    def __init__(self, states: States, envs: range) -> None:
        self._bytes, self._envs = states.bytes, envs
        self.own, self._all_go = slice(envs.start, envs.stop, envs.step), _ONE[GO] * len(envs)
        self._all_but_last, self._all_done = slice(envs.start, envs[-1], envs.step), _ONE[DONE] * (len(envs) - 1)

    def flagged(self) -> Sequence[int]:
        """The envs that are to step."""
        if (found := self._bytes[self.own]) == self._all_go:
            return self._envs
        if (count := found.count(GO)) and found.count(GO, first := found.find(GO), first + count) == count:
            return self._envs[first : first + count]
        return [index for index, state in zip(self._envs, found, strict=True) if state == GO] if count else ()

    def finish(self, envs: Sequence[int]) -> None:
        """Set DONE. The last goes apart: a copy may store a byte twice, and once after the caller's next GO."""
        if envs is self._envs:
            self._bytes[self._all_but_last] = self._all_done
            self._bytes[envs[-1]] = DONE
        else:
            for index in envs:
                self._bytes[index] = DONE
