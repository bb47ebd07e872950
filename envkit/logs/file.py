"""One Monitor log on disk: appending to it, and taking it back to where a snapshot saw it."""

import itertools
import json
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
from envkit.logs.format import SUFFIX, VERSION, VERSION_KEY, encode_cell, hides_rows, parse_header, whole_length
from envkit.logs.undone import Point, UndoneRows

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

# (t_start, size, checksum, starts), or a name for one. Released checkpoints have a size, or None for the whole log.
Position = Sequence[Any] | str | int | None


@dataclass
class _Contents:
    header: dict[str, Any]
    heading: bytes
    top: bytes  # All that stands above the first row.
    size: int = 0
    checksum: int = 0


# How this process last left each log. Its writers share a file; any other change means that another run is alive.
_KNOWN: dict[str, _Contents] = {}


class LogFile:
    """Appends rows under the file's header. It is open only during a call, so a killed run loses nothing.

    If it has other columns or another env, or another process writes to it, `path` moves on to `0-2.monitor.csv`.
    `new_start` says that rows which are already there belong to an earlier run.
    """

    def __init__(self, path: str, header: Mapping[str, Any], columns: Sequence[str], new_start: bool) -> None:
        self.path = self._asked_path = file_name(path)
        self._header, self._columns, self._heading = header, list(columns), _line(columns)
        self._undone = UndoneRows(self.path)
        _KNOWN.pop(self.path, None)  # Whatever happened to the file until now is an earlier run's work.
        self.append(None)
        self._starts = starts.read(self._asked_path)
        if new_start and (self.path != self._asked_path or self._contents.size > len(self._contents.top)):
            with _locked(self.path):
                self._starts = starts.write(self._asked_path, (*self._starts, time.time()))

    def append(self, row: dict[str, Any] | None) -> None:
        """Append a row, whose `t` is set here, or with None only make the file ready."""
        if reason := self._append_to(first := self.path, row):
            self.path = next(name for name in _siblings(self._asked_path) if not self._append_to(name, row))
            self._undone = UndoneRows(self.path)
            warnings.warn(f"{first} {reason}, so this env logs to {self.path}.", stacklevel=4)

    def position(self) -> Position:
        """Where the log ends, as plain data. This does not touch the disk."""
        contents = _KNOWN.get(self.path, self._contents)
        return contents.header["t_start"], contents.size, contents.checksum, self._starts

    def name_position(self, name: str) -> None:
        """Let `name` stand for the present position, for an env on another machine that cannot wait to be told it."""
        with _locked(self.path):
            self._undone.add_name(name, self.position(), self._contents.top)

    def rewind(self, position: Position) -> None:
        """Give the log the rows that it had at `position`. A position in another log changes nothing."""
        if position == self.position():
            return
        with _locked(self.path) as file:
            if self._check(file, self.path):
                return
            found: Any = self._undone.named(position) if isinstance(position, str) else position
            if isinstance(found, int | None):
                found = self._position_of(_read(file, 0), found)
            if found and found[0] == self._contents.header["t_start"]:
                self._move(file, (found[1], found[2]))
                if tuple(found[3]) != self._starts:
                    self._starts = starts.write(self._asked_path, found[3])

    def _position_of(self, data: bytes, size: int | None) -> Sequence[Any]:
        data = data[: data.rfind(b"\n", 0, None if size is None else max(size, len(self._contents.top))) + 1]
        t_start, times = self._contents.header["t_start"], re.findall(rb"\n[^,\n]+,\d+,(\d+\.?\d*(?:e-\d+)?)", data)
        last = t_start + max(map(float, times), default=0)
        return t_start, len(data), crc32(data), [start for start in self._starts if start < last]

    def _move(self, file: FileIO, point: Point) -> None:
        """Set aside the rows that came after `point`, and bring back those before it that were set aside."""
        contents, wanted = self._contents, list[bytes]()
        if (present := self._rows_after(file, point)) is None:
            point, wanted = self._undone.leading_to(point)
            if (present := self._rows_after(file, point)) is None:
                warnings.warn(f"{self.path} was edited or cut after the snapshot, so it stays as it is.", stacklevel=2)
                return
        pairs = zip(wanted, present.splitlines(keepends=True), strict=False)
        shared = b"".join(line for line, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        size, checksum = point[0] + len(shared), crc32(shared, point[1])
        if size < contents.size:
            self._undone.add((size, checksum), present[len(shared) :], contents.top)
            contents.size, contents.checksum = file.truncate(size), checksum
        _write(file, contents, b"".join(wanted)[len(shared) :])

    def _rows_after(self, file: FileIO, point: Point) -> bytes | None:
        """Return None if the log does not pass through `point`."""
        rows, end = _read(file, point[0]), (self._contents.size, self._contents.checksum)
        return rows if (point[0] + len(rows), crc32(rows, point[1])) == end else None

    def _append_to(self, path: str, row: dict[str, Any] | None) -> str | None:
        with _locked(path) as file:
            if not (reason := self._check(file, path)) and row is not None:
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
            if not re.fullmatch(rb"#?|#\{[^\r]*\r*", comment) or not self._heading.startswith(heading.rstrip(b"\r")):
                return None
            if data:
                file.truncate(0)
            header = {"t_start": time.time(), **self._header, VERSION_KEY: VERSION}
            # Escaped, so that a spreadsheet cannot split a formula off a name.
            text = re.sub(r"[,;](?=\s*[=+\-@])", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(header))
            top = f"#{text}\n".encode() + self._heading
            return _write(file, _Contents(header, self._heading, top), top)
        found, whole = comment[:1] == b"#" and parse_header(comment[1:], file.name), whole_length(rows, self._columns)
        if not found or heading.rstrip(b"\r") + b"\n" != self._heading or hides_rows(rows[whole:]):
            return None
        top = data.removesuffix(rows)
        if whole < len(rows):
            data = data[: file.truncate(len(top) + whole)]
        contents = _Contents(found, self._heading, top, len(data), crc32(data))
        return _write(file, contents, b"" if data.endswith(b"\n") else b"\n")


def seconds_since(start: float) -> float:
    """To the microsecond, as `round(..., 6)` would give it several times more slowly."""
    return round((time.time() - start) * 1e6) / 1e6


def file_name(path: str) -> str:
    target = Path(os.path.abspath(os.path.expanduser(path)))  # The caller may change its working folder later.
    if os.path.isdir(target) or path.endswith(("/", os.sep)):
        target /= SUFFIX
    elif not target.suffix and not os.path.exists(target):
        target = target.with_name(f"{target.name}.{SUFFIX}")
    return os.path.join(os.path.realpath(target.parent), target.name)


def _siblings(path: str) -> Iterator[str]:
    folder, name = os.path.split(path)
    stem = name.removesuffix(SUFFIX).rstrip(".") if name.endswith(SUFFIX) else os.path.splitext(name)[0]
    return (os.path.join(folder, f"{stem or 'run'}-{number}.{SUFFIX}") for number in itertools.count(2))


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
def _locked(path: str) -> Iterator[FileIO]:
    """Open `path` for appending, alone. Folders are created, and an `OSError` in the block becomes a `LogError`."""
    try:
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
    except OSError as error:
        raise LogError(error.errno, f"Cannot write the Monitor log: {error.strerror or error}", path) from error
