"""Finding Monitor logs, and loading them into one table."""

from __future__ import annotations

import errno
import os
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envkit.extras import require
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
    by_run = [[read_log(file) for file in files] for files in runs.values()]
    logs, table = [log for run in by_run for log in run], merge_logs(*by_run)
    counts, order = [len(log.columns["r"]) for log in logs], table.pop("order")

    def labels(names: list[Any], repeats: list[int]) -> pandas.Categorical:
        codes, distinct = pd.factorize(np.array(names, object))
        return pd.Categorical.from_codes(np.repeat(codes.astype(np.int32), repeats)[order], distinct)

    added = {"source": labels([f.name for files in runs.values() for f in files], counts), "steps": table.pop("steps")}
    if recursive:
        added["run"] = labels([run.relative_to(root).as_posix() for run, files in runs.items() for _ in files], counts)
    stretches = [stretch for run in by_run for stretch in env_stretches(run)]
    env_ids = {env_id for env_id, _ in stretches if env_id}
    if recursive or len(env_ids) > 1:
        added["env_id"] = labels(*map(list, zip(*stretches, strict=True)))
    extras = dict.fromkeys(name for log in logs for name in log.columns if name not in COLUMNS)
    for name in extras:
        label = name
        while label in added or (label != name and label in extras):
            label = f"info_{label}"
        pairs = zip(logs, counts, strict=True)
        parts = [pd.Series(log.columns.get(name, np.nan), range(count)).to_numpy() for log, count in pairs if count]
        kinds = {part.dtype.kind for part in parts}
        dtype = None if len(kinds) == 1 or kinds == {"i", "f"} else object  # NumPy would turn True into 1.0.
        column = np.concatenate(parts, dtype=dtype)[order] if parts else np.empty(0, object)
        if not (name == "env_id" and name in added and (pd.isna(column) | (column == np.asarray(added[name]))).all()):
            table[label] = column

    results = pd.DataFrame(table | added, copy=False)
    results.attrs["t_start"] = min((log.header["t_start"] for log in logs if log.header), default=None)
    results.attrs["env_id"] = env_ids.pop() if len(env_ids) == 1 else None
    return results


def merge_logs(*runs: list[Log]) -> dict[str, np.ndarray]:
    """Put each run's `r`, `l`, `t` and `steps` in time order. `order` indexes all the logs' rows, end to end."""
    parts, done = [], 0
    for logs in runs:
        t_start = min((log.header["t_start"] for log in logs if log.header), default=0)
        # Adding only the difference between starts keeps t's digits, which a sum with a Unix time would round away.
        t = np.concatenate([log.columns["t"] + (log.header.get("t_start", t_start) - t_start) for log in logs])
        order = np.argsort(t, kind="stable")
        r, lengths = (np.concatenate([log.columns[name] for log in logs])[order] for name in ("r", "l"))
        parts.append({"r": r, "l": lengths, "t": t[order], "steps": np.cumsum(lengths), "order": order + done})
        done += len(t)
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]


def env_stretches(logs: list[Log]) -> list[tuple[str | None, int]]:
    """Return one run's env ids, each with its number of rows. A log that names none takes the run's only one."""
    stretches: list[tuple[Any, int]] = []
    for log in logs:
        column = log.columns.get("env_id", ())
        if not log.header.get("env_id") and set(map(type, column)) == {str}:  # One VecMonitor over several tasks.
            stretches += [(env_id, len(list(rows))) for env_id, rows in groupby(column)]
        else:
            stretches += log.env_ids or [(log.header.get("env_id"), len(log.columns["r"]))]
    # Stable-Baselines3 writes "None" for an env without an id.
    named = {str(env_id) for env_id, _ in stretches if env_id} - {"None"}
    only = min(named) if len(named) == 1 else None
    return [(str(env_id) if str(env_id) in named else only, rows) for env_id, rows in stretches]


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
