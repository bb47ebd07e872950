"""Appending episodes to a Monitor log."""

from __future__ import annotations

import itertools
import json
import math
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from envkit.errors import LogError
from envkit.logs.format import (
    COLUMNS,
    SUFFIX,
    VERSION,
    VERSION_KEY,
    check_version,
    encode_cell,
    hides_rows,
    whole_length,
)

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class _Seen(NamedTuple):
    size: int
    t_start: float
    heading: bytes
    env_id: object


# How this process last left each log. Its writers share a file; any other change means that another run is alive.
_SEEN: dict[str, _Seen] = {}


class LogWriter:
    """Appends one CSV row per episode, under the header that the file already has.

    The file is open only while a row is written, under a lock, so a writer holds no descriptor and a killed run
    loses nothing. If the file has other columns, another layout or another env's id, or another process is writing to
    it, the rows go to the next usable name (`0-2.monitor.csv` after `0.monitor.csv`) with a warning.
    `path` says which.

    Args:
        path: A file, or a folder that exists and gets `monitor.csv`. A new name with no extension gets
            `.monitor.csv`. Folders are created. None writes nothing.
        env_id: Stored in a new file's header.
        info_keywords: Keys of the episode's last info that become extra columns.

    Raises:
        LogError: Here or in `write`, if the file cannot be written. No part of the row stays in it.
    """

    def __init__(
        self, path: str | os.PathLike[str] | None, env_id: str | None = None, info_keywords: Iterable[str] = ()
    ) -> None:
        self.info_keywords = _checked_keywords(info_keywords)
        self.path = self._asked_path = None if path is None else _file_name(path)
        self._env_id = env_id
        self._heading = _line([*COLUMNS, *self.info_keywords])
        self._t_start = time.time()
        self._missing: set[str] = set()
        if self.path is not None:
            _SEEN.pop(self.path, None)  # Whatever happened to the file until now is an earlier run's work.
            self._append(None)

    def write(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> dict[str, Any]:  # noqa: E741
        """Append an episode and return its row. A keyword that `info` lacks is None, with a warning."""
        row = {"r": float(r), "l": int(l), "t": self._elapsed()}
        if self.path is None and not self.info_keywords:
            return row
        missing = set()
        for key in self.info_keywords:
            row[key] = None if info is None else info.get(key)  # type: ignore[assignment]
            if info is None or key not in info:
                missing.add(key)
        if self.path is not None:
            self._append(row)
        if not missing <= self._missing:
            self._missing |= missing
            warnings.warn(
                f"info_keywords has {sorted(missing)}, but the episode's last info has only {list(info or ())}. "
                "Those cells stay empty.",
                stacklevel=2,
            )
        return row

    def close(self) -> None:
        """Do nothing: every row has already reached the operating system, and no file is open between rows."""

    def _elapsed(self) -> float:
        return round((time.time() - self._t_start) * 1e6) / 1e6  # As `round(..., 6)`, which is several times slower.

    def _append(self, row: dict[str, Any] | None) -> None:
        assert self.path is not None and self._asked_path is not None
        first, reason = self.path, self._append_to(self.path, row)
        if reason is not None:
            self.path = next(name for name in _siblings(self._asked_path) if self._append_to(name, row) is None)
            warnings.warn(f"{first} {reason}, so this env logs to {self.path}.", stacklevel=4)

    def _append_to(self, path: str, row: dict[str, Any] | None) -> str | None:
        """Make `path` ready and append `row`, or return why this file must be left alone."""
        with _locked(path) as file:
            size = file.seek(0, os.SEEK_END)
            seen = _SEEN.get(path)
            if seen is not None and size > seen.size:
                return "is being written by another process"
            if seen is None or size < seen.size or seen.heading != self._heading:
                seen = self._prepare(file, size)
                if seen is None:
                    return f"is not a plain Monitor log with the columns {self._heading.decode().strip()}"
            if None not in (seen.env_id, self._env_id) and seen.env_id != self._env_id:
                return f"is a log of {seen.env_id}, not of {self._env_id}"
            self._t_start = seen.t_start
            if row is not None:
                row["t"] = self._elapsed()
                seen = seen._replace(size=_write_whole(file, seen.size, _line(row.values())))
            _SEEN[path] = seen
        return None

    def _prepare(self, file: FileIO, size: int) -> _Seen | None:
        """Leave the file with a header and ending in a whole row, or return None if its layout is not ours."""
        file.seek(0)
        data = file.readall() if size else b""  # A device has no size and no end.
        comment, newline, rest = data.partition(b"\n")
        heading, newline_too, rows = rest.partition(b"\n")
        if not newline_too and b"#{".startswith(comment[:2]) and b"\r" not in comment.rstrip(b"\r"):
            if not self._heading.startswith(heading.rstrip(b"\r")):
                return None
            if size:  # The last run died while it wrote the header.
                file.truncate(0)
            header = {"t_start": self._t_start, "env_id": self._env_id, VERSION_KEY: VERSION}
            # Escaped, so that a spreadsheet cannot split a formula off the id.
            text = json.dumps(header).replace("=", "\\u003d").replace("@", "\\u0040")
            size = _write_whole(file, 0, f"#{text}\n".encode() + self._heading)
            return _Seen(size, self._t_start, self._heading, self._env_id)
        t_start, env_id = _header(comment, file.name)
        if t_start is None or not newline or heading.rstrip(b"\r") != self._heading.rstrip(b"\n"):
            return None
        whole = whole_length(rows, [*COLUMNS, *self.info_keywords])
        if whole < len(rows):
            if hides_rows(rows[whole:]):
                return None
            size = file.truncate(size - len(rows) + whole)
        if whole and rows[whole - 1 : whole] != b"\n":
            size = _write_whole(file, size, b"\n")
        return _Seen(size, t_start, self._heading, env_id)


def _checked_keywords(info_keywords: Iterable[str]) -> tuple[str, ...]:
    if isinstance(info_keywords, str):
        raise TypeError(f"info_keywords must be a sequence of names: write ({info_keywords!r},).")
    keywords = tuple(info_keywords)
    for key in keywords:
        if not isinstance(key, str) or not key.strip() or not key.isprintable():
            raise ValueError(f"info_keywords must hold printable names, not {key!r}.")
        if key in COLUMNS or keywords.count(key) > 1:
            raise ValueError(f"info_keywords cannot hold {key!r}: the log would have two columns of that name.")
    return keywords


def _file_name(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file name, a folder or None, not {path!r}.")
    target = Path(os.path.abspath(os.path.expanduser(path)))  # The caller may change its working folder later.
    if os.path.isdir(target) or os.fspath(path).endswith(("/", os.sep)):
        target /= SUFFIX
    elif not target.suffix and not os.path.exists(target):
        target = target.with_name(f"{target.name}.{SUFFIX}")
    return os.path.join(os.path.realpath(target.parent), target.name)


def _siblings(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    stem = name.removesuffix(SUFFIX).rstrip(".") if name.endswith(SUFFIX) else os.path.splitext(name)[0]
    for number in itertools.count(2):
        yield os.path.join(folder, f"{stem or 'run'}-{number}.{SUFFIX}")


def _header(comment: bytes, path: object) -> tuple[float | None, object]:
    """Return the start time, or None if this is no header, and the env's id."""
    try:
        header = json.loads(comment[1:]) if comment.startswith(b"#") else {}
        t_start = float(header["t_start"])
    except (ValueError, TypeError, KeyError):
        return None, None
    check_version(header, path)
    return t_start if math.isfinite(t_start) else None, header.get("env_id")


def _line(values: Iterable[Any]) -> bytes:
    return (",".join(map(encode_cell, values)) + "\n").encode("utf-8", "backslashreplace")


def _write_whole(file: FileIO, size: int, data: bytes) -> int:
    """Append all of `data` to a file of `size` bytes, or none of it. Return the new size."""
    try:
        written = 0
        while written < len(data):
            written += file.write(data[written:])
    except OSError:
        with suppress(OSError):
            file.truncate(size)
        raise
    return size + written


@contextmanager
def _locked(path: str) -> Iterator[FileIO]:
    """Open `path` for appending, alone. An OSError inside the block comes out as a `LogError`."""
    try:
        try:
            file = FileIO(path, "a+")
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = FileIO(path, "a+")
        with file:
            with suppress(OSError):  # Some network file systems have no locks. Each row is still a single append.
                if sys.platform == "win32":
                    file.seek(2**31 - 2)  # Windows locks keep readers out, so lock a byte far beyond the rows.
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                else:
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    except OSError as error:
        raise LogError(error.errno, f"Cannot write the Monitor log: {error.strerror or error}", path) from error
