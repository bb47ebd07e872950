"""What a reader must know before trusting a table: missing tasks, uneven seeds and unfinished runs."""

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from envkit.atari.suites import ATARI_5, ATARI_57, ATARI_100K
from envkit.logs.runs import Run, some
from envkit.reports.formats import count
from envkit.reports.scores import Scores

_SUITES = {"Atari-5": ATARI_5, "Atari 100k": ATARI_100K, "Atari-57": ATARI_57}
_FINISHED = 0.9  # The share of its peers' steps that a finished run has at least.


def describe(scores: Scores, has_reference: bool) -> list[str]:
    """Set each run's `unfinished`, and return a sentence for each thing that makes the table less than it seems."""
    return [*_tasks(scores, has_reference), *_seeds(scores), *_unfinished(scores), *_lengths(scores)]


def _tasks(scores: Scores, has_reference: bool) -> Iterator[str]:
    for method, tasks in scores.runs.items():
        if missing := [task for task in scores.tasks if task not in tasks]:
            yield f"{method} is missing {count(len(missing), 'task')}: {', '.join(missing)}."
    if scores.scales and not scores.shared:
        yield "There are no aggregates, because the methods share no task that has reference scores."
    elif (shared := len(scores.shared)) < len(scores.scales):
        yield f"The aggregates cover only the {shared} of {len(scores.scales)} tasks that all the methods have."
    if raw := [task for task in scores.tasks if task not in scores.scales]:
        why = "the reference scores do not name them" if has_reference else "no reference scores were given"
        yield f"Listed raw and not aggregated, because {why}: {', '.join(raw)}."
    games = set(scores.games.values())
    name, suite = next((name, suite) for name, suite in _SUITES.items() if games <= set(suite))
    if 0.75 * len(suite) < len(games) < len(suite):
        yield f"Every method is missing these games of {name}: {', '.join(sorted(set(suite) - games))}."


def _seeds(scores: Scores) -> Iterator[str]:
    counts = {method: {task: len(own) for task, own in runs.items()} for method, runs in scores.runs.items() if runs}
    usual = {method: max(statistics.multimode(seeds.values())) for method, seeds in counts.items()}
    if lone := [method for method, seeds in counts.items() if max(seeds.values()) == 1]:
        yield f"{some(lone)} {'each have' if lone[1:] else 'has'} a single seed, so there is no spread and no interval."
    stems = Counter(re.sub(r"\d+$", "", method) for method in lone)
    if alike := [method for method in lone if stems[re.sub(r"\d+$", "", method)] > 1]:
        yield f"If {some(alike, 3)} are seeds rather than methods, say so with --layout."
    for method, seeds in counts.items():
        aggregated = {number for task, number in seeds.items() if task in scores.shared}
        if odd := [f"{number} on {task}" for task, number in seeds.items() if number != usual[method]]:
            weight = " In the IQM and the optimality gap, a task weighs by its runs." if len(aggregated) > 1 else ""
            yield f"{method} has unequal numbers of seeds: {', '.join(odd)}, and {usual[method]} elsewhere.{weight}"
        if method not in lone and (single := [task for task, number in seeds.items() if number == 1]):
            effect = ", so it has no intervals" if aggregated == {1} else ", so its intervals are too narrow"
            yield f"{method} has a single seed on {', '.join(single)}{effect if 1 in aggregated else ''}."
    if len(set(usual.values())) > 1:
        yield f"The methods have unequal numbers of seeds: {', '.join(f'{n} for {m}' for m, n in usual.items())}."


def _unfinished(scores: Scores) -> Iterator[str]:
    for tasks in scores.runs.values():
        # Other tasks have budgets of their own, but a method trains on every Atari game for as long.
        usual = statistics.median_high([r.steps for t in tasks.keys() & scores.games.keys() for r in tasks[t]] or [0])
        for task, runs in tasks.items():
            peers = {"in its longest seed": max(run.steps for run in runs)}
            peers["in the method's median Atari run"] = usual if task in scores.games else 0
            for run in runs:
                expected, reach = {"planned": _planned_steps(run), **peers}.items(), run.steps + run.unlogged
                short = (f"{run.steps:,} steps against {n:,} {how}" for how, n in expected if reach < _FINISHED * n)
                run.unfinished = next(short, "a log ends in a torn row" if run.torn else "")
                if run.unfinished:
                    yield f"{run.path} looks unfinished ({run.unfinished}). Its score of {run.score:.6g} is included."


def _planned_steps(run: Run) -> int:
    """The length that `envkit train` was asked for, or 0."""
    with suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
        description = json.loads((run.path / "run.json").read_bytes())
        return int(description["steps"]) if "envkit" in description["versions"] else 0
    return 0


def _lengths(scores: Scores) -> Iterator[str]:
    uneven = []
    for task in scores.tasks:
        longest = [max(tasks[task], key=lambda run: run.steps) for tasks in scores.runs.values() if task in tasks]
        longest.sort(key=lambda run: run.steps)
        if short := [run for run in longest if run.steps + run.unlogged < _FINISHED * longest[-1].steps]:
            least, most = short[0], longest[-1]
            uneven.append(f"{task} ({least.steps:,} steps for {least.method}, {most.steps:,} for {most.method})")
    if uneven:
        yield f"Some methods are unfinished, or had fewer steps than others, on {some(uneven, 3)}."
    if few := [f"{run.path} ({run.episodes})" for run in scores.scored if run.episodes < scores.last]:
        yield f"With fewer than {scores.last} episodes, and scored on all of them: {some(few, 5)}."
