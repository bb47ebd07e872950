"""Carrying the log calls of envs on another machine to the caller's disk.

A worker calls `divert` before it builds envs, and the caller gives each message, in order, to one `Receiver`.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from envkit.logs.file import LogFile, Position
from envkit.logs.format import plain


class LogCall(NamedTuple):
    """A call of a `LogFile`'s method. It holds none of the env's classes."""

    path: str
    header: Mapping[str, Any]
    columns: Sequence[str]
    method: str
    argument: Any


_send: Callable[[LogCall], object] | None = None


def divert(send: Callable[[LogCall], object] | None) -> None:
    """Make every log that this process opens from now on call `send` in place of touching the disk."""
    global _send
    _send = send


def open_log(path: str, header: Mapping[str, Any], columns: Sequence[str], new_start: bool) -> LogFile | _RemoteFile:
    """Open a log here, or in the caller."""
    if _send is None:
        return LogFile(path, header, columns, new_start)
    return _RemoteFile(_send, LogCall(path, header, columns, "open", new_start))


class Receiver:
    """The real logs of one vector env. A log that is opened again, as after a restart, goes on."""

    def __init__(self) -> None:
        self._files: dict[str, LogFile] = {}

    def apply(self, call: LogCall) -> None:
        """Carry out one message. Raises `LogError` if its file cannot be written."""
        if (key := repr(call[:3])) not in self._files:
            self._files[key] = LogFile(*call[:3], call.method == "open" and call.argument)
        if call.method != "open":
            getattr(self._files[key], call.method)(call.argument)


class _RemoteFile:
    def __init__(self, send: Callable[[LogCall], object], opening: LogCall) -> None:
        self.path, self._send, self._opening = opening.path, send, opening
        self._name: str | None = None
        send(opening)

    def append(self, row: dict[str, Any]) -> None:
        self._call("append", {key: plain(value) for key, value in row.items()})

    def position(self) -> Position:
        if self._name is None:
            self._call("name_position", name := os.urandom(8).hex())
            self._name = name
        return self._name

    def rewind(self, position: Position) -> None:
        if position is None or position != self._name:
            self._call("rewind", position)

    def _call(self, method: str, argument: Any) -> None:
        self._name = None
        self._send(self._opening._replace(method=method, argument=argument))
