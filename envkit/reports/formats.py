"""A report as plain text, Markdown, LaTeX and CSV. Names come from folders, so each format escapes them."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from envkit.extras import require
from envkit.logs.aggregates import METRICS
from envkit.logs.format import encode_cell

Table = tuple[str, list[list[str]], int]  # The caption, the rows (the heading first), and how many columns hold names.

_LATEX_ROWS = 40  # A tabular cannot break across pages.
_LATEX_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    **{character: rf"\text{name}{{}}" for character, name in _LATEX_NAMES.items()},
    **{character: f"{{{character}}}" for character in "[*"},  # These would be read as part of the previous row's end.
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "±": r"$\pm$",
}
_CSV_COLUMNS = ("kind", "method", "task", "value", "low", "high", "std", "normalized", "runs", "unfinished", "note")


def count(number: int, noun: str) -> str:
    """`1 run`, `2 runs`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def tables_of(report: dict[str, Any], tasks: list[str], unit: str) -> Iterator[Table]:
    """Lay out `Report.to_dict()`: the scores on each task, then the aggregates."""
    methods = report["methods"]
    width = 1 + any(task["normalized"] is not None for each in methods.values() for task in each["tasks"].values())
    cells = {(m, t): _cells(methods[m]["tasks"].get(t))[:width] for t in tasks for m in methods}
    caption = f"Return over each run's last {count(report['last'], 'episode')}: mean ± s.d. (number of runs)."
    caption += f" Norm. is the {unit.lower()}." if width == 2 else ""
    caption += " * includes an unfinished run." if any("*" in pair[0] for pair in cells.values()) else ""
    if len(methods) <= 4:
        heading = ["Task", *(name for method in methods for name in (method, "Norm.")[:width])]
        yield caption, [heading, *([t, *(cell for m in methods for cell in cells[m, t])] for t in tasks)], 1
    else:
        heading = ["Task", "Method", *("Return", "Norm.")[:width]]
        yield caption, [heading, *([t, m, *pair] for (m, t), pair in cells.items())], 2
    if shared := report["aggregated_tasks"]:
        caption = f"{unit} over {count(len(shared), 'task')}, with 95% stratified bootstrap intervals."
        rows = [[name, *(_estimate(*m[k]) if k in m else "missing" for k in METRICS)] for name, m in methods.items()]
        yield caption, [["Method", *METRICS.values()], *rows], 1


def _cells(result: dict[str, Any] | None) -> list[str]:
    if result is None:
        return ["missing", ""]
    size = max(abs(result["score"]), result["std"] or 0)
    style = ".1f" if size >= 10 else ".3f" if size >= 0.01 or size == 0 else ".4f" if size >= 0.001 else ".2e"
    spread = "" if result["std"] is None else f" ± {result['std']:{style}}"
    mark = "*" * any(run["unfinished"] for run in result["runs"])
    normalized = "" if result["normalized"] is None else _estimate(result["normalized"])
    return [f"{result['score']:{style}}{spread} ({len(result['runs'])}){mark}", normalized]


def _estimate(value: float, low: float | None = None, high: float | None = None) -> str:
    return (f"{value:.3f}" if low is None else f"{value:.3f} [{low:.3f}, {high:.3f}]").replace("-0.000", "0.000")


def printable(name: str) -> str:
    """Spell out line ends and other control characters, which would break a row or drive a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def text(tables: Iterable[Table], notes: list[str]) -> Iterator[str]:
    """Paragraphs with their columns aligned for a terminal."""
    yield from (f"{caption}\n{_tabulated(rows, names, printable, 'plain')}" for caption, rows, names in tables)
    if notes:
        yield "\n- ".join(["Notes", *map(printable, notes)])


def markdown(tables: Iterable[Table], notes: list[str]) -> Iterator[str]:
    for caption, rows, names in tables:
        yield f"{_markdown(caption)}\n\n{_tabulated(rows, names, _markdown, 'pipe')}"
    if notes:  # At the start of an item, a dash or a number would begin a list of its own.
        yield "\n- ".join(["Notes:\n", *(re.sub(r"^ *(\d*)([-+.)])", r"\1\\\2", _markdown(note)) for note in notes)])


def _markdown(name: str) -> str:
    # An underscore inside a word is plain text, and so is a bracket that starts a number.
    return re.sub(r"[\\`*<>|&~$#]|\[(?!-?\d+\.\d+, )|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(name))


def latex(tables: Iterable[Table], notes: list[str]) -> Iterator[str]:
    """Paragraphs with `tabular`s to `\\input`, which need no package."""
    for caption, rows, names in tables:
        width = _tabulated(rows, names, printable, "plain").index("\n")  # About 65 fit a page at the normal size.
        size = "" if width <= 65 else r"\footnotesize" if width <= 80 else r"\scriptsize"
        yield rf"\noindent {_latex(caption)}\par\nopagebreak\smallskip"
        for first in range(1, len(rows), _LATEX_ROWS):
            tabular = _tabulated([rows[0], *rows[first : first + _LATEX_ROWS]], names, _latex, "latex_raw")
            tabular = re.sub(r"(?<=[ \]}])-(?=\d+\.\d)", "$-$", tabular)
            yield rf"\noindent{{{size}\setlength{{\tabcolsep}}{{3pt}}{tabular}}}\par\medskip"
    if notes:
        yield "\n".join([r"\begin{itemize}", *(rf"\item {_latex(note)}" for note in notes), r"\end{itemize}"])


def _latex(name: str) -> str:
    escaped = "".join(_LATEX.get(character, character) for character in printable(name))
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # Doubled, these would join into a dash or a quotation mark.


def csv(report: dict[str, Any]) -> str:
    """One row for each method on each task, for each aggregate and for each note, with all the digits."""
    rows: list[dict[str, Any]] = []
    for name, method in report["methods"].items():
        for task, result in method["tasks"].items():
            runs = {"runs": len(result["runs"]), "unfinished": sum(run["unfinished"] for run in result["runs"])}
            rows.append({**result, "kind": "score", "method": name, "task": task, "value": result["score"], **runs})
        rows += [{"kind": "score", "method": name, "task": t, "runs": 0, "note": "missing"} for t in method["missing"]]
    for name, method in report["methods"].items():
        estimates = [(metric, *method[metric]) for metric in METRICS if metric in method]
        rows += [{"kind": k, "method": name, "value": v, "low": low, "high": high} for k, v, low, high in estimates]
    rows += [{"kind": "note", "note": note} for note in report["notes"]]
    lines = (",".join(encode_cell(row.get(column)) for column in _CSV_COLUMNS) for row in rows)
    return "\n".join([",".join(_CSV_COLUMNS), *lines])


def _tabulated(rows: list[list[str]], names: int, escape: Callable[[str], str], style: str) -> str:
    heading, *body = ([escape(cell) for cell in row] for row in rows)
    sides = ["left"] * names + ["right"] * (len(heading) - names)
    return require("tabulate", "logs").tabulate(body, heading, style, colalign=sides, disable_numparse=True)
