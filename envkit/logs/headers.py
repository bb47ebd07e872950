"""Reading a log's two first lines: the JSON header, and the heading with the column names."""

from __future__ import annotations

import csv
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

from envkit.logs.format import COLUMNS, check_version, decode_cell

_DELIMITERS = ",;\t| "


class Heading(NamedTuple):
    """The column names (empty for a column with none), and whether spaces follow the delimiter."""

    names: list[str]
    delimiter: str
    padded: bool
    line: int


def fault(path: Path, line: int, cause: str) -> ValueError:
    """The error for a log that cannot be read."""
    return ValueError(f"{path}, line {line}: {cause}.")


def read_header(line: str, path: Path, number: int) -> dict[str, Any]:
    """Parse the JSON line, which a spreadsheet splits at its commas, quotes and pads."""
    spellings = [line, *(",".join(_split(line, delimiter)) for delimiter in _DELIMITERS)]
    for text in spellings + [line.replace(delimiter, ",") for delimiter in ";\t|"]:
        try:
            header = json.loads(text[text.find("{") : text.rfind("}") + 1])
        except ValueError:
            continue
        return checked_header(header, path, number)
    raise fault(path, number, "the header is not JSON; repair it or delete the line")


def checked_header(header: dict[str, Any], path: Path, number: int) -> dict[str, Any]:
    """Return `header`, if its version is known and it has a start time."""
    check_version(header, path)
    t_start = header.get("t_start")
    if not isinstance(t_start, int | float) or not math.isfinite(t_start):
        raise fault(path, number, f"t_start must be a number of seconds, not {t_start!r}")
    return header


def read_heading(line: str, path: Path, number: int) -> Heading | None:
    """Return the heading, if this line is one."""
    for delimiter in _DELIMITERS:
        names = [str(decode_cell(cell)) if cell[:1] == "'" else cell.strip() for cell in _split(line, delimiter)]
        names = [name.lower() if name.lower() in COLUMNS and name.lower() not in names else name for name in names]
        if set(COLUMNS) <= set(names):
            for name in filter(None, names):
                if names.count(name) > 1:
                    raise fault(path, number, f"two columns are named {name!r}; rename or delete one")
            padded = delimiter == " " or re.search(rf'[{delimiter}] +"?[rlt]\b', line, re.IGNORECASE) is not None
            return Heading(names, delimiter, padded, number)
    return None


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:  # Far too long for either line, or binary.
        return []
