"""Reading a tree of logs for a plot or a report, one run at a time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from envkit.logs.format import VERSION_KEY
from envkit.logs.layouts import Layout, choose_layout
from envkit.logs.reader import find_runs, merge_logs, read_run

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_EVALUATION = re.compile(r"(?<![a-z])(eval[a-z]*|test|val|valid|validation)(?![a-z])", re.IGNORECASE)


@dataclass
class Run:
    """The episodes of one env in one folder of logs.

    Attributes:
        given: The one of the caller's paths that it was found under.
        header: That of its newest log.
        steps: The sum of all its episodes' lengths.
        unlogged: About how many steps it may have taken beyond those: one longest episode for each log.
        torn: Whether a log ends in a torn row.
        method: Its curve's label, once `name_runs` has run.
        task: Its env's id or else its folder's name, or empty, once `name_runs` has run.
    """

    path: Path
    given: Path
    env_id: str | None
    header: dict[str, Any]
    steps: int
    unlogged: int
    torn: bool
    method: str = ""
    task: str = ""

    @property
    def unit(self) -> str:
        """What `steps` counts. Other libraries' monitors often stand beneath Atari's frame skip, and do not say."""
        unsure = VERSION_KEY not in self.header and "NoFrameskip" in (self.env_id or "")
        return str(self.header.get("unit", "steps or frames" if unsure else "steps"))


def read_runs(
    paths: Paths, layout: Layout | None, notes: list[str], progress: bool | None = None, last_start: bool = False
) -> Iterator[tuple[Run, dict[str, np.ndarray]]]:
    """Yield each run, with `r`, `t`, `steps`, `episodes` and `start` for each episode with a finite return.

    A run that is given twice counts once. What is left out is said in `notes`.
    """
    from tqdm import tqdm

    listed = [Path(os.path.expanduser(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("paths is empty. Give at least one log or folder.")
    found: dict[Path, tuple[Path, Path, list[Path]]] = {}
    left_out: dict[Path, str] = {}
    for given in listed:
        for path, files in _training_runs(given, layout, left_out).items():
            found.setdefault(path.resolve(), (path, given, files))
    for why in dict.fromkeys(left_out.values()):
        if names := [str(path) for path in left_out if left_out[path] == why and path.resolve() not in found]:
            notes.append(f"{why} are left out: {some(names)}.")

    any_episode, rerun = False, []
    hidden = None if progress is None else not progress
    for path, given, files in tqdm(found.values(), "Reading logs", unit="run", leave=False, disable=hidden):
        logs, ids = read_run(files, notes.append)
        merged = merge_logs(logs)
        for env_id in dict.fromkeys(ids):
            own = np.array([each == env_id for each in ids])[merged["log"]]
            if last_start and len(starts := merged["start"][own]) and starts[0] < starts[-1]:
                rerun.append(f"{path} ({np.sum(starts < starts[-1]):,} earlier episodes)")
                own &= merged["start"] == starts[-1]
            r, lengths, t, starts = (merged[name][own] for name in ("r", "l", "t", "start"))
            finite = np.isfinite(r)
            if not finite.all():
                notes.append(f"{path}: {len(r) - finite.sum()} returns are NaN or infinite and are left out.")
            elif not len(r):
                notes.append(f"{path} has no finished episode and is left out.")
                if env_id is None:
                    continue
            any_episode |= bool(finite.any())
            header = logs[merged["log"][own][-1] if len(r) else ids.index(env_id)].header
            unlogged = min(len(files), ids.count(env_id)) * int(lengths.max(initial=0))
            run = Run(path, given, env_id, header, int(lengths.sum()), unlogged, any(log.torn for log in logs))
            columns = {"r": r, "t": t, "steps": lengths.cumsum(), "episodes": np.arange(len(r)) + 1, "start": starts}
            yield run, {name: column[finite] for name, column in columns.items()}
    if rerun:
        notes.append(f"Where a folder was started more than once, the last start alone is scored: {some(rerun)}.")
    if not any_episode:
        raise ValueError(f"There is no finished episode with a finite return in {', '.join(map(str, listed))}.")


def _training_runs(given: Path, layout: Layout | None, left_out: dict[Path, str]) -> dict[Path, list[Path]]:
    """Return the runs under `given` with their logs, and add the other logs to `left_out`, each with the reason."""
    runs = find_runs(given)

    def keep(wanted: Iterable[Path], why: str) -> dict[Path, list[Path]]:
        left_out.update(dict.fromkeys(sorted(runs.keys() - (kept := {path: runs[path] for path in wanted})), why))
        return kept

    if layout is not None:
        depths = {path: len(path.relative_to(given).parts) for path in runs}
        depth = min(layout.depth, max(depths.values()))  # `given` may lie inside the pattern.
        fitting = [path for path in runs if depths[path] == depth and layout.read(path)]
        if not fitting:
            raise ValueError(f"No folder of logs in {given} fits the layout {layout.pattern!r}. One is {min(runs)}.")
        runs = keep(fitting, "Logs that do not fit the layout")
    else:
        beside = [path for path in runs if runs.keys() & {*path.parents, path.parent / "train"}]
        held_out = {path for path in beside if _EVALUATION.search(path.name) and path != given}
        runs = keep([path for path in runs if path not in held_out], "Evaluation logs")
    training = {path: [file for file in runs[path] if not _EVALUATION.search(file.name)] for path in runs}
    if any(training.values()):
        left_out.update({file: "Evaluation logs" for path in runs for file in runs[path] if file not in training[path]})
        runs = {path: files for path, files in training.items() if files}
    outer = {path: min(found) for path in runs if (found := runs.keys() & path.parents)}
    if len(set(outer.values())) < len(outer):
        inner = max(outer, key=lambda path: len(path.parts))
        depths = {path: len(path.relative_to(given).parts) for path in (inner, outer[inner])}
        usual = ("{method}", "{method}", "{method}/{seed}", "{method}/{task}/{seed}")
        patterns = ["{method}/" * (n - 3) + usual[min(n, 3)] for n in depths.values() if n]
        raise choose_layout(f"There are logs in {outer[inner]}, and in several folders below it", patterns)
    return keep([path for path in runs if path not in outer], "Logs in a folder inside another run's folder")


def x_label(runs: Sequence[Run], notes: list[str]) -> str:
    """Return what the runs' steps are called. If they differ in that, `notes` says so."""
    units = {run.unit: run.method for run in runs}
    if len(units) > 1:
        listed = ", ".join(f"{method} counts {unit}" for unit, method in units.items())
        notes.append(f"The logs' lengths may not be comparable: {listed}.")
    return "Steps or frames" if len(units) > 1 else min(units).capitalize()


def some(names: Sequence[str], most: int = 8) -> str:
    """List the first few names."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def in_order(methods: Iterable[str]) -> list[str]:
    """List each method once. Beyond ten, colours follow the order, so they are sorted, with 2 before 10."""
    names = list(dict.fromkeys(methods))
    if len(names) > 10:
        names.sort(key=lambda name: re.sub(r"(?<![.\d])\d+", lambda number: number[0].zfill(12), name))
    return names
