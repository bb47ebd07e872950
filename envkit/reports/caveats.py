"""What a reader must know before trusting a table: missing tasks, uneven seeds and unfinished runs."""

from __future__ import annotations

import json
import re
import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from envkit.atari.suites import ATARI_5, ATARI_57, ATARI_100K
from envkit.logs.runs import Run, some
from envkit.reports.scores import Scores

_SUITES = {"Atari-5": ATARI_5, "Atari 100k": ATARI_100K, "Atari-57": ATARI_57}
_FINISHED = 0.9  # The share of its peers' steps that a finished run has at least.


def count(number: int, noun: str) -> str:
    """`1 run`, `2 runs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def mark_unfinished(scores: Scores) -> None:
    """Set `unfinished` on each run that has clearly fewer steps than it should, or whose log is torn."""
    for tasks in scores.runs.values():
        # Other tasks have budgets of their own, but a method trains on every Atari game for as long.
        games = [one.run.steps for task, runs in tasks.items() if task in scores.games for one in runs]
        usual = statistics.median_high(games or [0])
        for task, runs in tasks.items():
            longest = max(one.run.steps for one in runs)
            for one in runs:
                expected = [
                    (_planned_steps(one.run), "planned"),
                    (longest, "in its longest seed"),
                    (usual if task in scores.games else 0, "in the method's median Atari run"),
                ]
                reasons = [
                    f"{one.run.steps:,} steps against {steps:,} {where}"
                    for steps, where in expected
                    if one.run.steps + one.run.unlogged < _FINISHED * steps
                ]
                one.unfinished = reasons[0] if reasons else "a log ends in a torn row" if one.run.torn else ""


def _planned_steps(run: Run) -> int:
    """The length that `envkit train` was asked for, or 0."""
    with suppress(OSError, ValueError, TypeError, KeyError, OverflowError):
        description = json.loads((run.path / "run.json").read_bytes())
        return int(description["steps"]) if "envkit" in description["versions"] else 0
    return 0


def describe(scores: Scores, has_reference: bool) -> list[str]:
    """Return a sentence for each thing that makes the table less than it seems."""
    return [*_tasks(scores, has_reference), *_seeds(scores), *_lengths(scores)]


def _tasks(scores: Scores, has_reference: bool) -> Iterator[str]:
    for method, tasks in scores.runs.items():
        if missing := [task for task in scores.tasks if task not in tasks]:
            yield f"{method} is missing {count(len(missing), 'task')}: {', '.join(missing)}."
    shared = scores.shared_tasks
    if scores.scales and not shared:
        yield "There are no aggregates, because the methods share no task that has reference scores."
    elif len(shared) < len(scores.scales):
        yield f"The aggregates cover only the {len(shared)} of {len(scores.scales)} tasks that all the methods have."
    if raw := [task for task in scores.tasks if task not in scores.scales]:
        why = "the reference scores do not name them" if has_reference else "no reference scores were given"
        yield f"Listed raw and not aggregated, because {why}: {', '.join(raw)}."
    games = set(scores.games.values())
    name, suite = next((name, suite) for name, suite in _SUITES.items() if games <= set(suite))
    if 0.75 * len(suite) < len(games) < len(suite):
        yield f"Every method is missing these games of {name}: {', '.join(sorted(set(suite) - games))}."


def _seeds(scores: Scores) -> Iterator[str]:
    usual, shared = {}, set(scores.shared_tasks)
    lone = [method for method, tasks in scores.runs.items() if set(map(len, tasks.values())) == {1}]
    if lone:
        verb = "has" if len(lone) == 1 else "each have"
        yield f"{some(lone)} {verb} a single seed, so there is no spread and no interval."
    stems = Counter(re.sub(r"\d+$", "", method) for method in lone)
    if alike := [method for method in lone if stems[re.sub(r"\d+$", "", method)] > 1]:
        yield f"If {some(alike, 3)} are seeds rather than methods, say so with --layout."
    for method, tasks in scores.runs.items():
        seeds = {task: len(runs) for task, runs in tasks.items()}
        if not seeds:
            continue
        usual[method] = max(Counter(seeds.values()).items(), key=lambda pair: pair[::-1])[0]
        aggregated = {number for task, number in seeds.items() if task in shared}
        if odd := [f"{number} on {task}" for task, number in seeds.items() if number != usual[method]]:
            weight = " In the IQM and the optimality gap, a task weighs by its runs." if len(aggregated) > 1 else ""
            yield f"{method} has unequal numbers of seeds: {', '.join(odd)}, and {usual[method]} elsewhere.{weight}"
        if method not in lone and (single := [task for task, number in seeds.items() if number == 1]):
            effect = ", so it has no intervals" if aggregated == {1} else ", so its intervals are too narrow"
            yield f"{method} has a single seed on {', '.join(single)}{effect if 1 in aggregated else ''}."
    if len(set(usual.values())) > 1:
        yield f"The methods have unequal numbers of seeds: {', '.join(f'{n} for {m}' for m, n in usual.items())}."


def _lengths(scores: Scores) -> Iterator[str]:
    everything = [one for tasks in scores.runs.values() for runs in tasks.values() for one in runs]
    for one in everything:
        if one.unfinished:
            yield f"{one.run.path} looks unfinished ({one.unfinished}). Its score of {one.score:.6g} is included."
    uneven = []
    for task in scores.tasks:
        runs = {method: [one.run for one in tasks[task]] for method, tasks in scores.runs.items() if task in tasks}
        steps = {method: max(run.steps for run in own) for method, own in runs.items()}
        reach = {method: max(run.steps + run.unlogged for run in own) for method, own in runs.items()}
        if runs and min(reach.values()) < _FINISHED * max(steps.values()):
            least, most = min(reach, key=reach.__getitem__), max(steps, key=steps.__getitem__)
            uneven.append(f"{task} ({steps[least]:,} steps for {least}, {steps[most]:,} for {most})")
    if uneven:
        yield f"Some methods are unfinished, or had fewer steps than others, on {some(uneven, 3)}."
    if few := [f"{one.run.path} ({one.episodes})" for one in everything if one.episodes < scores.last]:
        yield f"With fewer than {scores.last} episodes, and scored on all of them: {some(few, 5)}."
