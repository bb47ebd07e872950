"""Reading one Monitor log into columns, whichever library wrote it."""

import io
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from envkit.extras import require
from envkit.logs import tables
from envkit.logs.format import COLUMNS, decode_cell, fault, hides_rows, parse_header, readings, whole_length

_TYPES = {"r": np.float64, "l": np.int64, "t": np.float64}
_TORN_TOP = re.compile(r'"?#.*|\W*r\W*l?\W*t?\W*|.{1,3}|\0+')  # The start of a header or of a heading.
_NO_LOGS = {
    **dict.fromkeys((".npz", ".npy"), "NumPy data, not a Monitor log; read it with numpy.load"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a workbook; save it as CSV"),
    **dict.fromkeys((".zip", ".gz"), "an archive; unpack it"),
}


class Log(NamedTuple):
    """The episodes of one env under one JSON header. `t` counts from its `t_start`. A `torn` last row is left out."""

    path: Path
    header: dict[str, Any]
    columns: dict[str, np.ndarray]
    torn: bool = False

    def part(self, rows: np.ndarray, header: dict[str, Any]) -> "Log":
        return self._replace(header=header, columns={name: cells[rows] for name, cells in self.columns.items()})


def read_log(path: Path) -> list[Log]:
    """Read a CSV or JSON-lines file. It gives several logs if it was joined from some, or holds several tasks."""
    if kind := _NO_LOGS.get(path.suffix.lower()):
        raise ValueError(f"{path} is {kind}.")
    logs = (_read_json_lines if path.suffix.lower() in (".json", ".jsonl") else _read_csv)(tables.read_text(path), path)
    log, ids = logs[0], logs[0].columns.get("env_id", ())
    if len(logs) == 1 and not log.header.get("env_id") and set(map(type, ids)) == {str}:
        return [log.part(np.equal(ids, each), {**log.header, "env_id": each}) for each in dict.fromkeys(ids)]
    return logs


def _read_csv(text: str, path: Path) -> list[Log]:
    heading, header = tables.find_heading(text, path, _column_names), dict[str, Any]()
    for number, (line, end) in enumerate(tables.LINE.findall(text[: heading.end if heading else 10_000]), 1):
        if end and "t_start" in line and "{" in line:
            header = header or _read_header(line, path, number)
        elif not heading and line.strip() and (end or not _TORN_TOP.fullmatch(line)):
            binary = "NUL bytes, as in a workbook or in UTF-16 without its mark; save it as UTF-8 CSV" * ("\0" in text)
            raise fault(path, number, f"expected the column names r,l,t but found {binary or repr(line[:60])}")
    if not heading:
        return [Log(path, header, {name: np.empty(0, kind) for name, kind in _TYPES.items()})]

    names = heading.names[: 1 + max(i for i, name in enumerate(heading.names) if name)]
    whole = whole_length(rows := text[heading.end :].encode(), names, heading.delimiter)
    rows, torn = rows[:whole], rows[whole:]
    if hides_rows(torn) or (names[-1] in ("r", "l") and rows[-1:] not in b"\r\n"):
        cut = f"the file stops in column {names[-1]}, which may be cut; if it is not, add a line end"
        number = heading.line + 1 + sum(bool(end) for _, end in tables.LINE.findall(rows.decode()))
        raise fault(path, number, "a quote opens and never closes" if torn else cut)
    if columns := _as_written(rows, heading):
        return [Log(path, header, columns, bool(torn))]

    cells, remarks = tables.read_cells(rows.decode(), heading, path)
    mark = tables.decimal_mark({cell for name in COLUMNS for cell in cells[name].values()}, heading.delimiter)
    columns = {n: _core(n, c, mark, path) if n in COLUMNS else _extra([*c.values()], mark) for n, c in cells.items()}
    later = {n: _read_header(remark, path, n) for n, remark in remarks.items() if re.match(r"\W*# ?\{", remark)}
    log, parts = Log(path, header, columns, bool(torn)), np.searchsorted([*later], [*cells["r"]])
    return [log.part(parts == index, each) for index, each in enumerate([header, *later.values()])]


def _column_names(cells: list[str]) -> list[str] | None:
    names = [name.lower() if name.lower() in COLUMNS and name.lower() not in cells else name for name in cells]
    return names if set(COLUMNS) <= set(names) else None


def _read_header(line: str, path: Path, number: int) -> dict[str, Any]:
    """Parse the JSON line, which a spreadsheet splits at its commas, quotes and pads."""
    for delimiter in tables.DELIMITERS:
        for text in (line, ",".join(tables.split(line, delimiter)), line.replace(delimiter, ",")):
            if header := parse_header(text[text.find("{") : text.rfind("}") + 1], path, number):
                return header
    raise fault(path, number, "the header is not JSON with a t_start in seconds; repair it or delete the line")


def _as_written(rows: bytes, heading: tables.Heading) -> dict[str, np.ndarray] | None:
    """Parse all the rows at once, if they are as a Monitor wrote them. Otherwise return None."""
    if heading.delimiter != "," or heading.padded or not all(heading.names) or not rows.strip() or b"\0" in rows:
        return None
    first = zip(heading.names, tables.split(rows[:9999].splitlines()[0].decode("latin-1"), ","), strict=False)
    numeric = {name: kind for name, cell in first if (kind := type(decode_cell(cell))) in (int, float)}
    for kinds in (numeric | _TYPES, dict.fromkeys(COLUMNS, float)):  # A column may not go on as it begins.
        fields = [(name, kinds.get(name, object)) for name in heading.names]
        with suppress(ValueError, Warning), warnings.catch_warnings():
            warnings.simplefilter("error")  # An older NumPy only warns as it cuts 7.5 to an integer.
            table = np.loadtxt(io.BytesIO(rows), fields, None, ",", ndmin=1, encoding="utf-8", quotechar='"')
            if (_is_length(table["l"]) & np.isfinite(table["t"])).all():
                numbers = {name: table[name].astype(_TYPES.get(name, kind)) for name, kind in kinds.items()}
                return {name: numbers[name] if name in kinds else _extra(table[name], ".") for name in heading.names}
    return None


def _is_length(value: Any) -> Any:
    return (value >= 0) & (value < 2**53) & (value == np.floor(value))


def _core(name: str, cells: Mapping[int, str], mark: str | None, path: Path) -> np.ndarray:
    """Read the column `r`, `l` or `t` from each line's cell."""
    values = np.array([tables.read_number(cell, mark, name, path, number) for number, cell in cells.items()])
    if name != "r" and not (valid := np.isfinite(values) if name == "t" else _is_length(values)).all():
        number, unit = [*cells][valid.argmin()], "seconds" if name == "t" else "steps"
        raise fault(path, number, f"{name} is {cells[number].strip()!r}, which is not a number of {unit}")
    return values.astype(_TYPES[name])


def _extra(cells: Sequence[str] | np.ndarray, mark: str | None) -> np.ndarray:
    """Give each cell its value. Cells such as 1,5 are numbers only if all the others in the column are."""
    pd = require("pandas", "logs")
    codes, spellings = pd.factorize(np.asarray(cells, object))
    values = [decode_cell(cell) if cell else None for cell in spellings]
    found = ({n for key, n in readings(cell).items() if mark in (key, None)} if cell else {None} for cell in spellings)
    if mark != "." or str in map(type, values):
        with suppress(ValueError):  # A cell has no reading, or two.
            values = [value if value == number else number for value, (number,) in zip(values, found, strict=True)]
    return pd.Series(values).to_numpy()[codes]


def _read_json_lines(text: str, path: Path) -> list[Log]:
    """Read the first format of OpenAI Baselines: a header object, then one object per episode."""
    header, rows, torn = dict[str, Any](), {}, False
    for number, (line, end) in enumerate(tables.LINE.findall(text), 1):
        record = None
        with suppress(ValueError):
            record = json.loads(line)
        if isinstance(record, dict) and "t_start" in record and not header:
            header = _read_header(line, path, number)
        elif isinstance(record, dict) and set(COLUMNS) <= set(record):
            rows[number] = record
        elif line.strip(" \t\0\x1a") and not (torn := record is None and not end):
            raise fault(path, number, f"expected an object with the keys r, l and t, as JSON, but found {line[:60]!r}")
    columns = {name: _core(name, {n: str(row[name]) for n, row in rows.items()}, ".", path) for name in COLUMNS}
    extras = require("pandas", "logs").DataFrame([*rows.values()]).items()
    return [Log(path, header, {name: cells.to_numpy() for name, cells in extras} | columns, torn)]
