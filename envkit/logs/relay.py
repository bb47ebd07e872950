"""Carrying finished episodes from envs on another machine to the logs on the caller's disk."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from envkit.logs.writer import LogWriter


class LogRow(NamedTuple):
    """An episode of env `index`, or with no `row` the news that its log begins."""

    index: int  # type: ignore[assignment]
    env_id: str | None
    info_keywords: tuple[str, ...]
    row: dict[str, Any] | None


_send: Callable[[LogRow], None]


def send_to(send: Callable[[LogRow], None]) -> None:
    """Say how this process reaches the caller. A row is sent at once, so that it outlives a crash."""
    global _send
    _send = send


class RelayWriter(LogWriter):
    """Stands in for env `index`'s `LogWriter` in a worker."""

    def __init__(self, index: int, env_id: str | None, info_keywords: Iterable[str] = ()) -> None:
        super().__init__(None, env_id, info_keywords)
        self._log = LogRow(index, env_id, self.info_keywords, None)
        _send(self._log)

    def write(self, r: float, l: int, info: Mapping[str, Any] | None = None) -> dict[str, Any]:  # noqa: E741
        row = super().write(r, l, info)
        cells = {key: None if value is None else _as_cell(value) for key, value in row.items()}
        _send(self._log._replace(row=cells))
        return row


class CallerLogs:
    """The real logs.

    Attributes:
        paths: The file of each env that has one.
    """

    def __init__(self) -> None:
        self.paths: dict[int, str] = {}
        self._writers: dict[int, LogWriter] = {}

    def write(self, rows: Iterable[LogRow]) -> dict[int, Exception]:
        """Append rows, and return the errors by env: one bad file costs the others no row."""
        errors: dict[int, Exception] = {}
        for index, env_id, keywords, row in rows:
            try:
                if row is None or index not in self._writers:
                    self._writers[index] = LogWriter(self.paths[index], env_id, keywords)
                if row is not None:
                    self._writers[index].write(row["r"], row["l"], row)
            except Exception as error:
                errors.setdefault(index, error)
        return errors


def _as_cell(value: Any) -> Any:
    """A value that needs none of the env's classes to be loaded."""
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return value if type(value) is bool else value + 0 if isinstance(value, int | float) else str(value)
