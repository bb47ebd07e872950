"""Finding Monitor logs, and loading them into one table."""

import os
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from envkit.extras import require
from envkit.logs import starts
from envkit.logs.format import COLUMNS, SUFFIX, VERSION_KEY
from envkit.logs.parsing import Log, read_log

if TYPE_CHECKING:
    import pandas

Columns = dict[str, np.ndarray]

EVALUATION = re.compile(r"(?<![a-z])(eval[a-z]*|test|val|valid|validation)([-_](logs?|env))?(?![a-z])", re.IGNORECASE)
REPEATS = "Logs without a rank that may repeat the episodes of the envs' own beside them are left out"


class Folder(NamedTuple):
    """A run's logs, and their episodes in time order."""

    logs: list[Log]
    columns: Columns
    log: np.ndarray  # Each episode's index into `logs`.
    start: np.ndarray
    left_out: list[Path]


def load_results(path: str | os.PathLike[str], recursive: bool = False) -> "pandas.DataFrame":
    """Load the Monitor logs of envkit, Stable-Baselines3 or OpenAI Baselines, less any torn last row.

    Args:
        path: One log, or a folder with files named `*monitor.csv` or `*monitor.json`.
        recursive: Read the folders below it too. Each folder of logs is a run, with its own `t` and `steps`.

    Returns:
        Each run's episodes in time order. `attrs` has the earliest `t_start`, and the `env_id` if there is only one.

        - `r`, `l`, `t`: the return and the length, to the last bit, and the seconds since the run's earliest `t_start`.
        - Extra columns, missing where a file lacks them. One with a name from this list gets the prefix `info_`.
        - `source`, `steps`: the file's name, and the sum of `l` so far.
        - `start`, if a run was begun in a folder that had one: 0 for the first, 1 for the second, and so on.
        - `run` and `env_id`, if `recursive`. The second is also there if the logs are of different envs.

    Raises:
        FileNotFoundError: There is no log at `path`.
        ValueError: A file cannot be read beyond doubt. The message names the file, the line and the cause.
    """
    pd, root = require("pandas", "logs"), Path(os.path.expanduser(path))
    found = find_runs(root, recursive)
    if not recursive and root not in found:
        advice = f"Pass recursive=True, or load one run at a time, such as {next(iter(found))}"
        raise FileNotFoundError(f"{root} holds no Monitor logs itself. {advice}.")
    runs = [read_folder(files) for files in found.values()]
    for file in (file for run in runs for file in run.left_out):
        warnings.warn(f"{REPEATS}: {file}. To load it, give its own path.", stacklevel=2)
    logs = [log for run in runs for log in run.logs]
    ids = [log.header["env_id"] for log in logs]
    firsts = np.cumsum([0, *(len(run.logs) for run in runs)]).tolist()
    sources = np.concatenate([run.log + first for run, first in zip(runs, firsts, strict=False)])

    def labels(of_logs: list[Any]) -> Any:
        return pd.Categorical(of_logs, [*dict.fromkeys(filter(None, of_logs))])[sources]

    table, env_ids = _stack([run.columns for run in runs]), set(filter(None, ids))
    steps = np.concatenate([run.columns["l"].cumsum() for run in runs])
    added = {"source": labels([log.path.name for log in logs]), "steps": steps}
    if any(run.start.any() for run in runs):
        added["start"] = np.concatenate([run.start for run in runs])
    if recursive:
        folders = (folder.relative_to(root).as_posix() for folder in found)
        added["run"] = labels([folder for folder, run in zip(folders, runs, strict=True) for _ in run.logs])
    if recursive or len(env_ids) > 1:
        added["env_id"] = labels(ids)
    for name in filter(table.__contains__, added):
        label = name
        while label in table:
            label = f"info_{label}"
        if not ((column := table.pop(name)) == np.asarray(added[name]))[pd.notna(column)].all() or name != "env_id":
            table[label] = column
    results = pd.DataFrame(table | added, copy=False)
    results.attrs.update(t_start=_first_start(logs), env_id=env_ids.pop() if len(env_ids) == 1 else None)
    return results


def read_folder(files: list[Path], training: bool = False) -> Folder:
    """Merge one folder's logs. A log that names no env takes the run's only one.

    For `training` alone, any `monitor.csv` beside numbered logs is left out, since it may be an evaluation env's.
    """
    logs = [log for file in files for log in read_log(file)]
    left_out = _vector_logs(logs, training)
    logs = [log for log in logs if log.path not in left_out]
    ids = [str(log.header.get("env_id") or None) for log in logs]
    named = set(ids) - {"None"}  # Stable-Baselines3 writes that for an env without an id.
    for log, env_id in zip(logs, ids, strict=True):
        log.header["env_id"] = env_id if env_id in named else min(named) if len(named) == 1 else None

    t_start = _first_start(logs) or 0
    begins = [log.header.get("t_start", t_start) for log in logs]
    # Adding only the difference between starts keeps t's digits, which a sum with a Unix time would round away.
    times = [log.columns["t"] + (begin - t_start) for log, begin in zip(logs, begins, strict=True)]
    later = starts.of_run({log.path: begin for log, begin in zip(logs[::-1], begins[::-1], strict=True)})
    # Stable-Baselines3 overwrites its logs, so a second run with fewer envs leaves some of the first run's.
    overwrites = logs[0].path.name == f"0.{SUFFIX}" and VERSION_KEY not in logs[0].header
    if overwrites and any(len(t) and t.max() < begins[0] - t_start for t in times[1:]):
        later = [begins[0], *later]
    table = _stack([{**log.columns, "t": t} for log, t in zip(logs, times, strict=True)])
    order = np.argsort(table["t"], kind="stable")
    table = {name: column[order] for name, column in table.items()}
    source = np.repeat(np.arange(len(logs), dtype=np.int32), [*map(len, times)])[order]
    return Folder(logs, table, source, np.searchsorted(np.array(later) - t_start, table["t"], "right"), left_out)


def _vector_logs(logs: list[Log], training: bool) -> list[Path]:
    """Find a vector monitor's logs beside the envs' own. Its returns may be shaped, and its episodes may be lives."""
    ranked = [log for log in logs if re.match(r"\d+[-.]", log.path.name) and len(log.columns["l"])]
    others = {log.path for log in logs if not (log.path.name[0].isdigit() or EVALUATION.search(log.path.name))}

    def times(log: Log) -> np.ndarray:
        return log.columns["t"] + log.header.get("t_start", 0)

    def repeats(file: Path) -> bool:
        own = [log for log in logs if log.path == file]
        ours, theirs = (np.sort([np.concatenate([log.columns[n] for log in of]) for n in "rl"]) for of in (own, ranked))
        # A vector monitor writes between any two endings of an env. A single env has endings of its own.
        written, opened = np.sort(np.concatenate([*map(times, own)])), _first_start(own) or 0
        between = np.concatenate([np.diff(written.searchsorted(t[t > opened])) for t in map(times, ranked)])
        if np.array_equal(ours[1], theirs[1]):
            return bool(between.any()) or np.allclose(ours[0], theirs[0], 1e-4)
        return file.name == SUFFIX and bool(between.size and between.all())

    return [file for file in sorted(others) if ranked and ((training and file.name == SUFFIX) or repeats(file))]


def _stack(tables: list[Columns]) -> Columns:
    """Put tables end to end. A column is NaN where a table lacks it."""
    stacked, filled = {}, [table for table in tables if len(table["r"])] or tables
    for name in dict.fromkeys([*COLUMNS, *(name for table in tables for name in table)]):
        parts = [table[name] if name in table else np.full(len(table["r"]), np.nan) for table in filled]
        kinds = {part.dtype.kind for part in parts}
        dtype = None if len(kinds) == 1 or kinds == {"i", "f"} else object  # NumPy would turn True into 1.0.
        stacked[name] = np.concatenate(parts, dtype=dtype) if parts[1:] else parts[0]
    return stacked


def _first_start(logs: list[Log]) -> float | None:
    return min((log.header["t_start"] for log in logs if "t_start" in log.header), default=None)


def find_runs(path: Path, nested: bool = True) -> dict[Path, list[Path]]:
    """Map each folder of logs at or below `path` to its logs, `nested` ones too. A file is a run by itself."""
    if path.exists() and not path.is_dir():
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
        os.listdir(path)  # os.walk hides that a folder is missing or unreadable.
        raise FileNotFoundError(f"{path} holds no Monitor logs (files named *{SUFFIX}).")
    return runs
