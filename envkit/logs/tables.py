"""Reading a CSV file's text, heading, cells and numbers, whichever program saved it last."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from envkit.extras import require
from envkit.logs.format import decode_cell, readings

DELIMITERS = ",;\t| "
LINE = re.compile(r"([^\r\n]*)(\r*\n|\r|\Z)")
LINE_END = re.compile(r"\r*\n|\r")

_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+[\d,.])")  # But not a spreadsheet's #VALUE!, #N/A or ####.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252", "latin_1"]
# A table is no prose. So rule out no encoding as messy, guess no language, and rank those that can decode the whole
# file by its first 32 bytes, which in a log are always ASCII.
_NO_PROSE = {"threshold": 99, "language_threshold": 99, "steps": 1, "chunk_size": 32, "preemptive_behaviour": False}


class Heading(NamedTuple):
    """The column names (empty for a column with none), whether spaces follow the delimiter, and where the line is."""

    names: list[str]
    delimiter: str
    padded: bool
    line: int
    end: int


def fault(path: Path, line: int, cause: str) -> ValueError:
    """The error for a file that cannot be read."""
    return ValueError(f"{path}, line {line}: {cause}.")


def read_text(path: Path) -> str:
    """Return a file's text, with a warning if it is not Unicode."""
    data, from_bytes = path.read_bytes(), require("charset_normalizer", "logs").from_bytes
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise fault(path, 1, "this is a workbook or an archive; save or unpack it as CSV")
    whole = data.rstrip(bytes(range(128, 256))).ljust(len(data))  # A torn row may end in half a character.
    encoding = from_bytes(whole, cp_isolation=_ENCODINGS, **_NO_PROSE).best().encoding
    text = data.decode(encoding, "ignore").lstrip("\ufeff").rstrip("\0")
    if not encoding.startswith("utf"):
        line = len(LINE_END.split(re.split(r"[^\0-\x7f]", text, maxsplit=1)[0]))
        warnings.warn(f"{path}, line {line}: not UTF-8, so text is read as {encoding}.", stacklevel=4)
    return text


def find_heading(text: str, path: Path, columns: Callable[[list[str]], list[str] | None]) -> Heading | None:
    """Look in the first lines for the heading. `columns` gives the names for its cells, or None for another line."""
    for number, line in zip(range(1, 50), LINE.finditer(text), strict=False):
        for delimiter in DELIMITERS:
            if names := columns([decode_cell(c) if c[:1] == "'" else c.strip() for c in split(line[1], delimiter)]):
                if twice := [name for name in names if name and names.count(name) > 1]:
                    raise fault(path, number, f"two columns are named {twice[0]!r}; rename or delete one")
                padded = delimiter == " " or f"{delimiter} " in re.sub(r'"[^"]*"', "_", line[1].rstrip())
                return Heading(names, delimiter, padded, number, line.end())
    return None


def split(line: str, delimiter: str) -> list[str]:
    """Return one line's cells, as far as the csv module's limit on their size allows."""
    return next(csv.reader([line[:100_000].replace("\0", "")], delimiter=delimiter, skipinitialspace=True), [])


def parse(rows: bytes, heading: Heading, **options: Any) -> Any:
    """Return the rows as a DataFrame. No cell counts as missing, and a NUL, where pandas would stop, is spelled out."""
    options |= {"sep": heading.delimiter, "skipinitialspace": heading.padded, "skip_blank_lines": False}
    source = io.BytesIO(rows.replace(b"\0", rb"\x00"))
    return require("pandas", "logs").read_csv(source, header=None, na_filter=False, low_memory=False, **options)


def read_cells(text: str, heading: Heading, path: Path) -> tuple[Any, dict[int, str]]:
    """Return a DataFrame of text cells and the `#` remarks, both by line. Empty rows and repeated headings go."""
    names, delimiter, number = heading.names, heading.delimiter, heading.line + 1
    blanks = dict.fromkeys(map(ord, f' \t\0\x1a\ufeff\u00a0"{delimiter}'))
    quoted = rf'(?<![^{delimiter}\r\n]){" *" * heading.padded}"[^"]*(?:""[^"]*)*"'
    rows, remarks, empty = {}, {}, ("", "".join(names).lower().translate(blanks))
    for row in re.findall(rf"((?:{quoted}|[\w.]+|[^\r\n])*)(?:\r*\n|\r|\Z)", text):
        if _REMARK.match(bare := row.translate(blanks)):
            remarks[number] = row
        elif bare.lower() not in empty:
            rows[number] = row
            if row.count(delimiter) >= len(names) and "".join((cells := split(row, delimiter))[len(names) :]).strip():
                raise fault(path, number, f"{len(cells)} cells stand under {len(names)} column names")
        number += 1 + len(LINE_END.findall(row))
    named = {index: name for index, name in enumerate(names) if name}
    text = "\n".join([f"_{delimiter}" * len(names), *rows.values()])  # The first line sets the table's width.
    try:
        table = parse(text.encode(), heading, dtype=object, usecols=list(named))
    except ValueError:
        raise fault(path, max(n for n, row in rows.items() if '"' in row), "a quote opens and never closes") from None
    return table[1:].set_axis(list(rows)).rename(columns=named), remarks


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark that the cells prove, or None if they prove neither or both. Commas default to points."""
    proven = {min(found) for cell in cells if not cell.isdigit() and len(found := readings(cell)) == 1}
    return proven.pop() if len(proven) == 1 else "." if not proven and delimiter == "," else None


def read_number(cell: str, mark: str | None, name: str, path: Path, line: int) -> float:
    """Return the cell's value. `mark` settles a cell such as 1,234; without one, that is refused."""
    found = readings(cell.removeprefix("'"))
    if mark in found or len(set(map(repr, found.values()))) == 1:
        return found[mark if mark in found else min(found)]
    cause = f"is {cell.strip()!r}, which is not a number" if cell.strip() else "is empty"
    if found:
        cause = f"is {cell.strip()!r}, which may mean {found['.']:g} or {found[',']:g}"
        cause += "; save the file with decimal points and no thousands separators"
    raise fault(path, line, f"{name} {cause}")
