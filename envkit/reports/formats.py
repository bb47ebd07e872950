"""A report as plain text, Markdown, LaTeX and CSV. Names come from folders, so each format escapes them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from envkit.extras import require
from envkit.logs.aggregates import METRICS
from envkit.logs.format import encode_cell
from envkit.reports.caveats import count

_MOST_METHODS_ACROSS = 4
_LATEX_ROWS = 40  # A tabular cannot break across pages.
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",  # These two would be read as part of the previous row's end.
    "*": "{*}",
    "±": r"$\pm$",
}
_CSV_COLUMNS = ("kind", "method", "task", "value", "low", "high", "std", "normalized", "runs", "unfinished", "note")


class Table(NamedTuple):
    """`rows[0]` is the heading. The first `names` columns hold names, and the others numbers."""

    caption: str
    rows: list[list[str]]
    names: int = 1


class Document(NamedTuple):
    """The tables and the notes below them."""

    tables: list[Table]
    notes: list[str]


def layout(report: dict[str, Any], tasks: list[str], unit: str) -> Document:
    """Lay out `Report.to_dict()`: the scores on each task, then the aggregates."""
    methods = report["methods"]
    results = [result for method in methods.values() for result in method["tasks"].values()]
    width = 1 + any(result["normalized"] is not None for result in results)
    cells = {(m, t): _cells(methods[m]["tasks"].get(t))[:width] for t in tasks for m in methods}
    caption = f"Return over each run's last {count(report['last'], 'episode')}: mean ± s.d. (number of runs)."
    if width == 2:
        caption += f" Norm. is the {unit.lower()}."
    if any(run["unfinished"] for result in results for run in result["runs"]):
        caption += " * includes an unfinished run."
    if len(methods) <= _MOST_METHODS_ACROSS:
        rows = [["Task", *(name for method in methods for name in (method, "Norm.")[:width])]]
        tables = [Table(caption, rows + [[t, *(cell for m in methods for cell in cells[m, t])] for t in tasks])]
    else:
        rows = [["Task", "Method", *("Return", "Norm.")[:width]]]
        tables = [Table(caption, rows + [[t, m, *pair] for (m, t), pair in cells.items()], names=2)]
    if shared := report["aggregated_tasks"]:
        caption = f"{unit} over {count(len(shared), 'task')}, with 95% stratified bootstrap intervals."
        rows = [[name, *(_estimate(method.get(metric)) for metric in METRICS)] for name, method in methods.items()]
        tables.append(Table(caption, [["Method", *METRICS.values()], *rows]))
    return Document(tables, report["notes"])


def _cells(result: dict[str, Any] | None) -> list[str]:
    if result is None:
        return ["missing", ""]
    size = max(abs(result["score"]), result["std"] or 0)
    style = ".1f" if size >= 10 else ".3f" if size >= 0.01 or size == 0 else ".4f" if size >= 0.001 else ".2e"
    spread = "" if result["std"] is None else f" ± {result['std']:{style}}"
    mark = "*" * any(run["unfinished"] for run in result["runs"])
    normalized = "" if result["normalized"] is None else _rounded(result["normalized"])
    return [f"{result['score']:{style}}{spread} ({len(result['runs'])}){mark}", normalized]


def _estimate(estimate: list[float | None] | None) -> str:
    if estimate is None:
        return "missing"
    value, low, high = estimate
    return _rounded(value) if low is None else f"{_rounded(value)} [{_rounded(low)}, {_rounded(high)}]"


def _rounded(score: float | None) -> str:
    return f"{score:.3f}".replace("-0.000", "0.000")


def printable(name: str) -> str:
    """Spell out line ends and other control characters, which would break a row or drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def text(document: Document) -> str:
    """Columns aligned for a terminal."""
    blocks = [f"{table.caption}\n{_tabulated(table, printable, 'plain')}" for table in document.tables]
    if document.notes:
        blocks.append("\n".join(["Notes", *(f"- {printable(note)}" for note in document.notes)]))
    return "\n\n".join(blocks)


def markdown(document: Document) -> str:
    """GitHub's tables."""
    blocks = [f"{_markdown(table.caption)}\n\n{_tabulated(table, _markdown, 'pipe')}" for table in document.tables]
    if document.notes:
        # At the start of an item, these would begin a list of their own.
        notes = (re.sub(r"^ *(\d*)([-+.)])", r"\1\\\2", _markdown(note)) for note in document.notes)
        blocks += ["Notes:", "\n".join(f"- {note}" for note in notes)]
    return "\n\n".join(blocks)


def _markdown(name: str) -> str:
    # An underscore inside a word is plain text, and so is a bracket that starts a number.
    return re.sub(r"[\\`*<>|&~$#]|\[(?!-?\d+\.\d+, )|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(name))


def latex(document: Document) -> str:
    """`tabular`s to `\\input`, which need no package."""
    blocks = []
    for table in document.tables:
        width = len(_tabulated(table, printable, "plain").partition("\n")[0])  # About 65 fit a page at the normal size.
        size = "" if width <= 65 else r"\footnotesize" if width <= 80 else r"\scriptsize"
        block = [rf"\noindent {_latex(table.caption)}\par\nopagebreak\smallskip"]
        for first in range(1, len(table.rows), _LATEX_ROWS):
            page = table._replace(rows=[table.rows[0], *table.rows[first : first + _LATEX_ROWS]])
            tabular = re.sub(r"(?<=[ \]}])-(?=\d+\.\d)", "$-$", _tabulated(page, _latex, "latex_raw"))
            block.append(rf"\noindent{{{size}\setlength{{\tabcolsep}}{{3pt}}{tabular}}}\par\medskip")
        blocks.append("\n".join(block))
    if document.notes:
        items = (rf"\item {_latex(note)}" for note in document.notes)
        blocks.append("\n".join([r"\begin{itemize}", *items, r"\end{itemize}"]))
    return "\n\n".join(blocks)


def _latex(name: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(name))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Doubled, these would join into a dash or a quotation mark.


def csv(report: dict[str, Any]) -> str:
    """One row for each method on each task, for each aggregate and for each note, with all the digits."""
    rows: list[dict[str, Any]] = []
    for name, method in report["methods"].items():
        for task, result in method["tasks"].items():
            numbers = {"value": result["score"], "std": result["std"], "normalized": result["normalized"]}
            runs = {"runs": len(result["runs"]), "unfinished": sum(run["unfinished"] for run in result["runs"])}
            rows.append({"kind": "score", "method": name, "task": task, **numbers, **runs})
        rows += [{"kind": "score", "method": name, "task": t, "runs": 0, "note": "missing"} for t in method["missing"]]
    for name, method in report["methods"].items():
        for metric in filter(method.__contains__, METRICS):
            estimate = dict(zip(("value", "low", "high"), method[metric], strict=True))
            rows.append({"kind": metric, "method": name, **estimate})
    rows += [{"kind": "note", "note": note} for note in report["notes"]]
    lines = (",".join(encode_cell(row.get(column)) for column in _CSV_COLUMNS) for row in rows)
    return "\n".join([",".join(_CSV_COLUMNS), *lines])


def _tabulated(table: Table, escape: Callable[[str], str], style: str) -> str:
    heading, *rows = ([escape(cell) for cell in row] for row in table.rows)
    sides = ["left" if column < table.names else "right" for column in range(len(heading))]
    return require("tabulate", "logs").tabulate(rows, heading, style, colalign=sides, disable_numparse=True)
