"""Turning finished episodes into the rows of a Monitor log, on this machine's disk or on the caller's."""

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
    """Makes each episode's row, and appends it to a `LogFile` if there is a path. `facts` go in a new file's header."""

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

    def row(self, r: float, l: int) -> Row:  # noqa: E741
        return {"r": float(r), "l": int(l), "t": seconds_since(self._t_start)}

    def write(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> Row:  # noqa: E741
        """Append an episode and return its row. A keyword that `info` lacks is None, with a warning."""
        row = self.row(r, l)
        for key in self.info_keywords:
            row[key] = (info := info or {}).get(key)
            if key not in info and key not in self._missing:
                self._missing.add(key)
                cause = f"info_keywords has {key!r}, but the episode's last info has only {list(info)}"
                warnings.warn(f"{cause}. Its cells stay empty.", stacklevel=2)
        if self._file is not None:
            self._file.append(row)
        return row

    def position(self) -> Position:
        """Where the log ends, as plain data for a snapshot."""
        return () if self._file is None else self._file.position()

    def rewind(self, position: Position) -> None:
        if self._file is not None and position != () and not _SAME_START.get():
            self._file.rewind(position)


def checked_keywords(info_keywords: Iterable[str]) -> tuple[str, ...]:
    """Return the names of a log's extra columns, or refuse them."""
    if isinstance(info_keywords, str):
        raise TypeError(f"info_keywords must be a sequence of names: write ({info_keywords!r},).")
    for key in (keywords := tuple(info_keywords)):
        if not isinstance(key, str) or not key.strip() or not key.isprintable():
            raise ValueError(f"info_keywords must hold printable names, not {key!r}.")
        if key in COLUMNS or keywords.count(key) > 1:
            raise ValueError(f"info_keywords cannot hold {key!r}: the log would have two columns of that name.")
    return keywords
