"""Turning finished episodes into the rows of a Monitor log, on this machine's disk or on the caller's."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from envkit.logs import relay
from envkit.logs.file import Position, seconds_since
from envkit.logs.format import COLUMNS

Row = dict[str, Any]

_SAME_START = ContextVar("same_start", default=False)


@contextmanager
def same_start() -> Iterator[None]:
    """Inside this block logs simply go on: `restore` sets no row aside, and a new env begins no second run."""
    token = _SAME_START.set(True)
    try:
        yield
    finally:
        _SAME_START.reset(token)


class LogWriter:
    """Makes each episode's row, and appends it to a `LogFile` if there is a path.

    Args:
        path: As for `LogFile`. None writes nothing.
        env_id: Stored in a new file's header, as are `facts`.
        info_keywords: Keys of the episode's last info that become extra columns.

    Raises:
        LogError: Here or later, if the file cannot be written. No part of the row stays in it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        env_id: str | None = None,
        info_keywords: Iterable[str] = (),
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(path, str | os.PathLike | None):
            raise TypeError(f"path must be a file name, a folder or None, not {path!r}.")
        self.info_keywords = checked_keywords(info_keywords)
        self._t_start, self._missing = time.time(), set[str]()
        header, columns = {"env_id": env_id, **(facts or {})}, (*COLUMNS, *self.info_keywords)
        self._file = None if path is None else relay.open_log(os.fspath(path), header, columns, not _SAME_START.get())

    @property
    def path(self) -> str | None:
        """The file that is being written."""
        return None if self._file is None else self._file.path

    def write(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> Row:  # noqa: E741
        """Append an episode and return its row."""
        return self.append(self.row(r, l, info))

    def row(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> Row:  # noqa: E741
        """Return an episode's row. A keyword that `info` lacks is None, with a warning."""
        row: Row = {"r": float(r), "l": int(l), "t": seconds_since(self._t_start)}
        if self.info_keywords:
            info = info or {}
            row.update({key: info.get(key) for key in self.info_keywords})
            if missing := {key for key in self.info_keywords if key not in info} - self._missing:
                self._missing |= missing
                warnings.warn(
                    f"info_keywords has {sorted(missing)}, but the episode's last info has only {list(info)}. "
                    "Those cells stay empty.",
                    stacklevel=2,
                )
        return row

    def append(self, row: Row) -> Row:
        """Append a row, and return it with `t` on the log's clock."""
        if self._file is not None:
            self._file.append(row)
        return row

    def position(self) -> Position:
        """Where the log ends, as plain data for a snapshot."""
        return () if self._file is None else self._file.position()

    def rewind(self, position: Position) -> None:
        """Give the log the rows that it had at `position`, as `LogFile.rewind` does."""
        if self._file is not None and position != () and not _SAME_START.get():
            self._file.rewind(position)


def checked_keywords(info_keywords: Iterable[str]) -> tuple[str, ...]:
    """Return the names of a log's extra columns, or refuse them."""
    if isinstance(info_keywords, str):
        raise TypeError(f"info_keywords must be a sequence of names: write ({info_keywords!r},).")
    keywords = tuple(info_keywords)
    for key in keywords:
        if not isinstance(key, str) or not key.strip() or not key.isprintable():
            raise ValueError(f"info_keywords must hold printable names, not {key!r}.")
        if key in COLUMNS or keywords.count(key) > 1:
            raise ValueError(f"info_keywords cannot hold {key!r}: the log would have two columns of that name.")
    return keywords
