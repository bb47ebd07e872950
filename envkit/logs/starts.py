"""When runs began in logs that already had rows. A line in the log would stop other libraries from reading it."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from envkit.system.files import atomic_write

Log = str | os.PathLike[str]


def read(log: Log) -> tuple[float, ...]:
    """Return the Unix times in `0.monitor.starts`, one a line, or none if there is no such file."""
    path = _beside(log)
    try:
        return tuple(map(float, path.read_bytes().split()))
    except FileNotFoundError:
        return ()
    except ValueError:
        raise ValueError(f"{path} must hold one Unix time a line. Repair it, or delete it.") from None


def write(log: Log, times: Sequence[float]) -> None:
    """Replace the times."""
    if not times:
        return _beside(log).unlink(missing_ok=True)
    with atomic_write(_beside(log)) as file:
        file.write("".join(f"{time!r}\n" for time in times).encode())


def of_run(logs: Mapping[Path, float]) -> list[float]:
    """Return when each start of a folder began, but the first, given each of its logs' `t_start`.

    The logs of one start are opened at slightly different times, and two starts need not have the same logs. So a
    start lasts until one of its logs is opened again.
    """
    again = [(time, log) for log, t_start in logs.items() for time in read(log) if time > t_start]
    found, opened = [], set[Path]()
    for time, log in sorted([*zip(logs.values(), logs, strict=True), *again]):
        if log in opened:
            found.append(time)
            opened.clear()
        opened.add(log)
    return found


def _beside(log: Log) -> Path:
    return Path(f"{os.fspath(log).removesuffix('.csv')}.starts")
