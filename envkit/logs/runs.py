"""Reading the runs of a plot or a report, one at a time."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from envkit.extras import require
from envkit.logs.format import VERSION_KEY
from envkit.logs.reader import REPEATS, read_folder

Folders = Mapping[Path, tuple[Path, list[Path]]]  # Which of the caller's paths each was found under, and its logs.


@dataclass
class Run:
    """The episodes of one env in one folder of logs. `name_runs` sets its method and task, and a report its score."""

    path: Path
    given: Path
    header: dict[str, Any]  # That of its newest log.
    x: np.ndarray
    returns: np.ndarray
    starts: np.ndarray  # The x at which each later start in its folder began.
    steps: int
    unlogged: int  # About how many steps it may have taken beyond those: one longest episode for each log.
    torn: bool
    curve: np.ndarray = field(init=False)
    method: str = ""
    task: str = ""
    score: float = 0.0  # The mean return of its last `episodes`.
    episodes: int = 0
    unfinished: str = ""  # Why it looks so.

    @property
    def env_id(self) -> str | None:
        return self.header["env_id"]

    def smooth(self, window: int, points: int) -> None:
        """Set `curve` to the mean of the last `window` episodes of the same start. Keep `points`, evenly spread."""
        parts = map(require("pandas", "logs").Series, np.split(self.returns, self.x.searchsorted(self.starts)))
        curve = np.concatenate([part.rolling(min(window, len(part)), min_periods=0).mean() for part in parts])
        kept = np.linspace(0, len(curve) - 1, min(len(curve), points)).round().astype(int)
        self.x, self.returns, self.curve = self.x[kept], self.returns[kept], curve[kept]


def read_runs(folders: Folders, notes: list[str], x: str, progress: bool | None, last_start: bool) -> Iterator[Run]:
    """Yield each run, less the episodes whose return is not finite. What is left out is said in `notes`."""
    any_episode, repeats, rerun, hidden = False, [], [], None if progress is None else not progress
    for path, (given, files) in tqdm(folders.items(), "Reading logs", unit="run", leave=False, disable=hidden):
        logs, columns, source, start, left_out = read_folder(files, training=True)
        ids = [log.header["env_id"] for log in logs]
        repeats += left_out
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
            positions = (t if x == "time" else lengths.cumsum() if x == "steps" else np.arange(len(r)) + 1)[finite]
            starts = positions[np.flatnonzero(np.diff(start[own][finite])) + 1]
            yield Run(path, given, header, positions, r[finite], starts, int(lengths.sum()), unlogged, torn)
    if repeats:
        notes.append(f"{REPEATS}: {some(repeats)}.")
    if rerun:
        notes.append(f"Where a folder was started more than once, the last start alone is scored: {some(rerun)}.")
    if not any_episode:
        raise ValueError(f"There is no finished episode with a finite return in {some([*folders])}.")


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


def some(names: Sequence[object], most: int = 8) -> str:
    return ", ".join(map(str, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def methods_of(runs: Iterable[Run]) -> list[str]:
    """List each method once. Beyond ten, colours follow the order, so they are sorted, with 2 before 10."""
    names = list(dict.fromkeys(run.method for run in runs))
    if len(names) > 10:
        names.sort(key=lambda name: re.sub(r"(?<![.\d])\d+", lambda number: number[0].zfill(12), name))
    return names
