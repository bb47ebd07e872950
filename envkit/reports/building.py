"""Reading a tree of logs into a report."""

from __future__ import annotations

import re
from collections import defaultdict

from envkit.atari.suites import suite_game
from envkit.checks import whole_number
from envkit.extras import require
from envkit.logs.curves import learning_curve
from envkit.logs.runs import Paths, Run, in_order, name_runs, read_runs
from envkit.reports import caveats
from envkit.reports.reference import Reference, human_scale, load_reference, own_scale
from envkit.reports.report import Report
from envkit.reports.scores import ScoredRun, Scores

_UNNAMED = "(unnamed task)"


def make_report(
    paths: Paths, *, last: int = 100, reference: Reference | None = None, seed: int = 0, progress: bool | None = None
) -> Report:
    """Score every run under `paths`, and compare the methods.

    A folder of logs is a run. Its task is the env that its logs name, or else the GAME of `METHOD/GAME/SEED`. Its
    method is the rest of its path, without the task and the seed. Only one run's episodes are in memory at a time.

    Args:
        paths: One or more trees of Monitor logs, from envkit, Stable-Baselines3 or OpenAI Baselines.
        last: A run's score is the mean return of this many last episodes, over all its logs.
        reference: The scores that count as 0 and 1, as `{task: (low, high)}` or as a CSV file of at most 1 MB with the
            columns `task`, `low` and `high`. Atari games have their random and human scores unless they are listed.
            A task without reference scores is listed raw and left out of the aggregates.
        seed: Seeds the bootstrap.
        progress: Show a progress bar. By default, only on a terminal.

    Raises:
        FileNotFoundError: A path holds no logs.
        ValueError: A log or the reference scores cannot be read, or no run has an episode.
    """
    last, seed = whole_number("last", last), whole_number("seed", seed, 0)
    require("scipy", "logs")
    own = load_reference(reference)
    notes: list[str] = []
    runs, scored = [], []
    for run, episodes in read_runs(paths, notes, progress):
        runs.append(run)
        if len(returns := episodes["r"]):
            curve = learning_curve(episodes["steps"], returns, last).thinned(1000)
            scored.append(ScoredRun(run, float(returns[-last:].mean()), min(last, len(returns)), curve))
    name_runs(runs, is_task=lambda name: suite_game(name) or own_scale(name, own) or re.search(r"-v\d+$", name))
    notes += _name_games(runs)

    by_method: dict[str, dict[str, list[ScoredRun]]] = {method: {} for method in in_order(r.method for r in runs)}
    for one in sorted(scored, key=lambda one: one.run.task):
        by_method[one.run.method].setdefault(one.run.task, []).append(one)
    tasks = sorted({run.task for run in runs})
    scales = {task: scale for task in tasks if (scale := own_scale(task, own) or human_scale(task))}
    scores = Scores(by_method, tasks, scales, all(scales[task] == human_scale(task) for task in scales), last)
    caveats.mark_unfinished(scores)
    return Report(scores, [*caveats.describe(scores, reference is not None), *notes], seed)


def _name_games(runs: list[Run]) -> list[str]:
    """Give the ids of one Atari game one name, unless a method has several of them. Return what needs saying."""
    ids: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for run in runs:
        if game := suite_game(run.task):
            ids[game][run.method].update([run.env_id] if run.env_id else [])
    apart = [game for game, by_method in ids.items() if max(map(len, by_method.values())) > 1]
    mixed = {game: set().union(*by_method.values()) for game, by_method in ids.items()}
    mixed = {game: found for game, found in mixed.items() if len(found) > 1 and game not in apart}
    for run in runs:
        game = suite_game(run.task)
        run.task = game if game and game not in apart else run.task or _UNNAMED
    notes = [f"One method has several env ids for {game}, so each id is a task of its own." for game in apart]
    if mixed:
        example = " and ".join(sorted(mixed[min(mixed)]))
        notes.append(
            f"The methods used different env ids, such as {example}, on {caveats.count(len(mixed), 'game')}. "
            "Check that their protocols agree."
        )
    return notes
