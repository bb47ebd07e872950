"""Reading one Monitor log into columns, whichever library wrote it."""

from __future__ import annotations

import io
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envkit.extras import require
from envkit.logs import tables
from envkit.logs.format import COLUMNS, check_version, decode_cell, hides_rows, readings, whole_length
from envkit.logs.tables import Heading, fault

_TYPES = {"r": np.float64, "l": np.int64, "t": np.float64}
_KINDS = {"r": "ifO", "l": "if", "t": "if"}  # What pandas may find there. A NaN makes `r` text.
_TORN_TOP = re.compile(r'"?#.*|\W*r\W*l?\W*|.{1,3}')  # The start of a header or of a heading.
_AS_ZEROS = bytes.maketrans(b"123456789.E", b"0000000000e")


class Log(NamedTuple):
    """A file's JSON header, its columns, and whether a torn last row was left out. `t` counts from `t_start`.

    Where logs were joined end to end, `env_ids` has each one's env and number of rows.
    """

    header: dict[str, Any]
    columns: dict[str, Any]
    torn: bool = False
    env_ids: list[tuple[Any, int]] | None = None


def read_log(path: Path) -> Log:
    """Read a CSV or JSON-lines log, less a torn last row. A fault is a ValueError naming the file and the line."""
    text, header = tables.read_text(path), dict[str, Any]()
    if path.suffix.lower() in (".json", ".jsonl"):
        return _read_json_lines(text, path)
    heading = tables.find_heading(text, path, _column_names)
    for number, (line, end) in enumerate(tables.LINE.findall(text[: heading.end if heading else 10_000]), 1):
        if end and "t_start" in line and "{" in line:
            header = header or _read_header(line, path, number)
        elif not heading and line.strip() and (end or not _TORN_TOP.fullmatch(line)):
            raise fault(path, number, f"expected the column names r,l,t but found {line[:60]!r}")
    if not heading:
        return Log(header, {name: np.empty(0, kind) for name, kind in _TYPES.items()})

    names = heading.names[: 1 + max(i for i, name in enumerate(heading.names) if name)]
    rows = text[heading.end :].encode()
    whole = whole_length(rows, names, heading.delimiter)
    rows, torn = rows[:whole], rows[whole:]
    if hides_rows(torn) or (names[-1] in ("r", "l") and rows[-1:] not in b"\r\n"):
        cut = f"the file stops in column {names[-1]}, which may be cut; if it is not, add a line end"
        number = heading.line + len(tables.LINE_END.split(rows.decode()))
        raise fault(path, number, "a quote opens and never closes" if torn else cut)
    if heading.delimiter == "," and (columns := _as_written(rows, heading)):
        return Log(header, columns, bool(torn))

    cells, remarks = tables.read_cells(rows.decode(), heading, path)
    mark = tables.decimal_mark({cell for name in COLUMNS for cell in cells[name]}, heading.delimiter)
    columns = {n: _core(n, cells[n], mark, path) if n in COLUMNS else _extra(cells[n], mark) for n in cells}
    # Where logs were joined end to end, each header starts the clock again.
    later = {n: _read_header(remark, path, n) for n, remark in remarks.items() if re.match(r"\W*# ?\{", remark)}
    if not later:
        return Log(header, columns, bool(torn))
    header = header or {"t_start": later[min(later)]["t_start"]}
    parts, counts = [header, *later.values()], np.diff([0, *cells.index.searchsorted([*later]), len(cells)])
    columns["t"] += np.repeat([part["t_start"] - header["t_start"] for part in parts], counts)
    return Log(header, columns, bool(torn), [(part.get("env_id"), n) for part, n in zip(parts, counts, strict=True)])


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


def _as_written(rows: bytes, heading: Heading) -> dict[str, Any] | None:
    """Let a library convert the numbers too, if the rows are as a Monitor wrote them. Otherwise return None."""
    with suppress(ValueError):
        if len(heading.names) == len(COLUMNS) and rows.strip():  # pandas takes a millisecond for even a tiny file.
            columns: Any = np.loadtxt(io.BytesIO(rows), delimiter=",", comments=None, ndmin=2, unpack=True)
        else:
            # Its fast conversion is exact for up to 15 characters, with no exponent or a small one such as e-05.
            digits = re.sub(rb"e-0\d\b", b"0000", rows).translate(_AS_ZEROS)
            precision = "round_trip" if b"0" * 16 in digits or (b"e" in digits and b"0e" in digits) else "high"
            columns = [cells.to_numpy() for _, cells in tables.parse(rows, heading, float_precision=precision).items()]
        found = {name: column for name, column in zip(heading.names, columns, strict=True) if name}
        if all(found[name].dtype.kind in _KINDS[name] for name in COLUMNS):
            lengths = found["l"]
            if ((lengths >= 0) & (lengths < 2**53) & (lengths == np.floor(lengths)) & np.isfinite(found["t"])).all():
                core = {name: found[name].astype(_TYPES[name]) for name in COLUMNS}
                return core | {n: _extra(c, ".") if c.dtype == object else c for n, c in found.items() if n not in core}
    return None


def _core(name: str, cells: Mapping[int, str], mark: str | None, path: Path) -> np.ndarray:
    """Read the column `r`, `l` or `t` from each line's cell."""
    values = []
    for number, cell in cells.items():
        values.append(value := tables.read_number(cell, mark, name, path, number))
        if name != "r" and not (math.isfinite(value) if name == "t" else 0 <= value < 2**53 and value % 1 == 0):
            unit = "seconds" if name == "t" else "steps"
            raise fault(path, number, f"{name} is {cell.strip()!r}, which is not a number of {unit}")
    return np.array(values, _TYPES[name])


def _extra(cells: Any, mark: str | None) -> np.ndarray:
    """Give each cell its value. Cells such as 1,5 are numbers only if all the others in the column are."""
    pd = require("pandas", "logs")
    codes, distinct = pd.factorize(np.asarray(cells, object))
    spellings = list(map(str, distinct))
    values = [decode_cell(cell) if cell else None for cell in spellings]
    found = ({n for key, n in readings(cell).items() if mark in (key, None)} if cell else {None} for cell in spellings)
    if mark != "." or str in map(type, values):
        with suppress(ValueError):  # A cell has no reading, or two.
            values = [value if value == number else number for value, (number,) in zip(values, found, strict=True)]
    return pd.Series(values).to_numpy()[codes]


def _read_json_lines(text: str, path: Path) -> Log:
    """Read the first format of OpenAI Baselines: a header object, then one object per episode."""
    header, rows, torn = dict[str, Any](), {}, False
    for number, (line, end) in enumerate(tables.LINE.findall(text), 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and "t_start" in record and not header:
            header = _read_header(line, path, number)
        elif isinstance(record, dict) and set(COLUMNS) <= set(record):
            rows[number] = record
        elif line.strip(" \t\0\x1a") and not (torn := record is None and not end):
            raise fault(path, number, f"expected an object with the keys r, l and t, as JSON, but found {line[:60]!r}")
    columns = {name: _core(name, {n: str(row[name]) for n, row in rows.items()}, ".", path) for name in COLUMNS}
    extras = dict.fromkeys(key for row in rows.values() for key in row if key not in COLUMNS)
    return Log(header, columns | {key: [row.get(key) for row in rows.values()] for key in extras}, torn)
