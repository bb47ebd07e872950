"""Reading one Monitor log into columns, whichever library wrote it and whichever program saved it last."""

from __future__ import annotations

import codecs
import csv
import io
import json
import math
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from envkit.logs.format import COLUMNS, check_version, decode_cell, hides_rows, whole_length
from envkit.logs.numbers import decimal_mark, read_number

_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r|\Z)")
_LINE_END = re.compile(rb"\r*\n|\r")
_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+[\d,.])")  # But not a spreadsheet's #VALUE!, #N/A or ####.
_DELIMITERS = ",;\t| "
_LINES_ABOVE_HEADING = 50
_TYPES = {"r": np.float64, "l": np.int64, "t": np.float64}


@dataclass
class Log:
    """One file's JSON header, and its columns. `t` counts from the header's `t_start`."""

    header: dict[str, Any]
    columns: dict[str, Any] = field(default_factory=lambda: {name: np.empty(0, _TYPES[name]) for name in COLUMNS})


def read_log(path: Path) -> Log:
    """Read a CSV or JSON-lines log, less a torn last row. A fault is a ValueError naming the file and the line."""
    data = _as_utf8(path.read_bytes(), path)
    if path.suffix.lower() in (".json", ".jsonl"):
        return _read_json_lines(data, path)
    header: dict[str, Any] = {}
    stray = None
    for number, match in zip(range(1, _LINES_ABOVE_HEADING), _LINE.finditer(data), strict=False):
        line = match[1].decode().strip("\0")
        if "t_start" in line and "{" in line:
            header = header or (_read_header(line, path, number) if match[2] else {})
        elif heading := _read_heading(line, path, number):
            return Log(header, _read_rows(data[match.end() :], *heading, header, path, number + 1))
        elif line.strip() and stray is None and (match[2] or not _starts_a_header(line)):
            stray = number, line
    if stray is not None:
        raise _fault(path, stray[0], f"expected the column names r,l,t but found {stray[1][:60]!r}")
    return Log(header)


def _fault(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}.")


def _as_utf8(data: bytes, path: Path) -> bytes:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise _fault(path, 1, "this is a workbook or an archive; save or unpack it as CSV")
    encoding = json.detect_encoding(data) if data[:4].strip(b"\0") else "utf-8"  # By the byte-order mark or the zeros.
    if encoding == "utf-8" and data.isascii():
        return data
    try:  # An incremental decoder holds back a character that was cut in two.
        text = codecs.getincrementaldecoder(encoding)().decode(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        warnings.warn(f"{path}, line {line}: not UTF-8, so text is read as Windows-1252.", stacklevel=4)
        text = data.decode("cp1252", "replace")
    return text.lstrip("\ufeff").encode()


def _split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _starts_a_header(line: str) -> bool:
    """Tell whether a last line with no line end can be the start of either header line."""
    return line.lstrip('"')[:1] in "#" or "rlt".startswith(re.sub(r"\W", "", line))


def _read_header(line: str, path: Path, number: int) -> dict[str, Any]:
    """Parse the JSON line, which a spreadsheet splits at its commas, quotes and pads."""
    spellings = [line, *(",".join(_split(line, delimiter)) for delimiter in _DELIMITERS)]
    for text in spellings + [line.replace(delimiter, ",") for delimiter in ";\t|"]:
        try:
            header = json.loads(text[text.find("{") : text.rfind("}") + 1])
        except ValueError:
            continue
        return _checked_header(header, path, number)
    raise _fault(path, number, "the header is not JSON; repair it or delete the line")


def _checked_header(header: dict[str, Any], path: Path, number: int) -> dict[str, Any]:
    check_version(header, path)
    t_start = header.get("t_start")
    if not isinstance(t_start, int | float) or not math.isfinite(t_start):
        raise _fault(path, number, f"t_start must be a number of seconds, not {t_start!r}")
    return header


def _read_heading(line: str, path: Path, number: int) -> tuple[list[str], str] | None:
    """Return the column names and the delimiter, if this line has them."""
    for delimiter in _DELIMITERS if len(line) < csv.field_size_limit() else "":
        names = [str(decode_cell(cell)) if cell[:1] == "'" else cell.strip() for cell in _split(line, delimiter)]
        names = [name.lower() if name.lower() in COLUMNS and name.lower() not in names else name for name in names]
        if set(COLUMNS) <= set(names):
            for name in filter(None, names):
                if names.count(name) > 1:
                    raise _fault(path, number, f"two columns are named {name!r}; rename or delete one")
            return names, delimiter
    return None


def _read_rows(
    rows: bytes, names: list[str], delimiter: str, header: dict[str, Any], path: Path, first_line: int
) -> dict[str, Any]:
    last = max(i for i, name in enumerate(names) if name)
    whole = whole_length(rows, names[: last + 1], delimiter)
    if hides_rows(rows[whole:]):
        raise _fault(path, first_line + len(_LINE_END.findall(rows, 0, whole)), "a quote opens and never closes")
    rows = rows[:whole]
    if names[last] in ("r", "l") and rows[-1:] not in b"\r\n":
        line = first_line + len(_LINE_END.findall(rows))
        raise _fault(path, line, f"the file stops in column {names[last]}, which may be cut; if not, add a line end")
    columns = _read_plain_rows(rows, names) if delimiter == "," and all(names) else None
    return columns or _read_saved_rows(rows, names, delimiter, header, path, first_line)


def _read_plain_rows(rows: bytes, names: list[str]) -> dict[str, Any] | None:
    """The fast path, for rows as programs write them. It returns None where `_read_saved_rows` has to look."""
    if not rows or rows.isspace():
        return None
    dtype = [(name, _TYPES.get(name, object)) for name in names]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # NumPy 1 only warns when it cuts 1.5 down to an integer.
            # Unlike pandas' fast parser, this one gives back the very float that was written.
            table = np.loadtxt(io.BytesIO(rows), dtype, None, ",", quotechar='"', ndmin=1, encoding="utf-8")
    except (ValueError, Warning):
        return None
    if (table["l"] < 0).any() or not np.isfinite(table["t"]).all():
        return None
    return {name: table[name] if name in COLUMNS else _extra_column(table[name].tolist()) for name in names}


def _extra_column(cells: list[str]) -> list[Any]:
    values = {cell: decode_cell(cell) if cell else None for cell in set(cells)}
    return [values[cell] for cell in cells]


def _read_saved_rows(
    rows: bytes, names: list[str], delimiter: str, header: dict[str, Any], path: Path, first_line: int
) -> dict[str, Any]:
    lines = re.findall(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+", rows.decode())
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == " ")
    records, numbers, shifts = [], [], []
    shift, done = 0.0, 0
    try:
        for cells in reader:
            line, number, done = lines[done], first_line + done, reader.line_num
            text = "".join(cells).strip(" \t\0\x1a\ufeff\u00a0")
            if text.startswith(("#{", "# {")):  # Logs joined end to end: the clock starts again.
                t_start = _read_header(line.rstrip("\r\n"), path, number)["t_start"]
                shift = t_start - header.setdefault("t_start", t_start)
            elif text and not _REMARK.match(text) and not _is_heading(cells, names):
                if any(cell.strip() for cell in cells[len(names) :]):
                    raise _fault(path, number, f"{len(cells)} cells stand under {len(names)} column names")
                records.append(cells + [""] * (len(names) - len(cells)))
                numbers.append(number)
                shifts.append(shift)
    except csv.Error as error:
        raise _fault(path, first_line + done, str(error)) from None

    cells_of = {name: [record[i] for record in records] for i, name in enumerate(names) if name}
    mark = decimal_mark({cell for name in COLUMNS for cell in cells_of[name]}, delimiter)
    values = [
        [_core_value(name, cells_of[name][row], mark, path, number) for name in COLUMNS]
        for row, number in enumerate(numbers)
    ]
    columns: dict[str, Any] = _core_columns(values)
    columns["t"] += shifts
    for name, cells in cells_of.items():
        if name not in COLUMNS:
            columns[name] = _saved_extra_column(cells, mark, delimiter)
    return columns


def _is_heading(cells: list[str], names: list[str]) -> bool:
    return [cell.strip().lower() for cell in cells if cell.strip()] == [name.lower() for name in names if name]


def _saved_extra_column(cells: list[str], mark: str | None, delimiter: str) -> list[Any]:
    """Like `_extra_column`, but a column of numbers follows the file's decimal comma."""
    if mark == "," or delimiter != ",":
        try:
            if not any(cell.startswith("'") or re.fullmatch(r"\s*\(.*", cell) for cell in cells):
                values = [read_number(cell, mark) if cell.strip() else None for cell in cells]
                if any(value != plain for value, plain in zip(values, _extra_column(cells), strict=True)):
                    return values
        except ValueError:
            pass  # Text.
    return _extra_column(cells)


def _core_value(name: str, cell: str, mark: str | None, path: Path, line: int) -> float:
    try:
        value = read_number(cell, mark)
    except ValueError as error:
        raise _fault(path, line, f"{name} {error}") from None
    if name == "l" and not (0 <= value < 2**53 and value.is_integer()):
        raise _fault(path, line, f"l is {cell.strip()!r}, which is not a number of steps")
    if name == "t" and not math.isfinite(value):
        raise _fault(path, line, f"t is {cell.strip()!r}, which is not a number of seconds")
    return value


def _core_columns(values: list[list[float]]) -> dict[str, Any]:
    table = np.array(values, np.float64).reshape(-1, len(COLUMNS))
    return {name: table[:, i].astype(_TYPES[name]) for i, name in enumerate(COLUMNS)}


def _read_json_lines(data: bytes, path: Path) -> Log:
    """Read the first format of OpenAI Baselines: a header object, then one object per episode."""
    header: dict[str, Any] = {}
    records, values = [], []
    for number, match in enumerate(_LINE.finditer(data), 1):
        if not match[1].strip(b" \t\0\x1a"):
            continue
        try:
            record = json.loads(match[1])
        except ValueError as error:
            if not match[2]:
                break  # Torn.
            raise _fault(path, number, f"expected one JSON object a line ({getattr(error, 'msg', error)})") from None
        if isinstance(record, dict) and "t_start" in record and not header:
            header = _checked_header(record, path, number)
        elif isinstance(record, dict) and set(COLUMNS) <= set(record):
            values.append([_core_value(name, str(record[name]), ".", path, number) for name in COLUMNS])
            records.append(record)
        else:
            raise _fault(path, number, "expected an object with the keys r, l and t")
    extras = dict.fromkeys(key for record in records for key in record if key not in COLUMNS)
    return Log(header, _core_columns(values) | {key: [record.get(key) for record in records] for key in extras})
