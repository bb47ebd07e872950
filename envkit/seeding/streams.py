"""An env's own state of `random`, `np.random`, torch's CPU generator, and any other generator that envs share."""

import functools
import itertools
import os
import random
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.random import SeedSequence

from envkit.seeding import generators, hooks
from envkit.seeding.generators import NUMPY, PYTHON, Cell, global_generators

_T = TypeVar("_T")
_SPAWN_KEY = 0x676C6F62  # Keeps these streams apart from the env's `np_random`, which gets the same seed.
_BUILD, _RESET, _UNSEEDED = range(3)
# The seconds that an env waits for an env in another thread: in all if it has never drawn, and each time if it has.
_PATIENCE, _LONGEST_TURN = 0.2, 2.0

_lock = threading.RLock()  # The generators belong to the process, so envs in different threads take turns.
_current: "Streams | None" = None  # Whose state they hold. Only the lock's owner may rely on it.
_python, _numpy = generators.twister_cell(PYTHON), generators.legacy_cell(NUMPY)
# Its position and first words. Any draw or seed changes them, and they are quicker to read than the whole.
_python_head = generators.twister_cell(PYTHON, 16)
_outer_head = _outer_python = b""  # What the latest call set aside.
_swapped = {"numpy": NUMPY, "python": PYTHON}  # torch joins once it is loaded.
_torch: Cell | None = None
_torch_as_imported: Any = None
_branches = itertools.count()


@dataclass
class _Shared:
    """An env's state of a generator in a module, a closure or its arguments. `origin` digests the generator's own."""

    generator: Any
    cell: Cell
    origin: int
    state: Any


class Streams:
    """During `call`, the process's generators hold this object's state. They then get their own back.

    NumPy's fresh entropy, as in `default_rng()` or an unseeded space, then follows from the seed too.

    Args:
        seed: Until there is one, the process's generators stay as they are, unless `always`.
        always: Isolate an unseeded env too, and wait for other threads for as long as it takes.
        number: Tells an unseeded env from the others of its vector env. Without it, such an env swaps nothing.

    Attributes:
        active: Whether the process's generators are swapped.
        shared: The other generators that are swapped, by name.
    """

    # The state between calls, in the form that the cells have. It exists once the streams are active.
    _python: bytes
    _head: bytes
    _gauss: float | None
    _bits: np.random.BitGenerator
    _numpy: Any
    _torch: Any

    def __init__(self, seed: int | None = None, always: bool = False, number: int | None = None) -> None:
        self.first_seed, self._always, self._number = seed, always, number
        self.active = self._swaps = self._entered = False
        self.shared: dict[str, _Shared] = {}
        self._waited, self._takes_turns = 0.0, True
        if seed is not None or always:
            self._start(*SeedSequence(seed, spawn_key=(_SPAWN_KEY, _BUILD)).spawn(4))

    def share(self, found: Mapping[str, Any]) -> None:
        """Swap these generators too. Each stream follows from the generator's state, and the seed or the number."""
        for name, generator in found.items():
            with _lock:
                cell, origin = generators.cell(generator), generators.origin(generator)
                self.shared[name] = _Shared(generator, cell, origin, cell.raw)
                self._swaps = self._swaps or self._number is not None
                if self._swaps:
                    self.call(generators.reseed, generator, first_branch(origin, self.first_seed, self._number or 0))

    def seed(self, seed: int) -> None:
        """Start every stream again, on other numbers than those that the constructor's `seed` gave."""
        self._start(*SeedSequence(seed, spawn_key=(_SPAWN_KEY, _RESET)).spawn(4))
        for each in self.shared.values():
            self._in_turn(generators.reseed, each.generator, SeedSequence([each.origin, seed], spawn_key=[_RESET]))

    def call(self, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """Return `function(*args, **kwargs)`. Calls may nest."""
        return self.call_with(lambda _: function(*args, **kwargs), None)

    def call_with(self, function: Callable[[Any], _T], argument: Any) -> _T:
        """A faster `call`. Python handles no signal between the plain assignments, so Ctrl-C cannot split a swap."""
        global _current, _outer_head, _outer_python
        if not (self._swaps and (_lock.acquire(False) or self._wait_for_turn())):
            return function(argument)
        try:
            if self._entered:
                return function(argument)
            if self.shared:
                function = functools.partial(self._call_sharing, function)
                if not self.active:
                    return function(argument)
            if (outer := _current) is not _BATCH:  # Set the caller's state aside.
                if _python_head.raw != _outer_head:
                    _outer_head, _outer_python = _python_head.raw, _python.raw
                python, gauss, torch = _outer_python, PYTHON.gauss_next, None if _torch is None else _torch.raw
                bits, numpy = NUMPY._bit_generator, _numpy.raw
            if _torch is not None:
                _torch.raw = self._torch or self._first_torch()
            _python.raw, PYTHON.gauss_next = self._python, self._gauss
            NUMPY._bit_generator, _numpy.raw = self._bits, self._numpy
            _current, self._entered = self, True
            try:
                return function(argument)
            finally:
                _current, self._entered = outer, False
                if _python_head.raw != self._head:
                    self._head, self._python = _python_head.raw, _python.raw
                self._gauss, self._bits, self._numpy = PYTHON.gauss_next, NUMPY._bit_generator, _numpy.raw
                if _torch is not None:
                    self._torch = _torch.raw
                if outer is not _BATCH:
                    _python.raw = python
                    if gauss is not self._gauss:
                        PYTHON.gauss_next = gauss
                    NUMPY._bit_generator, _numpy.raw = bits, numpy
                    if _torch is not None:  # If the call imported it, nothing was set aside.
                        _torch.raw = torch or (_torch_as_imported if outer is None else outer._first_torch())
        finally:
            _lock.release()

    def get_state(self) -> dict[str, Any]:
        """Every state, as plain data. An unseeded env is isolated from here on, or it would not replay."""
        self._activate()
        return {"drawn": self._has_drawn(), "seed": self.first_seed, **self._in_turn(self._read)}

    def set_state(self, state: dict[str, Any]) -> None:
        """Go on from what `get_state` returned."""
        self._activate()
        if "entropy" not in state:  # Release 0.1 stored only these two.
            (spare := random.Random(0)).setstate(state["python"])
            state = {**self.get_state(), **state, "python": generators.get_state(spare), "drawn": True}
        self._in_turn(self._write, state)
        self.first_seed, self._torch_undrawn = state["seed"], self._torch
        self._undrawn = None if state["drawn"] else self._marks()

    def __reduce__(self) -> Any:
        """A cell's bytes hold addresses, so a copy is made from plain data. It shares the other generators."""
        return Streams, (None, self._always), self.get_state() if self.active else None

    __setstate__ = set_state

    def _activate(self) -> None:
        """Branch off the generators that the env has drawn from so far, so that a script which seeded them repeats."""
        if not self.active:
            key, unbranched = (next(_branches), self._number or 0), [] if self._swaps else list(self.shared.values())
            sources = (NUMPY, PYTHON, global_generators().get("torch"), None)
            self._start(*(SeedSequence(each and generators.origin(each), spawn_key=key) for each in sources))
            for each in unbranched:
                seed = SeedSequence(generators.origin(each.generator), spawn_key=key)
                self._in_turn(generators.reseed, each.generator, seed)

    def _start(self, numpy: SeedSequence, python: SeedSequence, torch: SeedSequence, entropy: SeedSequence) -> None:
        _install_hooks()
        bits = np.random.MT19937(numpy)
        generators.reseed(spare := random.Random(0), python)
        self._torch_start: int | bytes = int(torch.generate_state(1)[0])  # A seed or a state.
        self._entropy = (generators.digest(entropy.generate_state(4)), 0)
        (self._python, self._gauss), self._head = generators.get_state(spare), b""
        self._bits, self._numpy = bits, generators.legacy_raw(NUMPY, bits)
        self._torch = self._torch_undrawn = None
        self._undrawn = self._marks()
        self.active = self._swaps = True

    def _first_torch(self) -> Any:
        """The state for torch's cell. It is made on first use, since torch may be imported at any time, or never."""
        generators.set_state(spare := sys.modules["torch"].Generator(), self._torch_start)
        self._torch = self._torch_undrawn = generators.cell(spare).raw
        return self._torch

    def _call_sharing(self, function: Callable[[Any], _T], argument: Any) -> _T:
        outer = [(each, each.cell.raw) for each in self.shared.values()]
        try:
            self._entered = True
            for each, _ in outer:
                each.cell.raw = each.state
            return function(argument)
        finally:
            self._entered = False
            for each, state in outer:
                each.state, each.cell.raw = each.cell.raw, state

    def _in_turn(self, function: Callable[..., _T], *args: Any) -> _T:
        with _lock:
            return self.call(function, *args)

    def _read(self) -> dict[str, Any]:
        state = {name: generators.get_state(generator) for name, generator in _swapped.items()}
        shared = {name: (each.origin, generators.get_state(each.generator)) for name, each in self.shared.items()}
        return {"torch": self._torch_start, **state, "entropy": self._entropy, "shared": shared}

    def _write(self, state: dict[str, Any]) -> None:
        self._entropy, self._torch_start = state["entropy"], state["torch"]
        for name, generator in _swapped.items():
            generators.set_state(generator, state[name])
        for name in self.shared.keys() & state["shared"].keys():
            self.shared[name].origin, saved = state["shared"][name]
            generators.set_state(self.shared[name].generator, saved)

    def _marks(self) -> object:
        return self._python, self._gauss, self._numpy, generators.words(self._bits), self._entropy

    def _has_drawn(self) -> bool:
        """Whether any generator was used since the last seed."""
        return bool(self.shared) or self._torch != self._torch_undrawn or self._marks() != self._undrawn

    def _wait_for_turn(self) -> bool:
        """Try for the lock, which another thread holds. Envs that never draw must not hold each other up."""
        if self._always:
            return _lock.acquire()
        drawn, start = self._has_drawn(), time.monotonic()
        if drawn and self._takes_turns:
            acquired = self._takes_turns = _lock.acquire(timeout=_LONGEST_TURN)
        else:
            acquired = _lock.acquire(timeout=max(_PATIENCE - self._waited, 0))
        self._waited += time.monotonic() - start
        if drawn and (self._waited >= _LONGEST_TURN or not acquired):
            warnings.warn(
                "Seeded envs that draw from np.random, random or torch take turns between threads. One that waits "
                f"{_LONGEST_TURN:g} s goes ahead, and its run does not repeat. Pass isolate_rng=False to run them at "
                "once, or True to wait without a limit.",
                RuntimeWarning,
                stacklevel=1,
            )
        return acquired


_BATCH = Streams()


def call_in_batch(function: Callable[..., _T], /, *args: Any) -> _T:
    """Return `function(*args)`, which must draw only through active streams.

    The process's own state is set aside once for all of their calls, which makes each cheaper. Not if the user has
    other threads, though: what one of them drew between two calls would be drawn again.
    """
    others = threading.active_count() > 1 and sum(not t.name.startswith("envkit") for t in threading.enumerate()) > 1
    if others or not _lock.acquire(False):
        return function(*args)
    try:
        if not _BATCH.active:
            _BATCH.seed(0)  # Nothing draws from it.
        return _BATCH.call(function, *args)
    finally:
        _lock.release()


def first_branch(origin: int, seed: int | None, number: int) -> SeedSequence:
    """Where an env's stream of a shared generator starts."""
    return SeedSequence([origin, number if seed is None else seed], spawn_key=[_UNSEEDED if seed is None else _BUILD])


def named_generators(streams: Iterable[Streams]) -> dict[str, Any]:
    """What a snapshot refers to by name: the process's generators, and the others that `streams` swap."""
    shared = {name: each.generator for own in streams for name, each in own.shared.items()}
    return {"np.random": np.random, "random": random, **global_generators(), **shared}


def undoing_draws(function: Callable[[], _T]) -> _T:
    """Return `function()`, and put back what it drew from the running env's streams."""
    if (streams := _running()) is None:
        return function()
    before = streams._read()
    try:
        return function()
    finally:
        streams._write(before)


def _running() -> Streams | None:
    """The env's streams that this thread is drawing from."""
    if _current is None or not _lock.acquire(False):
        return None
    streams = _current
    _lock.release()
    return None if streams is _BATCH else streams


@functools.cache
def _install_hooks() -> None:
    hooks.redirect_entropy(_next_entropy, Streams.call_with.__code__)
    if "torch" in global_generators():
        _adopt_torch()
    else:
        sys.meta_path.insert(0, hooks.TorchFinder(_adopt_torch))


def _next_entropy() -> int | None:
    if (streams := _running()) is None:
        return None
    base, used = streams._entropy
    streams._entropy = base, used + 1
    return generators.digest(base, used)


def _adopt_torch(run_import: Callable[[], None] = lambda: None) -> None:
    global _torch, _torch_as_imported
    undoing_draws(run_import)  # In another process, the import happened earlier.
    _swapped.update(global_generators())
    cell = generators.cell(_swapped["torch"])
    _torch_as_imported, _torch = cell.raw, cell
    if (streams := _running()) is not None:
        cell.raw = streams._first_torch()


def _unlock_in_child() -> None:
    """A forked child gets real entropy. A thread that held the lock does not exist there, unless it forked."""
    global _lock, _current
    _current = None
    if _lock.acquire(blocking=False):
        _lock.release()
    else:
        _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)
