"""Carrying finished episodes from envs on another machine to the logs on the caller's disk.

An env appends them to a *spool*, a temporary file on its own machine, so that they outlive a crash of its process.
Whoever started that process reads the spool and sends the text home, where `HomeLogs` writes the real files.
"""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from envkit.logs.writer import LogWriter

_VARIABLE = "ENVKIT_LOG_SPOOL"


class Spool:
    """The reading end. Processes started after it is made can write to it, through `RelayWriter`."""

    def __init__(self) -> None:
        descriptor, self._path = tempfile.mkstemp(prefix="envkit-", suffix=".spool")
        self._file = os.fdopen(descriptor, "r+b", buffering=0)
        self._torn = b""
        os.environ[_VARIABLE] = self._path

    def take(self, idle: bool) -> bytes:
        """The whole lines that are new. If no env can be writing (`idle`), their room is given back."""
        text = self._file.readall()
        if idle and self._file.tell():
            self._file.truncate(self._file.seek(0))
        lines, newline, self._torn = (self._torn + text).rpartition(b"\n")
        return lines + newline

    def close(self) -> None:
        self._file.close()
        with contextlib.suppress(OSError):
            os.unlink(self._path)


class RelayWriter(LogWriter):
    """Stands in for env `index`'s `LogWriter`, in a process that has a spool."""

    _descriptor: int | None = None

    def __init__(self, index: int, env_id: str | None) -> None:
        super().__init__(None, env_id)
        self._index = index
        self._spool(env_id)

    def write(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> dict[str, Any]:  # noqa: E741
        row = super().write(r, l, info)
        self._spool(row["r"], row["l"])
        return row

    def _spool(self, *values: Any) -> None:
        if RelayWriter._descriptor is None:
            path = os.environ.pop(_VARIABLE)
            RelayWriter._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            with contextlib.suppress(OSError):  # Both ends have it open, and no crash can leave a nameless file behind.
                os.unlink(path)
        line = json.dumps([self._index, *values]).encode() + b"\n"
        while line:
            line = line[os.write(RelayWriter._descriptor, line) :]


class HomeLogs:
    """The real logs, in the caller.

    Attributes:
        paths: The file of each env that has one.
    """

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self._writers: dict[int, LogWriter] = {}

    def write(self, lines: bytes) -> dict[int, Exception]:
        """Append what `Spool.take` gave. Returns the errors by env: one bad file costs the others no row."""
        errors: dict[int, Exception] = {}
        for index, *values in map(json.loads, lines.splitlines()):
            try:
                if len(values) == 1:
                    self._writers[index] = LogWriter(self.paths[index], *values)
                else:
                    self._writers[index].write(*values)
            except Exception as error:
                errors.setdefault(index, error)
        return errors
