"""Reading the rows of a CSV log: a fast path for rows as programs write them, and a careful one for the rest."""

from __future__ import annotations

import csv
import io
import math
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from envkit.extras import require
from envkit.logs.format import COLUMNS, decode_cell, hides_rows, whole_length
from envkit.logs.headers import Heading, fault, read_header
from envkit.logs.numbers import decimal_mark, read_number, readings

_TYPES = {"r": np.float64, "l": np.int64, "t": np.float64}
_LINE_END = re.compile(rb"\r*\n|\r")
_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+[\d,.])")  # But not a spreadsheet's #VALUE!, #N/A or ####.


def read_rows(rows: bytes, heading: Heading, header: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return an array for each named column, from the bytes below the heading, less a torn last row."""
    names = heading.names[: 1 + max(i for i, name in enumerate(heading.names) if name)]
    whole = whole_length(rows, names, heading.delimiter)
    cause = None
    if hides_rows(rows[whole:]):
        cause = "a quote opens and never closes"
    elif names[-1] in ("r", "l") and rows[:whole][-1:] not in b"\r\n":
        cause = f"the file stops in column {names[-1]}, which may be cut; if it is not, add a line end"
    if cause:
        raise fault(path, heading.line + 1 + len(_LINE_END.findall(rows, 0, whole)), cause)
    plain = heading.delimiter == "," and all(heading.names) and not heading.padded
    columns = _plain_rows(rows[:whole], names) if plain else None
    return columns or _saved_rows(rows[:whole], heading, header, path)


def core_value(name: str, cell: str, mark: str | None, path: Path, line: int) -> float:
    """Read one cell of `r`, `l` or `t`."""
    try:
        value = read_number(cell, mark)
    except ValueError as error:
        raise fault(path, line, f"{name} {error}") from None
    if name == "l" and not (0 <= value < 2**53 and value.is_integer()):
        raise fault(path, line, f"l is {cell.strip()!r}, which is not a number of steps")
    if name == "t" and not math.isfinite(value):
        raise fault(path, line, f"t is {cell.strip()!r}, which is not a number of seconds")
    return value


def core_columns(values: list[list[float]]) -> dict[str, Any]:
    """Turn rows of `r`, `l` and `t` into columns."""
    table = np.array(values, np.float64).reshape(-1, len(COLUMNS))
    return {name: table[:, i].astype(_TYPES[name]) for i, name in enumerate(COLUMNS)}


def _plain_rows(rows: bytes, names: list[str]) -> dict[str, Any] | None:
    """Return None wherever `_saved_rows` has to look."""
    quote = '"' if b'"' in rows else None
    # Extra columns are tried as the kind of number that the first row has, which is much faster than text.
    first = dict(zip(names, map(decode_cell, io.BytesIO(rows).readline().decode().split(",")), strict=False))
    guesses = {name: {int: np.int64, float: np.float64}.get(type(cell), object) for name, cell in first.items()}
    for types in (guesses | _TYPES, _TYPES) if len(names) > len(COLUMNS) else (_TYPES,):
        dtype = [(name, types.get(name, object)) for name in names]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")  # NumPy 1 only warns when it cuts 1.5 down to an integer.
                # Unlike pandas' fast parser, this one gives back the very float that was written.
                table = np.loadtxt(io.BytesIO(rows), dtype, None, ",", quotechar=quote, ndmin=1, encoding="utf-8")
        except (ValueError, Warning):
            continue
        if (table["l"] >= 0).all() and np.isfinite(table["t"]).all():
            return {n: _extra_column(table[n], ".") if kind is object else table[n].copy() for n, kind in dtype}
    return None


def _extra_column(cells: Any, mark: str | None) -> np.ndarray:
    """Give each cell its value. Cells such as 1,5 are numbers only if all the others in the column are."""
    pd = require("pandas", "logs")
    codes, spellings = pd.factorize(np.asarray(cells, object))
    values = [decode_cell(cell) if cell else None for cell in spellings]
    if mark != "." or str in map(type, values):
        numbers = list(values)
        for i, cell in enumerate(spellings):
            found = readings(cell)
            if cell and not (found.keys() & {mark} or (mark is None and len(set(found.values())) == 1)):
                break
            if cell and (number := read_number(cell, mark)) != values[i]:
                numbers[i] = number
        else:
            values = numbers
    return pd.Series(values).to_numpy()[codes]


def _saved_rows(rows: bytes, heading: Heading, header: dict[str, Any], path: Path) -> dict[str, Any]:
    names = heading.names
    lines = re.findall(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+", rows.decode())
    reader = csv.reader(lines, delimiter=heading.delimiter, skipinitialspace=heading.padded)
    repeated_heading = [name.lower() for name in names if name]
    records, numbers, shifts = [], [], []
    shift, done = 0.0, 0
    try:
        for cells in reader:
            line, number, done = lines[done], heading.line + 1 + done, reader.line_num
            filled = [text.lower() for cell in cells if (text := cell.strip(" \t\0\x1a\ufeff\u00a0"))]
            if filled and filled[0].startswith(("#{", "# {")):  # Logs joined end to end: the clock starts again.
                t_start = read_header(line.rstrip("\r\n"), path, number)["t_start"]
                shift = t_start - header.setdefault("t_start", t_start)
            elif filled and filled != repeated_heading and not _REMARK.match("".join(cells).lstrip()):
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise fault(path, number, f"{len(cells)} cells stand under {len(names)} column names")
                records.append(cells + [""] * (len(names) - len(cells)))
                numbers.append(number)
                shifts.append(shift)
    except csv.Error as error:
        raise fault(path, heading.line + 1 + done, str(error)) from None

    cells_of = {name: [record[i] for record in records] for i, name in enumerate(names) if name}
    mark = decimal_mark({cell for name in COLUMNS for cell in cells_of[name]}, heading.delimiter)
    columns = core_columns(
        [[core_value(name, cells_of[name][i], mark, path, line) for name in COLUMNS] for i, line in enumerate(numbers)]
    )
    columns["t"] += shifts
    return columns | {name: _extra_column(cells, mark) for name, cells in cells_of.items() if name not in COLUMNS}
