"""One Monitor log on disk: appending to it, and taking it back to where a snapshot saw it."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
import sys
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Any
from zlib import crc32

from envkit.errors import LogError
from envkit.logs import starts
from envkit.logs.format import SUFFIX, VERSION, VERSION_KEY, check_version, encode_cell, hides_rows, whole_length
from envkit.logs.undone import UndoneRows

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# (t_start, size, checksum, starts) or a name for one. From old checkpoints, a size or None. See `LogFile.rewind`.
Position = Sequence[Any] | str | int | None

_TIME_CELL = re.compile(rb"\n[^,\n]+,\d+,(\d+(?:\.\d+)?(?:e-\d+)?)")


@dataclass
class _Contents:
    header: dict[str, Any]
    heading: bytes
    first_row: int
    size: int
    checksum: int


# How this process last left each log. Its writers share a file; any other change means that another run is alive.
_KNOWN: dict[str, _Contents] = {}


class LogFile:
    """Appends rows under the header that the file already has.

    The file is open only during a call, under a lock, so a killed run loses nothing. If it has other columns, another
    layout or another env, or another process is writing to it, the rows go to the next usable name (`0-2.monitor.csv`
    after `0.monitor.csv`) with a warning. `path` says which.

    Args:
        path: A file, or a folder that exists and gets `monitor.csv`. A new name with no extension gets `.monitor.csv`.
        header: What a new file's first line says about the env.
        columns: The names of a row's cells.
        new_start: Whether rows that are already there belong to an earlier run.
    """

    def __init__(self, path: str, header: Mapping[str, Any], columns: Sequence[str], new_start: bool) -> None:
        self.path = self._asked_path = file_name(path)
        self._header, self._columns, self._heading = header, list(columns), _line(columns)
        self._undone = UndoneRows(self.path)
        _KNOWN.pop(self.path, None)  # Whatever happened to the file until now is an earlier run's work.
        self.append(None)
        self._starts = starts.read(self._asked_path)
        if new_start and (self.path != self._asked_path or self._contents.size > self._contents.first_row):
            self._set_starts((*self._starts, time.time()))

    def append(self, row: dict[str, Any] | None) -> None:
        """Append a row, whose `t` is set here, or with None only make the file ready."""
        if (reason := self._append_to(self.path, row)) is not None:
            first = self.path
            self.path = next(name for name in _siblings(self._asked_path) if self._append_to(name, row) is None)
            self._undone = UndoneRows(self.path)
            warnings.warn(f"{first} {reason}, so this env logs to {self.path}.", stacklevel=4)

    def position(self) -> Position:
        """Where the log ends, as plain data. This does not touch the disk."""
        contents = _KNOWN.get(self.path, self._contents)
        return contents.header["t_start"], contents.size, contents.checksum, self._starts

    def name_position(self, name: str) -> None:
        """Let `name` stand for the present position, for an env on another machine that cannot wait to be told it."""
        with _locked(self.path) as file:
            self._undone.add_name(name, self.position(), self._top(file))

    def rewind(self, position: Position) -> None:
        """Give the log the rows that it had at `position`. A position in another log changes nothing.

        A size stands for the log's first bytes, and None for all of them: old checkpoints know no more.
        """
        if position == self.position():
            return
        with _locked(self.path) as file:
            if self._check(file, self.path) is not None:
                return
            if isinstance(position, str):
                found = self._undone.named(position)
            else:
                found = self._position_of(_read(file, 0), position) if isinstance(position, int | None) else position
            if found and found[0] == self._contents.header["t_start"]:
                self._move(file, found[1], found[2])
                self._set_starts(tuple(found[3]))

    def _position_of(self, data: bytes, size: int | None) -> Sequence[Any]:
        data = data[: data.rfind(b"\n", 0, None if size is None else max(size, self._contents.first_row)) + 1]
        t_start = self._contents.header["t_start"]
        last = t_start + max(map(float, _TIME_CELL.findall(data)), default=0)
        return t_start, len(data), crc32(data), [start for start in self._starts if start < last]

    def _move(self, file: FileIO, size: int, checksum: int) -> None:
        """Set aside the rows that came after this position, and bring back those before it that were set aside."""
        contents, wanted = self._contents, list[bytes]()
        present = _read(file, size)
        if size + len(present) != contents.size or crc32(present, checksum) != contents.checksum:
            (size, checksum), wanted = self._undone.leading_to((size, checksum))
            present = _read(file, size)
            if size + len(present) != contents.size or crc32(present, checksum) != contents.checksum:
                warnings.warn(f"{self.path} was edited or cut after the snapshot, so it stays as it is.", stacklevel=2)
                return
        pairs = zip(wanted, present.splitlines(keepends=True), strict=False)
        shared = b"".join(line for line, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        size, checksum = size + len(shared), crc32(shared, checksum)
        if size < contents.size:
            self._undone.add((size, checksum), present[len(shared) :], self._top(file))
            contents.size, contents.checksum = file.truncate(size), checksum
        _write(file, contents, b"".join(wanted)[len(shared) :])

    def _top(self, file: FileIO) -> bytes:
        file.seek(0)
        return file.read(self._contents.first_row)

    def _set_starts(self, times: tuple[float, ...]) -> None:
        if times != self._starts:
            with _as_log_error(self._asked_path):
                starts.write(self._asked_path, times)
            self._starts = times

    def _append_to(self, path: str, row: dict[str, Any] | None) -> str | None:
        with _locked(path) as file:
            if (reason := self._check(file, path)) is None and row is not None:
                row["t"] = seconds_since(self._contents.header["t_start"])
                _write(file, self._contents, _line(row.values()))
        return reason

    def _check(self, file: FileIO, path: str) -> str | None:
        """Make the file ready for a row, or return why it must be left alone."""
        size, contents = file.seek(0, os.SEEK_END), _KNOWN.get(path)
        if contents is not None and size > contents.size:
            return "is being written by another process"
        if contents is None or size < contents.size or contents.heading != self._heading:
            contents = self._prepare(file, _read(file, 0) if size else b"")  # A device has no size and no end.
            if contents is None:
                return f"is not a plain Monitor log with the columns {self._heading.decode().strip()}"
        for key, value in self._header.items():
            if value is not None and contents.header.get(key) not in (None, value):
                return f"is a log of {contents.header[key]}, not of {value} ({key})"
        self._contents = _KNOWN[path] = contents
        return None

    def _prepare(self, file: FileIO, data: bytes) -> _Contents | None:
        """Leave the file with a header and ending in a whole row, or return None if its layout is not ours."""
        comment, _, rest = data.partition(b"\n")
        heading, has_heading, rows = rest.partition(b"\n")
        if not has_heading:  # It is new, or the last run died while it wrote the header.
            ours = b"#{".startswith(comment[:2]) and b"\r" not in comment.rstrip(b"\r")
            if not ours or not self._heading.startswith(heading.rstrip(b"\r")):
                return None
            if data:
                file.truncate(0)
            header = {"t_start": time.time(), **self._header, VERSION_KEY: VERSION}
            # Escaped, so that a spreadsheet cannot split a formula off a name.
            text = re.sub(r"[,;](?=\s*[=+\-@])", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(header))
            top = f"#{text}\n".encode() + self._heading
            return _write(file, _Contents(header, self._heading, len(top), 0, 0), top)
        header, whole = _header(comment, file.name), whole_length(rows, self._columns)
        if not header or heading.rstrip(b"\r") + b"\n" != self._heading or hides_rows(rows[whole:]):
            return None
        first_row = len(data) - len(rows)
        if whole < len(rows):
            data = data[: file.truncate(first_row + whole)]
        contents = _Contents(header, self._heading, first_row, len(data), crc32(data))
        return _write(file, contents, b"" if data.endswith(b"\n") else b"\n")


def seconds_since(start: float) -> float:
    """To the microsecond, as `round(..., 6)` would give it several times more slowly."""
    return round((time.time() - start) * 1e6) / 1e6


def file_name(path: str) -> str:
    """Return the file that a log with this path goes to."""
    target = Path(os.path.abspath(os.path.expanduser(path)))  # The caller may change its working folder later.
    if os.path.isdir(target) or path.endswith(("/", os.sep)):
        target /= SUFFIX
    elif not target.suffix and not os.path.exists(target):
        target = target.with_name(f"{target.name}.{SUFFIX}")
    return os.path.join(os.path.realpath(target.parent), target.name)


def _siblings(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    stem = name.removesuffix(SUFFIX).rstrip(".") if name.endswith(SUFFIX) else os.path.splitext(name)[0]
    for number in itertools.count(2):
        yield os.path.join(folder, f"{stem or 'run'}-{number}.{SUFFIX}")


def _header(comment: bytes, path: object) -> dict[str, Any]:
    """Return the header, or nothing if this line is none."""
    try:
        header = json.loads(comment[1:]) if comment.startswith(b"#") else {}
        finite = math.isfinite(header["t_start"])
    except (ValueError, TypeError, KeyError):
        return {}
    check_version(header, path)
    return header if finite else {}


def _line(values: Iterable[Any]) -> bytes:
    return (",".join(map(encode_cell, values)) + "\n").encode("utf-8", "backslashreplace")


def _read(file: FileIO, start: int) -> bytes:
    file.seek(start)
    return file.readall()


def _write(file: FileIO, contents: _Contents, data: bytes) -> _Contents:
    """Append all of `data`, or none of it."""
    try:
        written = 0
        while written < len(data):
            written += file.write(data[written:])
        contents.size, contents.checksum = contents.size + written, crc32(data, contents.checksum)
    except BaseException:  # After Ctrl-C too, or the row would pass for another process's.
        with suppress(OSError):
            file.truncate(contents.size)
        raise
    return contents


@contextmanager
def _as_log_error(path: str) -> Iterator[None]:
    try:
        yield
    except LogError:
        raise
    except OSError as error:
        raise LogError(error.errno, f"Cannot write the Monitor log: {error.strerror or error}", path) from error


@contextmanager
def _locked(path: str) -> Iterator[FileIO]:
    """Open `path` for appending, alone. Folders are created."""
    with _as_log_error(path):
        try:
            file = FileIO(path, "a+")
        except FileNotFoundError:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            file = FileIO(path, "a+")
        with file:
            with suppress(OSError):  # Some network file systems have no locks. Each row is still a single append.
                if sys.platform == "win32":
                    # Windows locks keep readers out, so lock a byte far beyond the rows. filelock locks the first.
                    file.seek(2**31 - 2)
                    msvcrt.locking(file.fileno(), msvcrt.LK_LOCK, 1)
                else:
                    fcntl.flock(file, fcntl.LOCK_EX)
            yield file
