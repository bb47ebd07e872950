"""The scores that a report is made from."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from envkit.logs.curves import Curve
from envkit.logs.runs import Run
from envkit.reports.reference import Scale


@dataclass
class ScoredRun:
    """A run with at least one episode.

    Attributes:
        score: The mean return of its last episodes.
        episodes: How many episodes that mean is over.
        unfinished: Why it looks unfinished, or empty.
    """

    run: Run
    score: float
    episodes: int
    curve: Curve
    unfinished: str = ""


@dataclass
class Scores:
    """Every method's runs on every task.

    Attributes:
        runs: By method, then by task. A task that a method lacks is absent.
        tasks: All the tasks, in order.
        games: The Atari game of each task that is one.
        scales: The reference scores of the tasks that have some.
        human: Whether all of those are Atari's random and human scores.
        last: The most episodes in a run's score.
        x_label: What the runs' steps count.
    """

    runs: dict[str, dict[str, list[ScoredRun]]]
    tasks: list[str]
    games: dict[str, str]
    scales: dict[str, Scale]
    human: bool
    last: int
    x_label: str

    @property
    def shared_tasks(self) -> list[str]:
        """The tasks that are aggregated: those with reference scores that every compared method has."""
        return [task for task in self.scales if all(task in self.runs[method] for method in self.compared)]

    @property
    def compared(self) -> list[str]:
        """The methods that have a score on some task with reference scores."""
        return [method for method, tasks in self.runs.items() if tasks.keys() & self.scales.keys()]

    @property
    def unit(self) -> str:
        """What a normalised score is called."""
        return "Human-normalised score" if self.human else "Normalised score"

    def raw(self, method: str, task: str) -> np.ndarray:
        """Each run's score."""
        return np.array([run.score for run in self.runs[method][task]])

    def normalized(self, method: str, task: str) -> np.ndarray:
        """Each run's score, on the scale where the task's reference scores are 0 and 1."""
        low, high = self.scales[task]
        return (self.raw(method, task) - low) / (high - low)

    def strata(self, method: str) -> list[np.ndarray]:
        """The normalised scores on each aggregated task."""
        return [self.normalized(method, task) for task in self.shared_tasks]
