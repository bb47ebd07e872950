"""A replay memory that stores each frame once."""

from typing import Any, NamedTuple

import numpy as np

from envkit.agents.collector import Transitions


class Sample(NamedTuple):
    """The target of row `i` is `returns[i] + discounts[i] * value(next_observations[i])`."""

    slots: np.ndarray
    observations: np.ndarray
    actions: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray
    next_observations: np.ndarray
    probabilities: np.ndarray


class Replay:
    """The latest steps of some envs, about `capacity` in all.

    Frames lie in a ring of their own, and an observation is kept as the serial numbers of its frames. A stack that
    slid by one frame adds that frame alone; any other observation is stored whole, so nothing is assumed about
    padding. An episode's start costs an extra frame or two, and a step is forgotten once a frame of its is.

    Args:
        stacked: Whether the first axis of an observation is a stack of frames.
    """

    def __init__(self, capacity: int, first: np.ndarray, stacked: bool) -> None:
        self.n, self.shape = len(first), first.shape[1:]
        self.depth = self.shape[0] if stacked else 1
        self.rows = -(-capacity // self.n)
        # The newest step must always fit. Its frames span `depth + 1` steps, each of which adds two stacks at worst.
        room = (self.rows + 2 * self.depth * (self.depth + 1)) * self.n
        self.frames = np.zeros((room, first[0].size // self.depth), first.dtype)
        layout = [("before", "i8", (self.depth,)), ("after", "i8", (self.depth,)), ("action", "i8"), ("reward", "f4")]
        self.steps = np.zeros(self.rows * self.n, [*layout, ("terminated", "?"), ("ended", "?")])
        self.priorities = np.zeros(len(self.steps))
        self.top_priority = 1.0
        self.frames_added = self.oldest = self.added = 0  # Serial numbers. Step `s` is followed by `s + n`.
        self.latest = np.full((self.n, self.depth), -1)  # Each env's last stored observation.

    def __len__(self) -> int:
        return self.added - self.oldest

    def add(self, step: Transitions) -> None:
        """Store one step of each env."""
        before, after = (batch.reshape(self.n, self.depth, -1) for batch in (step.observations, step.next_observations))
        known = (self._read(self.latest) == step.observations).reshape(self.n, -1).all(1) & (self.latest[:, 0] >= 0)
        for env in np.flatnonzero(~known):
            self.latest[env] = self._store_stack(before[env])
            self.steps["ended"][(self.added - self.n + env) % len(self.steps)] = True  # Also after a reset by hand.
        slots = slice(self.added % len(self.steps), self.added % len(self.steps) + self.n)
        row = self.steps[slots]
        row["before"] = self.latest
        slid = (before[:, 1:] == after[:, :-1]).all((1, 2))
        self.latest[slid] = np.column_stack([self.latest[slid, 1:], self._store(after[slid, -1])])
        for env in np.flatnonzero(~slid):
            self.latest[env] = self._store_stack(after[env])
        row["after"], row["action"], row["reward"] = self.latest, step.actions, step.rewards
        row["terminated"], row["ended"] = step.terminated, step.terminated | step.truncated
        self.priorities[slots] = self.top_priority
        self.added += self.n
        self.oldest = max(self.oldest, self.added - len(self.steps))
        while self._oldest_row()["before"].min() < self.frames_added - len(self.frames):
            self.oldest += self.n

    def sample(self, rng: np.random.Generator, size: int, n_step: int, gamma: float, prioritized: bool) -> Sample:
        """Draw steps with returns over `n_step` steps, or fewer where the episode or the memory ends sooner."""
        if prioritized:
            totals = self.priorities[np.arange(self.oldest, self.added) % len(self.steps)].cumsum()
            serials = self.oldest + totals.searchsorted(rng.random(size) * totals[-1])
            probabilities = self.priorities[serials % len(self.steps)] / totals[-1]
        else:
            serials, probabilities = rng.integers(self.oldest, self.added, size), np.full(size, 1 / len(self))
        ahead = serials[:, None] + self.n * np.arange(n_step)
        slots = ahead % len(self.steps)
        stops = self.steps["ended"][slots] | (ahead + self.n >= self.added)
        stops[:, -1] = True
        lengths = stops.argmax(1) + 1
        weights = gamma ** np.arange(n_step) * (np.arange(n_step) < lengths[:, None])
        first, last = self.steps.take(slots[:, 0]), self.steps.take(slots[np.arange(size), lengths - 1])
        returns, discounts = (self.steps["reward"][slots] * weights).sum(1), gamma**lengths * ~last["terminated"]
        before, after = self._read(first["before"]), self._read(last["after"])
        return Sample(slots[:, 0], before, first["action"].copy(), returns, discounts, after, probabilities)

    def prioritize(self, slots: np.ndarray, priorities: np.ndarray) -> None:
        """Set how often these steps are drawn. New steps get the highest priority yet seen."""
        self.priorities[slots] = priorities
        self.top_priority = max(self.top_priority, float(priorities.max()))

    def _oldest_row(self) -> np.ndarray:
        return self.steps[self.oldest % len(self.steps) :][: self.n]

    def _store(self, frames: np.ndarray) -> np.ndarray:
        serials = self.frames_added + np.arange(len(frames))
        self.frames[serials % len(self.frames)] = frames
        self.frames_added += len(frames)
        return serials

    def _store_stack(self, stack: np.ndarray) -> np.ndarray:
        new = np.append(True, (stack[1:] != stack[:-1]).any(1))  # Padding repeats a frame.
        return self._store(stack[new])[new.cumsum() - 1]

    def _read(self, serials: np.ndarray) -> np.ndarray:
        return self.frames[serials % len(self.frames)].reshape(-1, *self.shape)

    # A checkpoint leaves out the part of the ring that was never written.
    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "frames": self.frames[: self.frames_added], "room": len(self.frames)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        written, room = state.pop("frames"), state.pop("room")
        vars(self).update(state, frames=np.zeros((room, written.shape[1]), written.dtype))
        self.frames[: len(written)] = written
