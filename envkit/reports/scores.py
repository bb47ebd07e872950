"""The scores that a report is made from."""

import re
from collections import defaultdict

import numpy as np

from envkit.atari.suites import RANDOM_AND_HUMAN
from envkit.logs.runs import Run, methods_of, some, x_label
from envkit.reports.reference import Scale, game_named, own_scale


class Scores:
    """Every method's runs on every task. `notes` gets what is doubtful about comparing them."""

    def __init__(self, runs: list[Run], reference: dict[str, Scale], last: int, notes: list[str]) -> None:
        self.games, self.last, self.x_label = _name_games(runs, notes), last, x_label(runs, notes)
        self.tasks = sorted({run.task for run in runs})
        self.scored = sorted((run for run in runs if run.episodes), key=lambda run: run.task)
        self.runs: dict[str, dict[str, list[Run]]] = {method: {} for method in methods_of(runs)}
        for run in self.scored:
            self.runs[run.method].setdefault(run.task, []).append(run)
        human = {task: RANDOM_AND_HUMAN[game] for task, game in self.games.items()}
        self.scales = {task: scale for task in self.tasks if (scale := own_scale(task, reference) or human.get(task))}
        self.unit = "Human-normalised score" if self.scales == human else "Normalised score"
        # The aggregates are of the methods that have a task with reference scores, over those that they all have.
        compared = [method for method, tasks in self.runs.items() if tasks.keys() & self.scales.keys()]
        self.shared = [task for task in self.scales if all(task in self.runs[method] for method in compared)]
        self.strata = {m: [self.normalized(m, task) for task in self.shared] for m in compared if self.shared}

    def normalized(self, method: str, task: str) -> np.ndarray:
        """Each run's score, on the scale where the task's reference scores are 0 and 1."""
        low, high = self.scales[task]
        return (np.array([run.score for run in self.runs[method][task]]) - low) / (high - low)


def _name_games(runs: list[Run], notes: list[str]) -> dict[str, str]:
    """Give the ids of one Atari game one name, unless a method has several of them. Return each Atari task's game."""
    protocols: dict[str, dict[str, None]] = defaultdict(dict)
    by_game, games, mixed = defaultdict(list), {}, []
    for run in runs:
        run.task, atari = run.task or "(unnamed task)", run.header.get("atari")
        # A wrapper of the user's may hide the emulator from the Monitor, but these ids are ALE's alone.
        is_ale = atari is not False or re.search("ALE/|NoFrameskip|Deterministic", run.task)
        if is_ale and (game := game_named(run.env_id or run.task)):
            by_game[game].append(run)
            if atari:
                sticky = f" and sticky actions {run.header['sticky']}" if run.header.get("sticky") else ""
                protocols[f"{atari}{sticky}"][run.method] = None
    for game, own in by_game.items():
        if apart := len({(run.method, run.task) for run in own}) > len({run.method for run in own}):
            notes.append(f"One method has several env ids or folders for {game}, so each is a task of its own.")
        elif len(ids := {run.env_id for run in own if run.env_id}) > 1:
            mixed.append(" and ".join(sorted(ids)))
        for run in own:
            run.task = run.task if apart else game
            games[run.task] = game
    if len(protocols) > 1:
        listed = "; ".join(f"{protocol} for {some([*methods])}" for protocol, methods in protocols.items())
        notes.append(f"The runs used different Atari protocols, so their scores may not be comparable: {listed}.")
    if mixed:
        notes.append(f"The methods used different env ids: {some(mixed, 1)}. Check that their protocols agree.")
    return games
