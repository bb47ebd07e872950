"""Reading one Monitor log into columns, whichever library wrote it."""

from __future__ import annotations

import json
import math
import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from envkit.extras import require
from envkit.logs import tables
from envkit.logs.format import COLUMNS, check_version, decode_cell, hides_rows, whole_length
from envkit.logs.numbers import decimal_mark, read_number, readings
from envkit.logs.tables import Heading, fault

_TYPES = {"r": np.float64, "l": np.int64, "t": np.float64}
_HALF_CHARACTER = re.compile(rb"([\xc2-\xf4]|[\xe0-\xf4][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})\Z")


@dataclass
class Log:
    """One file's JSON header and columns. `t` counts from the header's `t_start`.

    Attributes:
        torn: Whether a torn last row was left out.
        env_ids: Where logs were joined end to end, each one's env and number of rows.
    """

    header: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=lambda: {name: np.empty(0, kind) for name, kind in _TYPES.items()})
    torn: bool = False
    env_ids: list[tuple[Any, int]] | None = None


def read_log(path: Path) -> Log:
    """Read a CSV or JSON-lines log, less a torn last row. A fault is a ValueError naming the file and the line."""
    text, log, stray = tables.decode(_mended(path.read_bytes()), path).rstrip("\0"), Log(), None
    if path.suffix.lower() in (".json", ".jsonl"):
        return _read_json_lines(text, path)
    for number, match in zip(range(1, 50), tables.LINE.finditer(text), strict=False):
        line = match[1].strip("\0")
        # A last line with no line end may be the start of either header line.
        torn = not match[2] and (line.lstrip('"')[:1] in "#" or "rlt".startswith(re.sub(r"\W", "", line)))
        if "t_start" in line and "{" in line:
            log.header = log.header or (_read_header(line, path, number) if match[2] else {})
        elif heading := tables.read_heading(line, number, path, _column_names):
            return _read_rows(text[match.end() :].encode(), heading, log, path)
        elif line.strip() and not (stray or torn):
            stray = fault(path, number, f"expected the column names r,l,t but found {line[:60]!r}")
    if stray:
        raise stray
    return log


def _mended(data: bytes) -> bytes:
    """Take off what a crash leaves: zeros at the end, or half a character."""
    data = data.rstrip(b"\0")
    if b"\0" in data:  # Wide characters end in zeros of their own.
        return data + b"\0" * (-len(data) % 4)
    return data[:-3] + _HALF_CHARACTER.sub(b"", data[-3:])


def _column_names(cells: list[str]) -> list[str] | None:
    names = [name.lower() if name.lower() in COLUMNS and name.lower() not in cells else name for name in cells]
    return names if set(COLUMNS) <= set(names) else None


def _read_header(line: str, path: Path, number: int) -> dict[str, Any]:
    """Parse the JSON line, which a spreadsheet splits at its commas, quotes and pads."""
    for delimiter in tables.DELIMITERS:
        for text in (line, ",".join(tables.split(line, delimiter)), line.replace(delimiter, ",")):
            with suppress(json.JSONDecodeError):
                header = json.loads(text[text.find("{") : text.rfind("}") + 1])
                check_version(header, path)
                if not isinstance(t_start := header.get("t_start"), int | float) or not math.isfinite(t_start):
                    raise fault(path, number, f"t_start must be a number of seconds, not {t_start!r}")
                return header
    raise fault(path, number, "the header is not JSON; repair it or delete the line")


def _read_rows(data: bytes, heading: Heading, log: Log, path: Path) -> Log:
    names = heading.names[: 1 + max(i for i, name in enumerate(heading.names) if name)]
    whole = whole_length(data, names, heading.delimiter)
    text, log.torn = data[:whole].decode(), whole < len(data)
    if (stray_quote := hides_rows(data[whole:])) or (names[-1] in ("r", "l") and text[-1:] not in "\r\n"):
        cut = f"the file stops in column {names[-1]}, which may be cut; if it is not, add a line end"
        number = heading.line + 1 + len(tables.LINE_END.findall(text))
        raise fault(path, number, "a quote opens and never closes" if stray_quote else cut)
    if heading.delimiter == "," and all(heading.names) and not heading.padded and (plain := _plain_rows(text, names)):
        log.columns = plain
        return log

    cells, remarks = tables.read_cells(text, heading, path)
    mark = decimal_mark({cell for name in COLUMNS for cell in cells[name]}, heading.delimiter)
    log.columns = {n: _core(n, cells[n].items(), mark, path) if n in COLUMNS else _extra(cells[n], mark) for n in cells}
    # Where logs were joined end to end, each header starts the clock again.
    headers = {n: _read_header(remark, path, n) for n, remark in remarks.items() if re.match(r"\W*# ?\{", remark)}
    if headers:
        log.header = log.header or {"t_start": headers[min(headers)]["t_start"]}
        parts, rows = [log.header, *headers.values()], np.diff([0, *cells.index.searchsorted([*headers]), len(cells)])
        log.columns["t"] += np.repeat([part["t_start"] - log.header["t_start"] for part in parts], rows)
        log.env_ids = [(part.get("env_id"), count) for part, count in zip(parts, rows, strict=True)]
    return log


def _plain_rows(text: str, names: list[str]) -> dict[str, Any] | None:
    """The fast path for rows as programs write them, or None. pandas needs up to twice as long for exact floats."""
    # Extra columns are tried as the kind of number that the first row has, which is much faster than text.
    first = zip(names, map(decode_cell, text[: text.find("\n")].split(",")), strict=False)
    guesses = {name: {int: np.int64, float: np.float64}.get(type(cell), object) for name, cell in first}
    for types in (guesses | _TYPES, _TYPES):
        dtype = [(name, types.get(name, object)) for name in names]
        with suppress(ValueError, Warning), warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy 1 only warns when it cuts 1.5 down to an integer.
            table = np.loadtxt(text.splitlines(True), dtype, None, ",", quotechar='"', ndmin=1, encoding=None)
            if (table["l"] >= 0).all() and np.isfinite(table["t"]).all():
                return {n: _extra(table[n], ".") if kind is object else table[n].copy() for n, kind in dtype}
    return None


def _core(name: str, cells: Iterable[tuple[int, str]], mark: str | None, path: Path) -> np.ndarray:
    """Read the column `r`, `l` or `t`, from each line's number and cell."""
    values = []
    for number, cell in cells:
        try:
            values.append(value := read_number(cell, mark))
        except ValueError as error:
            raise fault(path, number, f"{name} {error}") from None
        if name != "r" and not (math.isfinite(value) if name == "t" else 0 <= value < 2**53 and value % 1 == 0):
            unit = "seconds" if name == "t" else "steps"
            raise fault(path, number, f"{name} is {cell.strip()!r}, which is not a number of {unit}")
    return np.array(values, _TYPES[name])


def _extra(cells: Any, mark: str | None) -> np.ndarray:
    """Give each cell its value. Cells such as 1,5 are numbers only if all the others in the column are."""
    pd = require("pandas", "logs")
    codes, spellings = pd.factorize(np.asarray(cells, object))
    values = [decode_cell(cell) if cell else None for cell in spellings]
    found = map(readings, filter(None, spellings))
    if (mark != "." or str in map(type, values)) and all(mark in f if mark else len({*f.values()}) == 1 for f in found):
        numbers = (read_number(cell, mark) if cell else None for cell in spellings)
        values = [value if value == number else number for value, number in zip(values, numbers, strict=True)]
    return pd.Series(values).to_numpy()[codes]


def _read_json_lines(text: str, path: Path) -> Log:
    """Read the first format of OpenAI Baselines: a header object, then one object per episode."""
    log, rows = Log(), {}
    for number, (line, end) in enumerate(tables.LINE.findall(text), 1):
        if not line.strip(" \t\0\x1a"):
            continue
        try:
            record = json.loads(line)
        except ValueError as error:
            if end:
                raise fault(path, number, f"expected one JSON object a line ({getattr(error, 'msg', error)})") from None
            log.torn = True
            break
        if isinstance(record, dict) and "t_start" in record and not log.header:
            log.header = _read_header(line, path, number)
        elif isinstance(record, dict) and set(COLUMNS) <= set(record):
            rows[number] = record
        else:
            raise fault(path, number, "expected an object with the keys r, l and t")
    log.columns = {name: _core(name, ((n, str(row[name])) for n, row in rows.items()), ".", path) for name in COLUMNS}
    extras = dict.fromkeys(key for row in rows.values() for key in row if key not in COLUMNS)
    log.columns |= {key: [row.get(key) for row in rows.values()] for key in extras}
    return log
