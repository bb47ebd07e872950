"""Reading one Monitor log into columns, whichever library wrote it and whichever program saved it last."""

from __future__ import annotations

import codecs
import json
import re
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from envkit.logs.format import COLUMNS
from envkit.logs.headers import checked_header, fault, read_header, read_heading
from envkit.logs.rows import core_columns, core_value, read_rows

_LINE = re.compile(rb"([^\r\n]*)(\r*\n|\r|\Z)")
_LINES_ABOVE_HEADING = 50


@dataclass
class Log:
    """One file's JSON header, and its columns. `t` counts from the header's `t_start`."""

    header: dict[str, Any]
    columns: dict[str, Any] = field(default_factory=lambda: core_columns([]))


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
            header = header or (read_header(line, path, number) if match[2] else {})
        elif heading := read_heading(line, path, number):
            return Log(header, read_rows(data[match.end() :], heading, header, path))
        elif line.strip() and stray is None and (match[2] or not _starts_a_header(line)):
            stray = number, line
    if stray is not None:
        raise fault(path, stray[0], f"expected the column names r,l,t but found {stray[1][:60]!r}")
    return Log(header)


def _as_utf8(data: bytes, path: Path) -> bytes:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise fault(path, 1, "this is a workbook or an archive; save or unpack it as CSV")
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


def _starts_a_header(line: str) -> bool:
    """Tell whether a last line with no line end can be the start of either header line."""
    return line.lstrip('"')[:1] in "#" or "rlt".startswith(re.sub(r"\W", "", line))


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
            raise fault(path, number, f"expected one JSON object a line ({getattr(error, 'msg', error)})") from None
        if isinstance(record, dict) and "t_start" in record and not header:
            header = checked_header(record, path, number)
        elif isinstance(record, dict) and set(COLUMNS) <= set(record):
            values.append([core_value(name, str(record[name]), ".", path, number) for name in COLUMNS])
            records.append(record)
        else:
            raise fault(path, number, "expected an object with the keys r, l and t")
    extras = dict.fromkeys(key for record in records for key in record if key not in COLUMNS)
    return Log(header, core_columns(values) | {key: [record.get(key) for record in records] for key in extras})
