"""The rows that restores took out of a log. They stay in a file beside it, where a later restore finds them."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from zlib import crc32

Point = tuple[int, int]  # The size and the CRC-32 of a log that ends there.

_REMARK = re.compile(rb"^# (?:after (\d+) ([\da-f]{8})|snapshot .*)\n", re.MULTILINE)


class UndoneRows:
    """`0.monitor.undone.csv`: the log's first two lines, then runs of rows, each under `# after SIZE CHECKSUM`."""

    def __init__(self, log: str) -> None:
        self._path = Path(f"{log.removesuffix('.csv')}.undone.csv")
        self._indexed = 0
        self._before: dict[Point, tuple[Point, bytes]] = {}  # Filled only once a restore needs rows back.

    def add(self, point: Point, rows: bytes, top: bytes) -> None:
        """Keep the rows that followed `point`, unless they are here already."""
        if any(end not in self._before for end, _ in _links(point, rows)):
            self._append(b"# after %d %08x\n" % point + rows, top)

    def leading_to(self, point: Point) -> tuple[Point, list[bytes]]:
        """Return the lines here that lead up to `point`, and the point from which they do."""
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._indexed)
            _, *parts = _REMARK.split(file.read())
            self._indexed = file.tell()
            for size, checksum, rows in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
                if size:
                    self._before.update(_links((int(size), int(checksum, 16)), rows))
        lines = []
        while point in self._before:
            point, line = self._before[point]
            lines.append(line)
        return point, lines[::-1]

    def add_name(self, name: str, position: Any, top: bytes) -> None:
        """Note what a snapshot's name for a position stands for."""
        self._append(f"# snapshot {name} {json.dumps(position)}\n".encode(), top)

    def named(self, name: str) -> Any:
        """Return the position with that name, or nothing."""
        text = self._path.read_bytes() if self._path.exists() else b""
        found = re.search(rb"^# snapshot %b (.*)\n" % re.escape(name.encode()), text, re.MULTILINE)
        return json.loads(found[1]) if found else ()

    def _append(self, data: bytes, top: bytes) -> None:
        with self._path.open("a+b") as file:
            if size := file.seek(0, os.SEEK_END):
                file.seek(size - 1)
                top = b"" if file.read(1) == b"\n" else b"\n"  # A full disk may have torn the last line.
            file.write(top + data)


def _links(point: Point, rows: bytes) -> Iterator[tuple[Point, tuple[Point, bytes]]]:
    """For each line: where it ends, then where it begins and the line itself."""
    for line in rows.splitlines(keepends=True):
        before, point = point, (point[0] + len(line), crc32(line, point[1]))
        yield point, (before, line)
