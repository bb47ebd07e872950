"""Reading a tree of runs, and telling from the logs and the paths which method and which task each one belongs to."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

import numpy as np

from envkit.logs.parsing import read_log
from envkit.logs.reader import env_stretches, find_runs, merge_logs

GROUPINGS = ("seeds", "path", "all", "none")

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Parts = tuple[str, ...]

# A bare number inside a name is not taken for a seed: batch-32 and batch-64 are different experiments.
_SEED = re.compile(
    r"^\d+$|(?:^|[-_., ]+)(?:seed|run|s)[-_= ]?\d+(?=$|[-_, ])|seed[-_= ]?\d+"
    r"|__\d+__\d{10}$",  # CleanRL's seed and start time.
    re.IGNORECASE,
)
_REPEAT = re.compile(
    r"(?:trial|rep|repeat|version)[-_= ]?\d+|(?:openai-)?20\d\d-?\d\d-?\d\d[-_.:T \d]*"
    r"|[\da-f]{8}(?:-?[\da-f]{4})*",  # A run's id.
    re.IGNORECASE,
)
_VARIANT = r"(?:NoFrameskip|Deterministic)?(?:[-_]v\d+)?"


@dataclass
class Run:
    """The episodes of one env in one folder of logs.

    Attributes:
        given: The one of the caller's paths that it was found under.
        steps: The sum of all its episodes' lengths.
        unlogged: About how many steps it may have taken beyond those: one longest episode for each log.
        torn: Whether a log ends in a torn row.
        method: Its curve's label, once `name_runs` has run.
        task: Its env's id or else its folder's name, or empty, once `name_runs` has run.
    """

    path: Path
    given: Path
    env_id: str | None
    steps: int
    unlogged: int
    torn: bool
    method: str = ""
    task: str = ""


def read_runs(
    paths: Paths, notes: list[str], progress: bool | None = None
) -> Iterator[tuple[Run, dict[str, np.ndarray]]]:
    """Yield one run at a time, with `r`, `t`, `steps` and `episodes` for each episode with a finite return.

    A run that is given twice counts once. What is left out is said in `notes`.
    """
    from tqdm import tqdm

    listed = [Path(os.path.expanduser(p)) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    if not listed:
        raise ValueError("paths is empty. Give at least one log or folder.")
    found: dict[Path, tuple[Path, Path, list[Path]]] = {}
    nested = []
    for given in listed:
        runs = find_runs(given)
        for path, files in runs.items():
            if runs.keys() & path.parents:
                nested.append(path)
            else:
                found.setdefault(path.resolve(), (path, given, files))
    if left_out := [str(path) for path in nested if path.resolve() not in found]:
        notes.append(f"Logs in a folder inside another run's folder are left out: {some(left_out)}.")

    any_episode = False
    hidden = None if progress is None else not progress
    for path, given, files in tqdm(found.values(), "Reading logs", unit="run", leave=False, disable=hidden):
        logs = [read_log(file) for file in files]
        merged, stretches = merge_logs(logs), env_stretches(logs)
        for env_id in dict.fromkeys(env_id for env_id, _ in stretches):
            own = np.repeat([name == env_id for name, _ in stretches], [rows for _, rows in stretches])[merged["order"]]
            r, lengths, t = (merged[name][own] for name in ("r", "l", "t"))
            finite = np.isfinite(r)
            if not finite.all():
                notes.append(f"{path}: {len(r) - finite.sum()} returns are NaN or infinite and are left out.")
            elif not len(r):
                notes.append(f"{path} has no finished episode and is left out.")
            any_episode |= bool(finite.any())
            unlogged = min(len(logs), sum(name == env_id for name, _ in stretches)) * int(lengths.max(initial=0))
            run = Run(path, given, env_id, int(lengths.sum()), unlogged, any(log.torn for log in logs))
            columns = {"r": r, "t": t, "steps": np.cumsum(lengths), "episodes": np.arange(1, len(r) + 1)}
            yield run, {name: column[finite] for name, column in columns.items()}
    if not any_episode:
        raise ValueError(f"There is no finished episode with a finite return in {', '.join(map(str, listed))}.")


def some(names: Sequence[str], most: int = 8) -> str:
    """List the first few names."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def in_order(methods: Iterable[str]) -> list[str]:
    """List each method once. Beyond ten, colours follow the order, so they are sorted, with 2 before 10."""
    names = list(dict.fromkeys(methods))
    if len(names) > 10:
        names.sort(key=lambda name: re.sub(r"(?<![.\d])\d+", lambda number: number[0].zfill(12), name))
    return names


def name_runs(runs: Sequence[Run], group: str = "seeds", is_task: Callable[[str], object] = lambda name: False) -> None:
    """Set each run's `task` and `method`. The method is what is left of its path without the task and the seed.

    `is_task` recognises the folder of a task in logs that name no env.
    """
    given = [Path(os.path.abspath(run.given)).parts for run in runs]
    root = _shared_start(given)
    below = [Path(os.path.abspath(run.path)).parts[len(root) :] for run in runs]
    _find_tasks(runs, root, below, is_task)
    nicknames = _nicknames(runs, below)
    above = (_without_seeds(_without_task(root, runs[0].task if len({run.task for run in runs}) == 1 else ""))[0]) or (
        "",
    )

    shared = _without_seeds(_shared_start(below))[0]

    keys, tails = [], []
    for run, parts, path in zip(runs, below, given, strict=True):
        marked = _without_task(parts, run.task, nicknames.get(run.task))
        unseeded, tail = _without_seeds(marked)
        own = _without_task(path[len(root) :], run.task, nicknames.get(run.task))
        keys.append({"seeds": unseeded, "path": own, "all": shared, "none": marked}[group])
        tails.append(tail)
    if group == "seeds" and len(set(tails)) == 1 and tails[0]:  # As `logs` in ppo/0/logs.
        keys = [key[: -tails[0]] if len({key[-tails[0] :] for key in keys}) == 1 else key for key in keys]
    methods = [(above[-1], *filter(None, key)) for key in keys]
    labels = _labels(list(dict.fromkeys(methods)))
    for run, method in zip(runs, methods, strict=True):
        run.method = labels[method]


def _find_tasks(runs: Sequence[Run], root: Parts, below: list[Parts], is_task: Callable[[str], object]) -> None:
    """A log that names no env takes the env or the task that its path names, or else the GAME of METHOD/GAME/SEED."""
    env_ids = sorted({run.env_id for run in runs if run.env_id})
    siblings = defaultdict(set)
    for run, parts in zip(runs, below, strict=True):
        if run.env_id:
            siblings[_without_seeds(parts)[0]].add(run.env_id)
    for run, parts in zip(runs, below, strict=True):
        if run.env_id:
            run.task = run.env_id
            continue
        folders = _without_seeds(parts)[0]
        candidates = [
            *(siblings[folders] if len(siblings[folders]) == 1 else ()),
            *(env_id for env_id in env_ids if None in _without_task(parts, env_id)),
            *filter(is_task, reversed(_without_seeds(root)[0][-1:] + folders)),
            *folders[1:][-1:],
        ]
        run.task = candidates[0] if candidates else ""


def _nicknames(runs: Sequence[Run], below: list[Parts]) -> dict[str, str]:
    """Find folders such as `cheetah` in METHOD/GAME/SEED: a name that all the runs of one task have, and no others."""
    folders = defaultdict(set)
    for run, parts in zip(runs, below, strict=True):
        if None not in _without_task(parts, run.task):
            unseeded = _without_seeds(parts)[0]
            is_short_name = unseeded and len(unseeded[-1]) > 3 and unseeded[-1].lower() in run.task.lower()
            folders[run.task].add(unseeded[-1] if len(unseeded) > 1 or is_short_name else "")
    names = [name for found in folders.values() for name in found]
    return {task: min(found) for task, found in folders.items() if len(found) == 1 == names.count(min(found))}


def _without_task(parts: Parts, task: str, nickname: str | None = None) -> tuple[str | None, ...]:
    """Take the task's name out of the last folder that has it. None marks the place."""
    for whole in (True, False):
        for index, part in reversed(list(enumerate(parts))):
            rest = "" if part in (task, nickname) else _task_pattern(task).sub("", part, count=1)
            if rest != part and not (whole and rest):
                return (*parts[:index], *filter(None, [rest.strip("-_., ")]), None, *parts[index + 1 :])
    return parts


@lru_cache(1024)
def _task_pattern(task: str) -> re.Pattern[str]:
    """Match `ALE/MsPacman-v5` as `ms_pacman`, `ALE_MsPacman-v5` or, with RL Zoo's run number, `MsPacman-v5_1`."""
    namespace, _, name = task.rpartition(":")[2].rpartition("/")
    letters = r"[\W_]*".join(re.findall(r"[^\W_]", re.sub(rf"{_VARIANT}$", "", name))) or "(?!)"
    start = rf"(?:^|[-_., ]+)(?:(?:env|game|task)[\w.]*=)?(?:(?:{re.escape(namespace)}|ALE)[-_.]?)?"
    return re.compile(rf"{start}{letters}{_VARIANT}(?:_\d+$)?(?![^\W_])", re.IGNORECASE)


def _without_seeds(parts: Sequence[str | None]) -> tuple[Parts, int]:
    """Return the folders' names without seeds, and how many of them follow the last seed."""
    # In METHOD/GAME/SEED the seed is below the task, and a method may be called s4 or 100.
    after = parts.index(None) + 1 if None in parts else 0
    above = {part.lower() for part in parts[:after] if part}

    def is_repeat(name: str) -> bool:  # Stable-Baselines3 numbers its runs after the algorithm: ppo/Pong/PPO_1.
        stem, _, number = name.lower().rpartition("_")
        return bool(_REPEAT.fullmatch(name)) or (stem in above and number.isdigit())

    start = after if any(_SEED.search(part) or is_repeat(part) for part in filter(None, parts[after:])) else 0
    names: list[str] = []
    last_seed = None
    for index, part in enumerate(parts):
        name = part or ""
        if index >= start and (_SEED.search(name) or (index >= after > 0 and is_repeat(name))):
            name = _SEED.sub("", name).strip("-_., ") if _SEED.search(name) else ""
            last_seed = len(names) + bool(name)
        if name:
            names.append(name)
    return tuple(names), 0 if last_seed is None else len(names) - last_seed


def _shared_start(paths: list[Parts]) -> Parts:
    return tuple(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _labels(keys: list[Parts]) -> dict[Parts, str]:
    """Name each path by the parts that the others do not share."""
    start = min(len(_shared_start(keys)), min(map(len, keys)) - 1)
    names = [key[start:] for key in keys]
    while all(len(name) > 1 and name[-1] == names[0][-1] for name in names):
        names = [name[:-1] for name in names]
    return {key: "/".join(name) for key, name in zip(keys, names, strict=True)}
