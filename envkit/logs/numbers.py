"""Numbers as spreadsheets and people spell them: decimal commas, grouped thousands, a typographic minus."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable

_TIDY = str.maketrans({"\u2212": "-", "\u2019": "'"})
_SPELLINGS = {
    mark: re.compile(
        # Digits, plain or grouped (in threes, or the Indian way), then the fraction and the exponent.
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|[1-9]\d?([{other}]\d\d)+[{other}]\d{{3}})"
        rf"([{mark}]\d*)?(e[+-]?\d+)?|[+-]?(nan|inf|infinity)"
    )
    for mark, other in (".,", ",.")
}


def decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark that the cells prove, or None if they prove neither or both."""
    proven = {min(found) for cell in cells if not cell.isdigit() and len(found := readings(cell)) == 1}
    if not proven and delimiter == ",":
        return "."  # The format's own.
    return proven.pop() if len(proven) == 1 else None


def read_number(cell: str, mark: str | None) -> float:
    """Return the cell's value. `mark` settles a cell such as 1,234; without one, that is a ValueError."""
    found = readings(cell.removeprefix("'"))
    if not found:
        raise ValueError(f"is {cell.strip()!r}, which is not a number" if cell.strip() else "is empty")
    if mark in found:
        return found[mark]
    if len(set(map(repr, found.values()))) > 1:
        raise ValueError(
            f"is {cell.strip()!r}, which may mean {found['.']:g} or {found[',']:g}; "
            "save the file with decimal points and no thousands separators"
        )
    return next(iter(found.values()))


def readings(cell: str) -> dict[str, float]:
    """Map each decimal mark under which the cell is a number to its value."""
    text = unicodedata.normalize("NFKC", cell).translate(_TIDY).strip().lower()
    return {
        mark: float(re.sub(f"[ '{',' if mark == '.' else '.'}]", "", text).replace(",", "."))
        for mark, spelling in _SPELLINGS.items()
        if spelling.fullmatch(text)
    }
