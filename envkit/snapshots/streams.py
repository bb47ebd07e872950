"""An env's own state for the two generators that a whole process shares: `np.random` and `random`."""

from __future__ import annotations

import os
import random
import threading
from typing import Any

import numpy as np

NUMPY: Any = np.random.rand.__self__  # type: ignore[attr-defined]
PYTHON: Any = random.random.__self__  # type: ignore[attr-defined]
GENERATORS = {"np.random": np.random, "random": random, "numpy": NUMPY, "python": PYTHON}

_SPAWN_KEY = 0x676C6F62  # Keeps these streams apart from the env's `np_random`, which gets the same seed.
_SMALL = np.random.SFC64(0)
_SMALL_STATE = _SMALL.state
_lock = threading.RLock()  # The generators belong to the process, so envs in different threads take turns.

# NumPy's bit generator, the normal deviate that NumPy keeps for its next draw (or None), and `random`'s state.
_State = tuple[np.random.BitGenerator, float | None, tuple[Any, ...]]


class Streams:
    """Inside a `with` block, `np.random` and `random` draw from this object. Blocks may nest.

    Args:
        seed: None takes fresh entropy.
    """

    def __init__(self, seed: int | None) -> None:
        self._depth = 0
        self._waiting = _seeded(seed, 0)  # This object's state outside a block, and the caller's inside one.

    def __enter__(self) -> None:
        _lock.acquire()
        self._depth += 1
        if self._depth == 1:
            self._waiting = _exchange(self._waiting)

    def __exit__(self, *exception: object) -> None:
        try:
            self._depth -= 1
            if self._depth == 0:
                self._waiting = _exchange(self._waiting)
        finally:
            _lock.release()

    def seed(self, seed: int) -> None:
        """Start again, on other numbers than those that the constructor's `seed` gave."""
        with self:
            _exchange(_seeded(seed, 1))

    def get_state(self) -> dict[str, Any]:
        """Both states, as plain data."""
        with self:
            return {"numpy": NUMPY.get_state(legacy=False), "python": random.getstate()}

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from what `get_state` returned."""
        with self:
            _exchange((getattr(np.random, state["numpy"]["bit_generator"])(0), None, state["python"]))
            NUMPY.set_state(state["numpy"])


def _seeded(seed: int | None, stage: int) -> _State:
    first, second = np.random.SeedSequence(seed, spawn_key=(_SPAWN_KEY, stage)).spawn(2)
    python = random.Random(second.generate_state(4).astype("<u4").tobytes())
    return np.random.MT19937(first), None, python.getstate()


def _exchange(new: _State) -> _State:
    """Install a state in the process's generators, and return the one that it replaces."""
    bits, deviate, python = new
    old_bits, old_python = NUMPY._bit_generator, random.getstate()
    # Only get_state and set_state reach the kept deviate. They also copy the bit generator's state, which for the
    # usual one takes 30 microseconds, so they are shown a small one.
    NUMPY._bit_generator = _SMALL
    try:
        old = NUMPY.get_state(legacy=False)
    finally:
        np.random.set_bit_generator(bits)  # type: ignore[attr-defined]
    if deviate is not None:
        NUMPY._bit_generator = _SMALL
        try:
            NUMPY.set_state({**_SMALL_STATE, "has_gauss": 1, "gauss": deviate})
        finally:
            NUMPY._bit_generator = bits
    random.setstate(python)
    return old_bits, old["gauss"] if old["has_gauss"] else None, old_python


def _unlock_in_child() -> None:
    """A thread that held the lock does not exist in a forked child. The thread that forked keeps it."""
    global _lock
    if _lock.acquire(blocking=False):
        _lock.release()
    else:
        _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
