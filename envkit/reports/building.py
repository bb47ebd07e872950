"""Reading a tree of logs into a report."""

from __future__ import annotations

import re
from collections import defaultdict

from envkit.atari.suites import RANDOM_AND_HUMAN
from envkit.checks import whole_number
from envkit.extras import require
from envkit.logs.curves import learning_curve
from envkit.logs.layouts import Layout, name_runs
from envkit.logs.runs import Paths, Run, in_order, read_runs, some, x_label
from envkit.reports import caveats
from envkit.reports.reference import Reference, game_named, load_reference, own_scale
from envkit.reports.report import Report
from envkit.reports.scores import ScoredRun, Scores

_UNNAMED = "(unnamed task)"
_ALE_ID = re.compile("ALE/|NoFrameskip|Deterministic")


def make_report(
    paths: Paths,
    *,
    last: int = 100,
    reference: Reference | None = None,
    seed: int = 0,
    progress: bool | None = None,
    layout: str | None = None,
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
        layout: Where runs are below each of `paths`, such as `{method}/{task}/{seed}`. Common trees need none.

    Raises:
        FileNotFoundError: A path holds no logs.
        ValueError: A log or the reference scores cannot be read, no run has an episode, or the tree can be read in
            two ways. The message then lists the layouts to choose from.
    """
    last, seed = whole_number("last", last), whole_number("seed", seed, 0)
    require("scipy", "logs")
    own, pattern = load_reference(reference), None if layout is None else Layout(layout)
    notes: list[str] = []
    runs, scored = [], []
    for run, episodes in read_runs(paths, pattern, notes, progress, last_start=True):
        runs.append(run)
        if len(returns := episodes["r"]):
            curve = learning_curve(episodes["steps"], returns, episodes["start"], last).thinned(1000)
            scored.append(ScoredRun(run, float(returns[-last:].mean()), min(last, len(returns)), curve))
    notes += name_runs(runs, pattern, is_task=lambda n: game_named(n) or own_scale(n, own) or re.search(r"-v\d+$", n))
    games = _name_games(runs, notes)

    by_method: dict[str, dict[str, list[ScoredRun]]] = {method: {} for method in in_order(r.method for r in runs)}
    for one in sorted(scored, key=lambda one: one.run.task):
        by_method[one.run.method].setdefault(one.run.task, []).append(one)
    tasks = sorted({run.task for run in runs})
    human = {task: RANDOM_AND_HUMAN[game] for task, game in games.items()}
    scales = {task: scale for task in tasks if (scale := own_scale(task, own) or human.get(task))}
    scores = Scores(by_method, tasks, games, scales, scales == human, last, x_label(runs, notes))
    caveats.mark_unfinished(scores)
    return Report(scores, [*caveats.describe(scores, reference is not None), *notes], seed)


def _name_games(runs: list[Run], notes: list[str]) -> dict[str, str]:
    """Give the ids of one Atari game one name, unless a method has several of them. Return each Atari task's game."""
    protocols: dict[str, dict[str, None]] = defaultdict(dict)
    by_game, games, mixed = defaultdict(list), {}, []
    for run in runs:
        run.task, atari = run.task or _UNNAMED, run.header.get("atari")
        # A wrapper of the user's may hide the emulator from the Monitor, but these ids are ALE's alone.
        if (game := game_named(run.env_id or run.task)) and (atari is not False or _ALE_ID.search(run.task)):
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
        where = f"such as {mixed[0]}, on {caveats.count(len(mixed), 'game')}"
        notes.append(f"The methods used different env ids, {where}. Check that their protocols agree.")
    return games
