"""Reading a CSV file's text, heading, cells and numbers, whichever program saved it last."""

import csv
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from envkit.extras import require
from envkit.logs.format import decode_cell, fault, readings

DELIMITERS = ",;\t| "
LINE = re.compile(r"([^\r\n]*)(\r*\n|\r|\Z)")

_REMARK = re.compile(r"#(?![A-Z/0]+[!?]|N/A|#+[\d,.])")  # But not a spreadsheet's #VALUE!, #N/A or ####.


class Heading(NamedTuple):
    """The column names (empty for a column with none), whether spaces follow the delimiter, and where the line is."""

    names: list[str]
    delimiter: str
    padded: bool
    line: int
    end: int


def read_text(path: Path) -> str:
    """Return a file's text: as its byte order mark says, else as UTF-8, else as Windows-1252 with a warning."""
    data = path.read_bytes() or b"\n"  # It would complain of an empty file.
    found = require("bs4", "logs").UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"])
    if found.original_encoding in ("cp1252", "latin-1"):
        warnings.warn(f"{path} is not UTF-8, so text is read as {found.original_encoding}.", stacklevel=4)
    return found.unicode_markup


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
    return next(csv.reader([line[:100_000].replace("\0", "?")], delimiter=delimiter, skipinitialspace=True), [])


def read_cells(text: str, heading: Heading, path: Path) -> tuple[dict[str, dict[int, str]], dict[int, str]]:
    """Return each named column's cells and the `#` remarks, both by line. Empty rows and repeated headings go."""
    names, lines = heading.names, enumerate(LINE.finditer(text), heading.line + 1)
    blanks = dict.fromkeys(map(ord, f' \t\0\x1a\ufeff\u00a0"{heading.delimiter}'))
    columns: dict[str, dict[int, str]] = {name: {} for name in names if name}
    remarks, empty = {}, ("", "".join(names).lower().translate(blanks))

    def row_from(number: int, first: str) -> Iterator[str]:  # The reader asks for more only inside quotes.
        yield first.replace("\0", r"\x00")
        for _, line in lines:
            yield line[0]
        raise fault(path, number, "a quote opens and never closes")

    for number, line in lines:
        if _REMARK.match(bare := line[1].translate(blanks)):
            remarks[number] = line[1]
        elif bare.lower() not in empty:
            rows = csv.reader(row_from(number, line[0]), delimiter=heading.delimiter, skipinitialspace=heading.padded)
            try:
                cells = next(rows)
            except csv.Error as error:
                raise fault(path, number, str(error)) from None
            if "".join(cells[len(names) :]).strip():
                raise fault(path, number, f"{len(cells)} cells stand under {len(names)} column names")
            for name, cell in zip(names, cells + [""] * len(names), strict=False):
                if name:
                    columns[name][number] = cell
    return columns, remarks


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
