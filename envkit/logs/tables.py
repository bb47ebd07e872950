"""Reading a CSV file as text cells with their line numbers, whichever program saved it last."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from envkit.extras import require
from envkit.logs.format import decode_cell

if TYPE_CHECKING:
    import pandas

DELIMITERS = ",;\t| "
LINE = re.compile(r"([^\r\n]*)(\r*\n|\r|\Z)")
LINE_END = re.compile(r"\r*\n|\r")

_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+[\d,.])")
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252", "latin_1"]


class Heading(NamedTuple):
    """The column names (empty for a column with none), and whether spaces follow the delimiter."""

    names: list[str]
    delimiter: str
    padded: bool
    line: int


def fault(path: Path, line: int, cause: str) -> ValueError:
    """The error for a file that cannot be read."""
    return ValueError(f"{path}, line {line}: {cause}.")


def decode(data: bytes, path: Path) -> str:
    """Return a file's text, with a warning if it is not Unicode."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise fault(path, 1, "this is a workbook or an archive; save or unpack it as CSV")
    from_bytes = require("charset_normalizer", "logs").from_bytes
    matches = from_bytes(data, steps=1, chunk_size=64, threshold=100, cp_isolation=_ENCODINGS)
    # They are ranked by how much they look like prose. A table is none, so valid UTF-8 goes first.
    found = min(matches, key=lambda match: match.encoding != "utf_8" or b"\0" in data[:64])
    text = str(found).lstrip("\ufeff")
    if not found.encoding.startswith("utf") and (odd := re.search(r"[^\0-\x7f]", text)):
        line = len(LINE_END.findall(text, 0, odd.start())) + 1
        warnings.warn(f"{path}, line {line}: not UTF-8, so text is read as {found.encoding}.", stacklevel=5)
    return text


def read_heading(
    line: str, number: int, path: Path, columns: Callable[[list[str]], list[str] | None]
) -> Heading | None:
    """Return the heading, if this line is one. `columns` gives the names for its cells, or None for another line."""
    for delimiter in DELIMITERS:
        if names := columns([str(decode_cell(c)) if c[:1] == "'" else c.strip() for c in split(line, delimiter)]):
            for name in filter(None, names):
                if names.count(name) > 1:
                    raise fault(path, number, f"two columns are named {name!r}; rename or delete one")
            padded = delimiter == " " or f"{delimiter} " in re.sub(r'"[^"]*"', "_", line.rstrip())
            return Heading(names, delimiter, padded, number)
    return None


def split(line: str, delimiter: str) -> list[str]:
    """Return one line's cells."""
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # Far too long, or binary.
        return []


def read_cells(text: str, heading: Heading, path: Path) -> tuple[pandas.DataFrame, dict[int, str]]:
    """Parse what stands below the heading into text cells, by line number and column name, and remarks by line number.

    A remark starts with `#`, but a spreadsheet's #VALUE!, #N/A or #### is none. Empty rows and repeated headings go.
    """
    pd, names, delimiter = require("pandas", "logs"), heading.names, heading.delimiter
    blanks = dict.fromkeys(map(ord, f' \t\0\x1a\ufeff\u00a0"{delimiter}'))
    quoted = rf'(?<![^{delimiter}\r\n]){" *" * heading.padded}"[^"]*(?:""[^"]*)*"'
    rows, remarks, number, repeated = {}, {}, heading.line + 1, "".join(names).lower().translate(blanks)
    for row in re.findall(rf"((?:{quoted}|[\w.]+|[^\r\n])*)(?:\r*\n|\r|\Z)", text):
        if _REMARK.match(bare := row.translate(blanks)):
            remarks[number] = row
        elif bare.lower() not in ("", repeated):
            rows[number] = row
            if row.count(delimiter) >= len(names) and "".join((cells := split(row, delimiter))[len(names) :]).strip():
                raise fault(path, number, f"{len(cells)} cells stand under {len(names)} column names")
        number += 1 + len(LINE_END.findall(row))
    # The first line sets the table's width. pandas would end a cell at a NUL.
    text = "\n".join([delimiter.join(map(str, range(len(names)))), *rows.values()]).replace("\0", "\\x00")
    options = {"sep": delimiter, "skipinitialspace": heading.padded, "index_col": False, "na_filter": False}
    try:
        table = pd.read_csv(io.StringIO(text), usecols=[i for i, n in enumerate(names) if n], dtype=object, **options)
    except pd.errors.ParserError:
        raise fault(path, max(n for n, row in rows.items() if '"' in row), "a quote opens and never closes") from None
    return table.set_axis(list(rows)).set_axis([name for name in names if name], axis=1), remarks
