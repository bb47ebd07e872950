"""What the writer and the reader must agree on: the version, how a cell is spelled, and where a torn row starts."""

import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

SUFFIX = "monitor.csv"
COLUMNS = ("r", "l", "t")
VERSION_KEY = "envkit_log_version"
VERSION = 1

_FORMULA_OR_BLANK = re.compile(r"[\t\r\n]|\s*([=+\-@]|\Z)")
# Where semicolons or tabs separate, a spreadsheet ignores our quotes and begins a cell inside the text.
_INNER_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=['\" ]*[=+\-@])")
_INNER_GUARD = re.compile(r"(?<=[;\t\r\n])'(?=['\" ]*[=+\-@])")
_NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')
_CUT_NUMBER = re.compile(r"\s*-?([\d.,]*[.,]|[\d.,]+[eE][+-]?)?")
_NUMBERS = {
    mark: re.compile(
        # Digits, plain or grouped (in threes, or the Indian way), then the fraction and the exponent.
        rf"[+-]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} ']\d{{3}})+|[1-9]\d?([{other}]\d\d)+[{other}]\d{{3}})"
        rf"([{mark}]\d*)?(e[+-]?\d+)?|[+-]?(nan|inf|infinity)"
    )
    for mark, other in (".,", ",.")
}


def parse_header(text: str | bytes, path: object, line: int = 1) -> dict[str, Any] | None:
    """Return None unless this is JSON with a `t_start`. A format that is newer than this code is refused."""
    try:
        finite = math.isfinite((header := json.loads(text))["t_start"])
    except (ValueError, TypeError, KeyError):
        return None
    if (version := header.get(VERSION_KEY, VERSION)) not in range(VERSION + 1):  # Other libraries' logs have none.
        raise fault(path, line, f"the log has format version {version!r}, so it needs a newer envkit. Upgrade")
    return header if finite else None


def fault(path: object, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}.")


def plain(value: Any) -> bool | int | float | str | None:
    """Return what a log keeps of a value. An array or a tensor of one number is that number."""
    if type(value) not in (int, float) and hasattr(value, "tolist"):
        value = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value.tolist()
    if value is None or type(value) is bool:
        return value
    return value + 0 if isinstance(value, int | float) else str(value)


def encode_cell(value: Any) -> str:
    """Spell one value as a CSV cell. Text that would be run as a formula or read as a number gets a leading `'`."""
    if not isinstance(value := plain(value), str):
        return "" if value is None else repr(value)
    text = _INNER_FORMULA.sub("'", value.replace("\0", "\\x00"))  # CSV readers stop at a NUL.
    if _needs_guard(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def decode_cell(text: str) -> Any:
    """Undo `encode_cell` on a cell whose CSV quotes are already removed."""
    if "'" in text:
        return _INNER_GUARD.sub("", text[1:] if text[0] == "'" and _needs_guard(text) else text)
    for number in (int, float) if "_" not in text else ():  # Python reads 1_000 as a number; nothing else does.
        with suppress(ValueError):
            return number(text)
    return {"true": True, "false": False}.get(text.strip().lower(), text)


def _needs_guard(text: str) -> bool:
    bare = text.lstrip("'")
    return bool(_FORMULA_OR_BLANK.match(bare) or not isinstance(decode_cell(bare), str) or readings(bare))


def readings(cell: str) -> dict[str, float]:
    """Map each decimal mark under which a spreadsheet would take the cell for a number to its value."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'").strip().lower()
    return {
        mark: float(re.sub(rf"[^\w+\-{mark}]", "", text).replace(",", "."))
        for mark, spelling in _NUMBERS.items()
        if spelling.fullmatch(text)
    }


def whole_length(rows: bytes, columns: list[str], delimiter: str = ",") -> int:
    """Return how many bytes of `rows` are left once a torn last row is taken off.

    A last row is torn if it ends inside quotes, or has no line end and lacks a cell. One that is cut inside its last
    cell cannot be told from a whole one, and its `r` and `l` are right as long as neither is that cell.
    """
    # Blot out quoted cells, and with zeros one that never closes. After a power cut, the file itself may end in zeros.
    quoted = rf'"(?<![^{delimiter}\r\n]")[^"]*(?:""[^"]*)*("|\Z)'.encode()
    bare = rows.rstrip(b"\0")
    if b'"' in bare:
        bare = re.sub(quoted, lambda cell: (b"_" if cell[1] else b"\0") * len(cell[0]), bare)
    start = max(bare.rfind(b"\n"), bare.rfind(b"\r")) + 1
    cells = bare[start:].decode("latin-1").split(delimiter)
    if bare.endswith(b"\0") or len(cells) < len(columns):
        return start
    return start if columns[-1] == "t" and _CUT_NUMBER.fullmatch(cells[len(columns) - 1]) else len(bare)


def hides_rows(torn: bytes) -> bool:
    """Tell whether what looks like one torn row is a stray quote with whole episodes after it."""
    return re.search(rb"[\r\n]-?[\d.,]+[,;\t]\d+[,;\t]\d", torn) is not None
