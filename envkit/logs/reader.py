"""Finding Monitor logs, and loading them into one table."""

from __future__ import annotations

import errno
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envkit.extras import require
from envkit.logs import starts
from envkit.logs.format import COLUMNS, SUFFIX
from envkit.logs.parsing import Log, read_log

if TYPE_CHECKING:
    import pandas


def load_results(path: str | os.PathLike[str], recursive: bool = False) -> pandas.DataFrame:
    """Load the Monitor logs of envkit, Stable-Baselines3 or OpenAI Baselines as a table of episodes.

    A torn last row is left out, so logs can be read while they are written.

    Args:
        path: One log, or a folder with files named `*monitor.csv` or `*monitor.json`.
        recursive: Read the folders below it too. Each folder of logs is a run, with its own `t` and `steps`.

    Returns:
        Each run's episodes in time order, with these columns:

        - `r`, `l`: the return and the length, as written, to the last bit.
        - `t`: seconds since the run's earliest `t_start`. A file with no header line starts at 0.
        - Extra columns, missing where a file lacks them. One with a name from this list gets the prefix `info_`.
        - `source`: the file's name.
        - `steps`: the sum of `l` so far. It leaves out the episodes that were still going on.
        - `start`, if a run was begun in a folder that had one: 0 for the first, 1 for the second, and so on.
        - `run`, if `recursive`: the folder, relative to `path`.
        - `env_id`, if `recursive` or if the logs are of different envs.

        `attrs` holds the earliest `t_start`, and the `env_id` if there is only one.

    Raises:
        FileNotFoundError: There is no log at `path`.
        ValueError: A file cannot be read beyond doubt. The message names the file, the line and the cause.
    """
    pd, root = require("pandas", "logs"), Path(os.path.expanduser(path))
    runs = find_runs(root, recursive)
    if not recursive and root not in runs:
        raise FileNotFoundError(
            f"{root} holds no Monitor logs itself. Pass recursive=True, or load one run at a time, such as "
            f"{next(iter(runs))}."
        )
    read = [read_run(files, lambda note: warnings.warn(note, stacklevel=5)) for files in runs.values()]
    logs, ids = [log for run, _ in read for log in run], [env_id for _, ids in read for env_id in ids]
    table = merge_logs(*(run for run, _ in read))
    order, sources, start = table.pop("order"), table.pop("log"), table.pop("start")

    def labels(names: list[Any]) -> pandas.Categorical:
        codes, distinct = pd.factorize(np.array(names, object))
        return pd.Categorical.from_codes(codes.astype(np.int32)[sources], distinct)

    added = {"source": labels([log.path.name for log in logs]), "steps": table.pop("steps")}
    if start.any():
        added["start"] = start
    if recursive:
        added["run"] = labels(
            [run.relative_to(root).as_posix() for run, (own, _) in zip(runs, read, strict=True) for _ in own]
        )
    env_ids = set(filter(None, ids))
    if recursive or len(env_ids) > 1:
        added["env_id"] = labels(ids)
    extras = dict.fromkeys(name for log in logs for name in log.columns if name not in COLUMNS)
    for name in extras:
        label = name
        while label in added or (label != name and label in extras):
            label = f"info_{label}"
        parts = [log.columns.get(name, np.full(count, np.nan)) for log in logs if (count := len(log.columns["r"]))]
        kinds = {part.dtype.kind for part in parts}
        dtype = None if len(kinds) == 1 or kinds == {"i", "f"} else object  # NumPy would turn True into 1.0.
        column = np.concatenate(parts, dtype=dtype)[order] if parts else np.empty(0, object)
        if not (name == "env_id" and name in added and (pd.isna(column) | (column == np.asarray(added[name]))).all()):
            table[label] = column

    results = pd.DataFrame(table | added, copy=False)
    results.attrs["t_start"] = _first_start(logs)
    results.attrs["env_id"] = env_ids.pop() if len(env_ids) == 1 else None
    return results


def read_run(files: list[Path], note: Callable[[str], object]) -> tuple[list[Log], list[str | None]]:
    """Return one folder's logs, and each one's env id. A log that names none takes the run's only one."""
    logs = [log for file in files for log in read_log(file)]
    ranks = [log for log in logs if log.path.name[0].isdigit()]
    for file in [file for file in files if ranks and not file.name[0].isdigit()]:  # A vector monitor's, perhaps.
        pair = [log for log in logs if log.path == file], ranks
        ours, theirs = (np.sort([np.concatenate([log.columns[n] for log in each]) for n in "rl"]) for each in pair)
        if ours.size and ours.shape == theirs.shape and np.allclose(ours, theirs, 1e-4):
            note(f"{file} repeats the episodes of the logs beside it, and is left out.")
            logs = [log for log in logs if log.path != file]
    ids = [str(log.header.get("env_id") or None) for log in logs]
    named = set(ids) - {"None"}  # Stable-Baselines3 writes that for an env without an id.
    return logs, [env_id if env_id in named else min(named) if len(named) == 1 else None for env_id in ids]


def merge_logs(*runs: list[Log]) -> dict[str, np.ndarray]:
    """Put each run's `r`, `l`, `t`, `steps` and `start` in time order.

    `log` is each row's log and `order` its row, both counted over all the runs, end to end.
    """
    parts, rows_before, logs_before = list[dict[str, Any]](), 0, 0
    for logs in runs:
        t_start = _first_start(logs) or 0
        begins = {log.path: log.header.get("t_start", t_start) for log in logs[::-1]}
        # Adding only the difference between starts keeps t's digits, which a sum with a Unix time would round away.
        t = np.concatenate([log.columns["t"] + (log.header.get("t_start", t_start) - t_start) for log in logs])
        order = np.argsort(t, kind="stable")
        part = {name: np.concatenate([log.columns[name] for log in logs])[order] for name in "rl"} | {"t": t[order]}
        source = np.repeat(np.arange(len(logs), dtype=np.int32), [len(log.columns["t"]) for log in logs])[order]
        later = np.array(starts.of_run(begins)) - t_start
        start = np.searchsorted(later, part["t"], "right") if len(later) else np.zeros(len(t), int)
        places = {"order": order + rows_before, "log": source + logs_before}
        parts.append({**part, "steps": part["l"].cumsum(), "start": start, **places})
        rows_before, logs_before = rows_before + len(t), logs_before + len(logs)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]


def _first_start(logs: list[Log]) -> float | None:
    return min((log.header["t_start"] for log in logs if "t_start" in log.header), default=None)


def find_runs(path: Path, nested: bool = True) -> dict[Path, list[Path]]:
    """Map each folder of logs at or below `path` to its logs, `nested` ones too. A file is a run by itself."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
    if not path.is_dir():
        return {path: [path]}
    runs, seen = {}, [path.resolve()]

    def is_new(folder: Path) -> bool:  # A link such as `latest` must not count a run twice.
        if folder.is_symlink():
            if any(folder.resolve().is_relative_to(tree) or tree.is_relative_to(folder.resolve()) for tree in seen):
                return False
            seen.append(folder.resolve())
        return not folder.name.startswith(".")

    for folder, subfolders, names in os.walk(path, followlinks=True):
        # macOS and Excel leave companions whose names end the same way.
        logs = [n for n in names if n.lower().endswith((SUFFIX, "monitor.json")) and not n.startswith(("._", "~$"))]
        subfolders[:] = [name for name in sorted(subfolders) if (nested or not logs) and is_new(Path(folder, name))]
        if logs:  # Rank 2 comes before rank 10.
            runs[Path(folder)] = [Path(folder, name) for name in sorted(logs, key=lambda name: (len(name), name))]
    if not runs:
        os.listdir(path)  # os.walk hides that a folder is unreadable.
        raise FileNotFoundError(f"{path} holds no Monitor logs (files named *{SUFFIX}).")
    return runs
