"""Carrying the log calls of envs on another machine to the caller's disk.

A worker calls `divert` before it builds envs, and the caller gives each message, in order, to one `Receiver`.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from envkit.logs.file import LogFile, Position
from envkit.logs.format import plain


class LogCall(NamedTuple):
    """A call of a `LogFile`'s method. It holds none of the env's classes."""

    log: tuple[str, Mapping[str, Any], Sequence[str]]  # The path, the header and the columns.
    method: str
    argument: Any


_send: Callable[[LogCall], object] | None = None


def divert(send: Callable[[LogCall], object] | None) -> None:
    """Make every log that this process opens from now on call `send` in place of touching the disk."""
    global _send
    _send = send


class Receiver:
    """The real logs of one vector env. A log that is opened again, as after a restart, goes on."""

    def __init__(self) -> None:
        self._files: dict[str, LogFile] = {}

    def apply(self, call: LogCall) -> None:
        """Carry out one message. Raises `LogError` if its file cannot be written."""
        if (key := repr(call.log)) not in self._files:
            self._files[key] = LogFile(*call.log, call.method == "open" and call.argument)
        if call.method != "open":
            getattr(self._files[key], call.method)(call.argument)


class _RemoteFile:
    def __init__(self, send: Callable[[LogCall], object], opening: LogCall) -> None:
        self.path, self._send, self._log = opening.log[0], send, opening.log
        self._name: str | None = None  # That of the present position, once it has one.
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
        self._send(LogCall(self._log, method, argument))


def open_log(path: str, header: Mapping[str, Any], columns: Sequence[str], new_start: bool) -> LogFile | _RemoteFile:
    log = path, header, columns
    return LogFile(*log, new_start) if _send is None else _RemoteFile(_send, LogCall(log, "open", new_start))
