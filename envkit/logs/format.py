"""What the writer and the reader must agree on: the version, how a cell is spelled, and where a torn row starts."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from envkit.logs.numbers import readings

SUFFIX = "monitor.csv"
COLUMNS = ("r", "l", "t")
VERSION_KEY = "envkit_log_version"
VERSION = 1

_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@]")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
_CUT_NUMBER = re.compile(r"\s*-?([\d.,]*[.,]|[\d.,]+[eE][+-]?)?")
_ROW_START = re.compile(rb"[\r\n]-?[\d.,]+[,;\t]\d+[,;\t]\d")
_FLAGS = {"true": True, "false": False}


def check_version(header: Mapping[str, Any], path: object) -> None:
    """Refuse a log whose format is newer than this code. Logs of other libraries have no version."""
    version = header.get(VERSION_KEY, VERSION)
    if not isinstance(version, int) or version > VERSION:
        raise ValueError(
            f"{path}, line 1: the log has format version {version!r}, and this envkit knows versions up to {VERSION}. "
            "Upgrade envkit."
        )


def encode_cell(value: Any) -> str:
    """Spell one value as a CSV cell. Text that would be run as a formula or read as a number gets a leading `'`."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if value is None:
        return ""
    if isinstance(value, int | float):
        return repr(value) if type(value) in (int, float, bool) else repr(value + 0)
    text = str(value).replace("\0", "\\x00")  # CSV readers stop at a NUL.
    if _needs_guard(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def decode_cell(text: str) -> Any:
    """Undo `encode_cell` on a cell whose CSV quotes are already removed."""
    if text.startswith("'"):
        return text[1:] if _needs_guard(text) else text
    return _plain_value(text)


def _plain_value(text: str) -> Any:
    if "_" not in text:  # Python reads 1_000 as a number; nothing else does.
        for number in (int, float):
            try:
                return number(text)
            except ValueError:
                pass
    return _FLAGS.get(text.strip().lower(), text)


def _needs_guard(text: str) -> bool:
    bare = text.lstrip("'")
    return (
        not bare.strip()
        or bool(_FORMULA.match(bare))
        or not isinstance(_plain_value(bare), str)
        or bool(readings(bare))
    )


def whole_length(rows: bytes, columns: list[str], delimiter: str = ",") -> int:
    """Return how many bytes of `rows` are left once a torn last row is taken off.

    A last row is torn if it ends inside quotes, or has no line end and lacks a cell. One that is cut inside its last
    cell cannot be told from a whole one, and its `r` and `l` are right as long as neither is that cell.
    """
    end = len(rows.rstrip(b"\0"))  # After a power cut, a file may end in zeros.
    start = _line_start(rows, end)
    if b'"' in rows and (rows.count(b'"', 0, start) % 2 or rows.count(b'"', start, end) % 2):
        cell = rf'(?<![^{re.escape(delimiter)}\r\n])"[^"]*(?:""[^"]*)*("|\Z)'.encode()
        quoted = [(match.start(), match.end(), bool(match[1])) for match in re.finditer(cell, rows[:end])]
        for opening, closing, _ in reversed(quoted):
            if opening < start <= closing:
                start = _line_start(rows, opening)
        if quoted and not quoted[-1][2]:
            return start
    if start == end:
        return end
    cells = next(csv.reader(io.StringIO(rows[start:end].decode("latin-1").replace("\0", ""), ""), delimiter=delimiter))
    if len(cells) < len(columns) or (columns[-1] == "t" and _CUT_NUMBER.fullmatch(cells[len(columns) - 1])):
        return start
    return end


def hides_rows(torn: bytes) -> bool:
    """Tell whether what looks like one torn row is a stray quote with whole episodes after it."""
    return _ROW_START.search(torn) is not None


def _line_start(rows: bytes, position: int) -> int:
    newline = rows.rfind(b"\n", 0, position)
    return max(newline, rows.rfind(b"\r", newline + 1, position)) + 1
