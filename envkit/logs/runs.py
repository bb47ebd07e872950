"""Reading a tree of logs for a plot or a report, one run at a time."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from envkit.logs.curves import Curve
from envkit.logs.format import SUFFIX, VERSION_KEY
from envkit.logs.layouts import Layout, Place, choose_layout
from envkit.logs.reader import find_runs, read_run

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

_EVALUATION = re.compile(r"(?<![a-z])(eval[a-z]*|test|val|valid|validation)([-_](logs?|env))?(?![a-z])", re.IGNORECASE)


@dataclass(kw_only=True)
class Run(Place):
    """The episodes of one env in one folder of logs. Whoever reads it sets the fields from `curve` on."""

    header: dict[str, Any]  # That of its newest log.
    steps: int
    unlogged: int  # About how many steps it may have taken beyond those: one longest episode for each log.
    torn: bool
    curve: Curve = field(init=False)
    score: float = 0.0  # The mean return of its last `episodes`.
    episodes: int = 0
    unfinished: str = ""  # Why it looks so.


def read_runs(
    paths: Paths, layout: Layout | None, notes: list[str], x: str, progress: bool | None, last_start: bool
) -> Iterator[tuple[Run, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield each run once, with its episodes' `x`, return and start. What is left out is said in `notes`."""
    listed = [Path(os.path.expanduser(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("paths is empty. Give at least one log or folder.")
    found, left_out = dict[Path, tuple[Path, Path, list[Path]]](), dict[Path, str]()
    for given in listed:
        for path, files in _training_runs(given, layout, left_out).items():
            found.setdefault(path.resolve(), (path, given, files))
    for why in dict.fromkeys(left_out.values()):
        if names := [str(path) for path in left_out if left_out[path] == why and path.resolve() not in found]:
            notes.append(f"{why} are left out: {some(names)}.")

    any_episode, rerun, hidden = False, [], None if progress is None else not progress
    for path, given, files in tqdm(found.values(), "Reading logs", unit="run", leave=False, disable=hidden):
        logs, ids, columns, source, start = read_run(files, notes.append)
        for env_id in dict.fromkeys(ids):
            own = np.array([each == env_id for each in ids])[source]
            if last_start and (earlier := own & (start < start[own].max(initial=0))).any():
                rerun.append(f"{path} ({earlier.sum():,} earlier episodes)")
                own &= ~earlier
            r, lengths, t = (columns[name][own] for name in "rlt")
            if not (finite := np.isfinite(r)).all():
                notes.append(f"{path}: {len(r) - finite.sum()} returns are NaN or infinite and are left out.")
            elif not len(r):
                notes.append(f"{path} has no finished episode and is left out.")
                if env_id is None:
                    continue
            any_episode |= bool(finite.any())
            header, torn = logs[source[own][-1] if len(r) else ids.index(env_id)].header, any(log.torn for log in logs)
            unlogged = min(len(files), ids.count(env_id)) * int(lengths.max(initial=0))
            run = Run(path, given, env_id, header=header, steps=int(lengths.sum()), unlogged=unlogged, torn=torn)
            positions = t if x == "time" else lengths.cumsum() if x == "steps" else np.arange(len(r)) + 1
            yield run, positions[finite], r[finite], start[own][finite]
    if rerun:
        notes.append(f"Where a folder was started more than once, the last start alone is scored: {some(rerun)}.")
    if not any_episode:
        raise ValueError(f"There is no finished episode with a finite return in {', '.join(map(str, listed))}.")


def _training_runs(given: Path, layout: Layout | None, left_out: dict[Path, str]) -> dict[Path, list[Path]]:
    """Return the runs under `given` with their logs, and add the other logs to `left_out`, each with the reason."""
    runs = find_runs(given)

    def leave_out(paths: Iterable[Path], why: str) -> None:
        """Each path is a run or a log. If they are all that there is, they are what the caller asked for."""
        nonlocal runs
        gone = dict.fromkeys(paths, why)
        kept = {path: [file for file in files if file not in gone] for path, files in runs.items() if path not in gone}
        if any(kept.values()):
            runs = {path: files for path, files in kept.items() if files}
            left_out.update(gone)

    def depth(path: Path) -> int:
        return len(path.relative_to(given).parts)

    if layout is not None:
        fitting = min(layout.depth, max(map(depth, runs)))  # `given` may lie inside the pattern.
        if len(unfit := [path for path in runs if depth(path) != fitting or not layout.read(path)]) == len(runs):
            raise ValueError(f"No folder of logs in {given} fits the layout {layout.pattern!r}. One is {min(runs)}.")
        leave_out(unfit, "Logs that do not fit the layout")
    else:  # A name such as `eval-freq-10` may be a method's, unless it stands in or beside a training run.
        named = [(path, word) for path in runs if path != given and (word := _EVALUATION.search(path.name))]
        held_out = [p for p, word in named if word[0] == p.name or runs.keys() & {*p.parents, p.parent / "train"}]
        leave_out(held_out, "Evaluation logs")
    leave_out([file for files in runs.values() for file in files if _EVALUATION.search(file.name)], "Evaluation logs")
    # Beside each env's own log, this one is a vector monitor's or an evaluation env's.
    beside = [path / SUFFIX for path, files in runs.items() if {path / SUFFIX, path / f"0.{SUFFIX}"} <= set(files)]
    leave_out(beside, "Logs without a rank beside the envs' own")
    outer = {path: min(found) for path in runs if (found := runs.keys() & path.parents)}
    if len(set(outer.values())) < len(outer):
        inner, usual = max(outer, key=depth), ("{method}", "{method}/{seed}", "{method}/{task}/{seed}")
        patterns = ["{method}/" * (n - 3) + usual[min(n, 3) - 1] for n in map(depth, (inner, outer[inner])) if n]
        raise choose_layout(f"There are logs in {outer[inner]}, and in several folders below it", patterns)
    leave_out(outer, "Logs in a folder inside another run's folder")
    return runs


def x_label(runs: Sequence[Run], notes: list[str]) -> str:
    """Return what the runs' steps are called. If they differ in that, `notes` says so."""
    units = {}
    for run in runs:  # Other libraries' monitors often stand beneath Atari's frame skip, and do not say.
        unsure = VERSION_KEY not in run.header and "NoFrameskip" in (run.env_id or "")
        units[str(run.header.get("unit", "steps or frames" if unsure else "steps"))] = run.method
    if len(units) > 1:
        listed = ", ".join(f"{method} counts {unit}" for unit, method in units.items())
        notes.append(f"The logs' lengths may not be comparable: {listed}.")
    return "Steps or frames" if len(units) > 1 else min(units).capitalize()


def some(names: Sequence[str], most: int = 8) -> str:
    """List the first few names."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def methods_of(runs: Iterable[Run]) -> list[str]:
    """List each method once. Beyond ten, colours follow the order, so they are sorted, with 2 before 10."""
    names = list(dict.fromkeys(run.method for run in runs))
    if len(names) > 10:
        names.sort(key=lambda name: re.sub(r"(?<![.\d])\d+", lambda number: number[0].zfill(12), name))
    return names
