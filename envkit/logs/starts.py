"""`0.monitor.starts`: when runs began in a log that had rows. A line in the log would stop other libraries' readers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from envkit.system.files import atomic_write


def read(log: str | Path) -> tuple[float, ...]:
    """Return the Unix times, of which the file has one a line."""
    path = _beside(log)
    try:
        return tuple(map(float, path.read_bytes().split())) if path.exists() else ()
    except ValueError:
        raise ValueError(f"{path} must hold one Unix time a line. Repair it, or delete it.") from None


def write(log: str, times: Sequence[float]) -> tuple[float, ...]:
    with atomic_write(_beside(log)) as file:
        file.write("".join(f"{time!r}\n" for time in times).encode())
    if not times:
        _beside(log).unlink()
    return tuple(times)


def of_run(logs: Mapping[Path, float]) -> list[float]:
    """Return when each start of a folder began, but the first, given each of its logs' `t_start`.

    Two starts need not have the same logs, so a start lasts until one of its logs is opened again.
    """
    again = [(time, log) for log, t_start in logs.items() for time in read(log) if time > t_start]
    found, opened = [], set[Path]()
    for time, log in sorted([*zip(logs.values(), logs, strict=True), *again]):
        if log in opened:
            found.append(time)
            opened.clear()
        opened.add(log)
    return found


def _beside(log: str | Path) -> Path:
    return Path(f"{str(log).removesuffix('.csv')}.starts")
