"""Loading Monitor logs into one table."""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from envkit.extras import require
from envkit.logs.format import COLUMNS, SUFFIX
from envkit.logs.parsing import read_log

if TYPE_CHECKING:
    import pandas

_ADDED_COLUMNS = ("source", "steps")


def load_results(path: str | os.PathLike[str]) -> pandas.DataFrame:
    """Load one Monitor log, or all that lie directly in a folder, as a table of episodes in time order.

    The columns are `r`, `l`, `t` (seconds since the earliest file's start), any extra ones, `source` (the file's
    name) and `steps` (the sum of `l` so far). An extra column with one of those two names gets the prefix `info_`.
    `attrs` holds `t_start` and `env_id`. A torn last row is left out, so logs can be read while they are written.

    Raises:
        FileNotFoundError: There is no log at `path`.
        ValueError: A file cannot be read beyond doubt. The message names the file, the line and the cause.
    """
    pd = require("pandas", "logs")
    files = _files_at(Path(os.path.expanduser(path)))
    logs = [read_log(file) for file in files]
    counts = [len(log.columns["r"]) for log in logs]
    t_start = min((log.header["t_start"] for log in logs if log.header), default=None)
    # Adding only the difference between starts keeps t's digits, which a sum with a Unix time would round away.
    t = np.concatenate([log.columns["t"] + (log.header["t_start"] - t_start if log.header else 0) for log in logs])
    order = np.argsort(t, kind="stable")

    table: dict[str, Any] = {name: np.concatenate([log.columns[name] for log in logs])[order] for name in ("r", "l")}
    table["t"] = t[order]
    extras = dict.fromkeys(name for log in logs for name in log.columns if name not in COLUMNS)
    for name in extras:
        parts = [
            pd.Series(log.columns.get(name, np.nan), range(count)).to_numpy()
            for log, count in zip(logs, counts, strict=True)
            if count
        ]
        kinds = {part.dtype.kind for part in parts}
        dtype = None if len(kinds) == 1 or kinds == {"i", "f"} else object  # NumPy would turn True into 1.0.
        label = name
        while label in _ADDED_COLUMNS or (label != name and label in extras):
            label = f"info_{label}"
        table[label] = np.concatenate(parts, dtype=dtype)[order] if parts else np.empty(0, object)
    sources = np.repeat(np.arange(len(files), dtype=np.int32), counts)[order]
    table["source"] = pd.Categorical.from_codes(sources, [file.name for file in files])
    table["steps"] = np.cumsum(table["l"])

    results = pd.DataFrame(table, copy=False)
    results.attrs["t_start"] = t_start
    results.attrs["env_id"] = next((log.header["env_id"] for log in logs if log.header.get("env_id")), None)
    return results


def find_runs(path: Path) -> list[Path]:
    """Return `path` if it is a file or holds logs itself; else the topmost folders under it that hold logs."""
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file or folder", str(path))
    if not path.is_dir():
        return [path]
    runs = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if any(map(_is_log, names)):
            runs.append(Path(folder))
            subfolders.clear()
    if not runs:
        os.listdir(path)  # os.walk hides that a folder is unreadable.
        raise FileNotFoundError(f"{path} holds no Monitor logs (files named *{SUFFIX}).")
    return runs


def _files_at(path: Path) -> list[Path]:
    runs = find_runs(path)
    if runs != [path]:
        raise FileNotFoundError(f"{path} holds no Monitor logs itself. Load one run at a time, such as {runs[0]}.")
    if not path.is_dir():
        return [path]
    files = [file for file in path.iterdir() if _is_log(file.name) and not file.is_dir()]
    return sorted(files, key=lambda file: (len(file.name), file.name))  # Rank 2 before rank 10.


def _is_log(name: str) -> bool:
    # macOS and Excel leave companions whose names end the same way.
    return name.lower().endswith((SUFFIX, "monitor.json")) and not name.startswith(("._", "~$"))
